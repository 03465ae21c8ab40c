"""What only episode sets need."""

from typing import Annotated, Literal

from msgspec import Meta

from replaydb._kernel.protocol.base import Write
from replaydb._kernel.protocol.rows import Shape

GoalStrategy = Literal["future", "final", "episode"]


class BeginEpisodes(Write):
    """The rows with the frames of their first observations follow."""

    holds = True
    stream: str
    episodes: bytes  # int64, ascending
    envs: bytes = b""  # int32. With these, each episode is of the stream f"{stream}-{env}"


class InterruptEpisodes(Write):
    episodes: bytes  # int64


class Window(Shape, frozen=True):
    """Each pick is a step, with the frames before it and the steps that follow it."""

    steps: Annotated[int, Meta(ge=1, le=2**20)] = 1
    whole: bool = False  # only windows that have all their steps
    across: bool = False  # a window goes on into the next episode of its stream
    every_step: bool = False  # the filter must hold for all of a window's steps
    goals: GoalStrategy | None = None  # finished episodes only, and each window ends with its goal's frames

    @property
    def narrows(self) -> bool:
        return self.whole or self.every_step or self.goals is not None

    @property
    def reads_others(self) -> bool:
        return self.every_step

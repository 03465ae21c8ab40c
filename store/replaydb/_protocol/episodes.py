"""What only episode sets need."""

from typing import Literal

from replaydb._protocol.base import (
    Count,
    Write,
)

GoalStrategy = Literal["future", "final", "episode"]


class MarkEpisode(Write):
    holds = True
    episode: Count
    stream: str
    status: Literal["open", "interrupted"]


EpisodeWrite = MarkEpisode

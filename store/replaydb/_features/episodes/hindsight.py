"""Hindsight: how the goals of sampled transitions are replaced (Andrychowicz et al. 2017)."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, get_args

import numpy as np

from replaydb._core import arguments
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows.fields import Path, nest
from replaydb._core.rows.layout import Layout, Packed
from replaydb._features.episodes.messages import GoalStrategy

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


@dataclass(frozen=True)
class Hindsight:
    """For `Episodes.sample`: pretend that some transitions aimed at a goal which their episode did reach.

    Observations must be dicts with "achieved_goal" and "desired_goal". A new goal replaces the desired one in both
    `obs` and `next_obs`.

    >>> reaching = db.episodes("reaching")
    >>> episode = reaching.add_episode({"achieved_goal": [0, 1], "desired_goal": [9, 9]}, [1], [0.0])
    >>> batch = reaching.sample(5, hindsight=replaydb.Hindsight(lambda achieved, desired: achieved == desired))
    >>> batch["obs"]["desired_goal"], batch["reward"]
    (array([9, 1, 1, 1, 1]), array([0., 1., 1., 1., 1.]))

    Attributes:
        reward_fn: Takes a column of achieved goals and one of desired goals, and returns a column of rewards.
        strategy: Which step of the same episode gives the new goal: with "future" this step or a later one, with
            "final" the last, and with "episode" any.
        share: The part of a batch, at its end and rounded down, that gets new goals.
    """

    reward_fn: Callable[[Any, Any], Any]
    _: KW_ONLY
    strategy: GoalStrategy = "future"
    share: float = 0.8

    def __post_init__(self) -> None:
        if not callable(self.reward_fn):
            got = arguments.brief(self.reward_fn)
            raise InvalidType(f"reward_fn must be a function of the achieved and the desired goals; got {got}.")
        arguments.one_of("strategy", self.strategy, get_args(GoalStrategy))
        arguments.number("share", self.share, 0, 1)

    def _count(self, transitions: int) -> int:
        return int(round(self.share * transitions, 6))  # or 0.29 of 100 would be 28

    def _rewards(self, achieved: dict[Path, Array], desired: dict[Path, Array]) -> Array:
        count = len(next(iter(achieved.values())))
        returned = self.reward_fn(_as_given(achieved), _as_given(desired))
        rewards = np.asarray(returned)
        if rewards.dtype.kind not in "biuf" or rewards.shape not in ((count,), (count, 1)):
            raise InvalidInput(
                f"reward_fn was given {count} goals, so it must return {count} numbers; got "
                f"{arguments.brief(returned)} of shape {rewards.shape}. Reduce over a goal's own axes only."
            )
        return rewards.reshape(count)


def _as_given(goals: dict[Path, Array]) -> Any:
    """A column, or a dict of them if a goal is a dict."""
    return goals[()] if () in goals else nest(goals.items())


def check_goal_fields(name: str, rows: Packed) -> None:
    specs = Layout.named(rows.layout).specs
    achieved, desired = (
        {spec.path[2:]: (spec.numeric, spec.shape) for spec in specs if spec.path[:2] == ("obs", key)}
        for key in (ACHIEVED, DESIRED)
    )
    if len(rows) and (not achieved or achieved != desired):
        held = "; ".join(f"{spec.name} {spec.describe()}" for spec in specs if spec.path[0] == "obs")
        raise InvalidInput(
            f"Hindsight needs observations that are dicts with {ACHIEVED!r} and {DESIRED!r} of one shape, "
            f"but {name!r} has {held}."
        )

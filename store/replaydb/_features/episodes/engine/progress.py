"""A batch of rows sorted into its episodes, and what it adds to the record of each."""

from typing import NamedTuple

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Rows

EPISODE, STEP, TERMINATED, TRUNCATED, REWARD = ("episode",), ("step",), ("terminated",), ("truncated",), ("reward",)

STATUSES = ("open", "terminated", "truncated", "interrupted")  # the commit log has their numbers
OPEN, TERMINAL, CUT_SHORT, INTERRUPTED = range(4)

_FEW_ROWS = 64


class Stretch(NamedTuple):
    """A few rows of one episode, as a learner's own writer sends with each sample. Python is quicker for these."""

    episode: int
    before: int  # this and the next are its episode's length
    after: int
    rewards: list[float]
    status: int

    @staticmethod
    def of(rows: Rows) -> "Stretch | None":
        if len(rows) > _FEW_ROWS or REWARD not in rows.layout.number:
            return None
        episodes, steps, rewards = (rows.stored(path).tolist() for path in (EPISODE, STEP, REWARD))
        if len(set(episodes)) > 1 or steps[-1] - steps[0] + 1 != len(steps) or type(rewards[0]) is not float:
            return None
        status = (
            TERMINAL if rows.stored(TERMINATED).item(-1) else CUT_SHORT if rows.stored(TRUNCATED).item(-1) else OPEN
        )
        return Stretch(episodes[0], max(steps[0], 0), max(steps[-1] + 1, 0), rewards, status)


class Runs:
    """At least one row, with those of each episode side by side and in their order.

    Attributes:
        order: The rows' offsets, run after run.
        episodes: The episode of each run, ascending.
        firsts: Where in `order` each run starts.
        last_rows: The offset of each run's last row.
    """

    def __init__(self, episodes: Array) -> None:
        self.order = episodes.argsort(kind="stable")
        ordered = episodes.take(self.order)
        self._edges = edges = np.ones(len(ordered) + 1, bool)
        edges[1:-1] = ordered[1:] != ordered[:-1]
        (bounds,) = edges.nonzero()
        self.firsts, self.last_rows = bounds[:-1], self.order.take(bounds[1:] - 1)
        self.episodes = ordered.take(self.firsts)

    @property
    def of_each(self) -> Array:
        """For each entry of `order`, its run."""
        numbers: Array = self._edges[:-1].cumsum() - 1
        return numbers


class Progress:
    """What some rows do to their episodes.

    Attributes:
        steps: How many each run has. A row that is only a frame is none.
        lengths: Of the episodes, going by the number of their last steps here.
        rewards: In the runs' order.
        statuses: Of the episodes after these rows, or None if all stay open.
    """

    def __init__(self, rows: Rows, unfinished: int) -> None:
        """`unfinished` is the status of the episodes that the rows do not end."""
        self.runs = runs = Runs(rows.stored(EPISODE).copy())
        self.steps = np.add.reduceat(~rows.absent(TERMINATED).take(runs.order), runs.firsts, dtype=np.int64)
        self.lengths = np.maximum(rows.stored(STEP)[runs.last_rows] + 1, 0)
        rewarded = REWARD in rows.layout.number and (rewards := rows.stored(REWARD)).shape == (len(rows),)
        self.rewards = rewards[runs.order].astype(float) if rewarded else np.zeros(len(rows))
        terminated, truncated = rows.stored(TERMINATED)[runs.last_rows], rows.stored(TRUNCATED)[runs.last_rows]
        self.statuses: Array | None = None
        if unfinished != OPEN or np.count_nonzero(terminated | truncated):
            self.statuses = np.where(terminated, TERMINAL, np.where(truncated, CUT_SHORT, unfinished))

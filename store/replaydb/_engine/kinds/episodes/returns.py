"""Keeping each episode's total reward in step when rewards are relabelled."""

import numpy as np

from replaydb._core.arrays import Array
from replaydb._engine.kinds.episode_log import EpisodeLog
from replaydb._engine.kinds.episodes.links import EPISODE_ID, STEP_NUMBER
from replaydb._engine.kinds.episodes.progress import REWARD
from replaydb._engine.rows.rowset import RowSet

_MOST_CANCELLED = 1e6  # beyond this ratio of the old rewards to the new total, subtraction loses too many digits


def rewards_at(rows: RowSet, positions: Array) -> Array:
    step = rows.chunk_rows()
    pieces = np.split(positions, range(step, len(positions), step))
    return np.concatenate([rows.read(some, unlock=False).stored(REWARD).astype(float) for some in pieces])


def relabelled_totals(rows: RowSet, log: EpisodeLog, positions: Array, rewards: Array) -> dict[int, float]:
    """The episodes' totals once these steps have these rewards. It is called before they do.

    Evicted steps still count, so a total moves by the difference. That cannot take back a NaN, an infinity or
    a huge reward, and then the total is summed again if all the steps are held.
    """
    index, old = rows.index, rewards_at(rows, positions)
    episodes, of_step = np.unique(index[EPISODE_ID][positions], return_inverse=True)
    records, totals = log.records(episodes.tolist()), {}
    sums = (np.bincount(of_step, values).tolist() for values in (old, np.abs(old), rewards))
    for episode, removed, magnitude, added in zip(episodes.tolist(), *sums, strict=True):
        if record := records.get(episode):
            totals[episode] = record.total_reward - removed + added
            is_sound = magnitude < _MOST_CANCELLED * max(1.0, abs(totals[episode]))
            if not is_sound and len(steps := _steps(rows, episode)) == record.length:
                with np.errstate(all="ignore"):
                    totals[episode] = float(rewards_at(rows, np.setdiff1d(steps, positions)).sum()) + added
    return totals


def _steps(rows: RowSet, episode: int) -> Array:
    index, held = rows.index, slice(0, rows.index.end)
    return np.flatnonzero((index[EPISODE_ID][held] == episode) & (index[STEP_NUMBER][held] >= 0) & index.alive[held])

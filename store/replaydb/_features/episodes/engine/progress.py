"""What a batch of rows adds to the record of each of its episodes."""

from typing import NamedTuple

import numpy as np

from replaydb._core.rows.layout import Rows
from replaydb._features.episodes.engine.links import FEW_ROWS

EPISODE, STEP, TERMINATED, TRUNCATED, REWARD = ("episode",), ("step",), ("terminated",), ("truncated",), ("reward",)


class Advance(NamedTuple):
    steps: int
    reward: float
    status: str
    length: int  # of the episode, going by the number of its last step here


def progress_of(rows: Rows, unfinished: str) -> dict[int, Advance]:
    """By episode. `unfinished` is the status of those that the rows do not end."""
    rewarded = REWARD in rows.layout.number and rows.stored(REWARD).shape == (len(rows),)
    rewards = rows.stored(REWARD).astype(float) if rewarded else np.zeros(len(rows))
    episodes, numbers, terminated, truncated = (rows.stored(path) for path in (EPISODE, STEP, TERMINATED, TRUNCATED))
    steps = ~rows.absent(TERMINATED)  # a row that is only a frame has no flags
    if len(rows) > FEW_ROWS:  # each run of one episode's rows is summed up first
        lasts = np.append(np.flatnonzero(episodes[1:] != episodes[:-1]), len(rows) - 1)
        firsts = np.append(0, lasts[:-1] + 1)
        with np.errstate(all="ignore"):
            steps, rewards = np.add.reduceat(steps, firsts, dtype=np.int64), np.add.reduceat(rewards, firsts)
        episodes, numbers, terminated, truncated = episodes[lasts], numbers[lasts], terminated[lasts], truncated[lasts]
    progress: dict[int, Advance] = {}
    columns = (column.tolist() for column in (episodes, numbers, steps, rewards, terminated, truncated))
    for episode, number, count, reward, is_terminal, is_cut in zip(*columns, strict=True):
        count_before, reward_before, _, _ = progress.get(episode, (0, 0.0, "", 0))
        status = "terminated" if is_terminal else "truncated" if is_cut else unfinished
        progress[episode] = Advance(count_before + count, reward_before + reward, status, max(number + 1, 0))
    return progress

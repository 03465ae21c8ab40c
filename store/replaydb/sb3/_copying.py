"""Copying transitions into an episode set: from another set, or from a stock buffer's arrays."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers

from replaydb._core.arrays import Array
from replaydb._handles.batch import Batch
from replaydb._handles.episodes.episode_set import Episodes
from replaydb._handles.episodes.writer import EpisodeWriter

_BATCH_BYTES = 2**24
_STEP = ("action", "reward", "next_obs", "terminated", "truncated")


def batches_of(episodes: Episodes) -> Iterator[Batch]:
    """Every step held now, oldest first, in bounded memory."""
    if not len(ids := episodes.ids()):
        return
    newest = episodes.get(ids[-1:])
    step_bytes = sum(column.nbytes for column in newest.values() if isinstance(column, np.ndarray))
    if isinstance(obs := newest["obs"], dict):
        step_bytes += 2 * sum(column.nbytes for column in obs.values())
    size = max(1, _BATCH_BYTES // step_bytes)
    for start in range(0, len(ids), size):
        yield episodes.get(ids[start : start + size], skip_missing=True)


def copy_steps(
    batches: Iterable[Batch], target: Episodes, convert_action: Callable[[Array], Array], timeout: float | None
) -> int:
    """Write the steps in their order, each episode as an episode, and return how many there were."""
    writers: dict[int, EpisodeWriter] = {}  # by the source's episode, while it is unfinished
    copied = 0
    try:
        for batch in batches:
            for row in batch.rows():
                episode, obs, _ = int(row.pop("episode")), row.pop("obs"), row.pop("step")
                action, reward, next_obs, terminated, truncated = map(row.pop, _STEP)
                if episode not in writers:
                    writers[episode] = target.writer("copied")
                    writers[episode].reset(obs)
                step = (convert_action(action), reward, next_obs, bool(terminated), bool(truncated))
                writers[episode].step(*step, fields=row or None, timeout=timeout)
                if terminated or truncated:
                    del writers[episode]
            copied += len(batch)
    finally:
        for writer in writers.values():
            writer.close()
    return copied


def stock_transitions(stock: buffers.ReplayBuffer) -> Iterator[tuple[Any, ...]]:
    """The arguments of the calls to `add` that a stock buffer still holds, oldest first."""
    size, shares_observations = stock.buffer_size, stock.optimize_memory_usage
    first = stock.pos + shares_observations if stock.full else 0  # the newest next_obs has overwritten an obs
    for count in range(first, stock.pos + size * stock.full):
        place = count % size
        if shares_observations:
            next_obs = stock.observations[(place + 1) % size]
        else:
            next_obs = _at(stock.next_observations, place)
        # The terminal observation is as inexact here as it was when it was added.
        infos = [{"TimeLimit.truncated": bool(flag), "terminal_observation": True} for flag in stock.timeouts[place]]
        if isinstance(stock, HerReplayBuffer):
            infos = [kept | info for kept, info in zip(stock.infos[place], infos, strict=True)]
        outcome = (stock.actions[place], stock.rewards[place], stock.dones[place], infos)
        yield _at(stock.observations, place), next_obs, *outcome


def _at(observations: Any, place: int) -> Any:
    if isinstance(observations, dict):
        return {key: part[place] for key, part in observations.items()}
    return observations[place]

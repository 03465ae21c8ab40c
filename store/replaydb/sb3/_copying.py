"""Copying transitions into an episode set: from another set, from a snapshot, or from a stock buffer's arrays."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers

from replaydb._client.batch import Batch
from replaydb._core.arrays import Array
from replaydb._core.rows.fields import flatten
from replaydb._features.episodes.handle import Episodes
from replaydb._features.episodes.writer import EpisodeWriter
from replaydb.sb3._streams import OWN_STREAMS

_BATCH_BYTES = 2**24
_STEP = ("action", "reward", "next_obs", "terminated", "truncated")


def batches_of(episodes: Episodes) -> Iterator[Batch]:
    """Every step held now, oldest first, in bounded memory."""
    if not len(ids := episodes.ids()):
        return
    step_bytes = sum(column.nbytes for column in episodes.get(ids[-1:])._raw.values())
    size = max(1, _BATCH_BYTES // step_bytes)
    for start in range(0, len(ids), size):
        yield episodes.get(ids[start : start + size], skip_missing=True)


def packed(batch: Batch) -> dict[str, Any]:
    """A compressed part of a snapshot. It holds plain values, so that a saved buffer names no private class."""
    data = pickle.dumps((batch._raw, batch.ids, {path: batch._absent(path) for path in batch._raw}))
    return {"size": len(data), "data": pa.compress(data, "zstd", asbytes=True)}


def unpacked(part: dict[str, Any]) -> Batch:
    columns, ids, absent = pickle.loads(pa.decompress(part["data"], part["size"], "zstd"))
    return Batch(columns, ids, absent.__getitem__)


def holds_just(episodes: Episodes, batches: Iterable[Batch], convert_action: Callable[[Array], Array]) -> bool:
    """Whether the set holds these transitions, in this order, and no others."""
    ids, seen = episodes.ids(), 0
    for batch in batches:
        if seen + len(batch) > len(ids):
            return False
        held = episodes.get(ids[seen : seen + len(batch)], skip_missing=True)
        ours, theirs = (dict(flatten({name: part[name] for name in ("obs", *_STEP)})) for part in (held, batch))
        theirs["action",] = convert_action(theirs["action",])
        if not all(np.array_equal(ours.get(path, ()), column, equal_nan=True) for path, column in theirs.items()):
            return False
        seen += len(batch)
    return seen == len(ids)


def copy_steps(
    batches: Iterable[Batch], streams: Mapping[int, str], target: Episodes, convert_action: Callable[[Array], Array],
    timeout: float | None,
) -> int:  # fmt: skip
    """Write the steps in their order, each episode as an episode, and return how many there were.

    `streams` has those of other writers' episodes. The rest become the buffer's own.
    """
    writers: dict[int, tuple[EpisodeWriter, int]] = {}  # with its next step, by the source's unfinished episode
    copied = 0
    try:
        for batch in batches:
            for row in batch.rows():
                episode, obs, step = int(row.pop("episode")), row.pop("obs"), int(row.pop("step"))
                action, reward, next_obs, terminated, truncated = map(row.pop, _STEP)
                if episode not in writers:
                    writers[episode] = target.writer(streams.get(episode, f"{OWN_STREAMS}copied")), -1
                writer, expected = writers[episode]
                if step != expected:  # it is the first, or those between were evicted while the source was read
                    writer.reset(obs)
                writers[episode] = writer, step + 1
                outcome = (convert_action(action), reward, next_obs, bool(terminated), bool(truncated))
                writer.step(*outcome, fields=row or None, timeout=timeout)
                if terminated or truncated:
                    del writers[episode]
            copied += len(batch)
    finally:
        for writer, _ in writers.values():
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

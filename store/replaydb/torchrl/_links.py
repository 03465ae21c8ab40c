"""The links by which a slice is found without reading the other rows.

A run is an unbroken part of one trajectory. Its rows arrive in stretches: rows next to each other in one call, whose
ids are therefore consecutive. Each row has four numbers, which are named below.
"""

import os
import secrets
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey

from replaydb._core.arrays import Array
from replaydb._errors import InvalidInput

RUN = 0  # a random name for the row's run
STEP = 1  # how many rows come before it in its run
OFFSET = 2  # how many come before it in its stretch
BEFORE = 3  # the id of the run's row before the stretch or, if negative, that id less the stretch's first

_COLLECTOR_IDS = ("collector", "traj_ids")
_ENDS = ("done", "terminated", "truncated")
_MOST_OPEN = 2**16


def id_before_stretch(ids: Array, links: Array) -> Array:
    before = links[:, BEFORE]
    return np.where(before < 0, ids - links[:, OFFSET] + before, before)


@dataclass
class _Tail:
    """The last row of a run that may go on."""

    run: int
    step: int
    row: int  # its id or, until the call's rows have ids, its place among them
    leads_to: int | None = None  # a hash of its next observation


class Linker:
    """Remembers the open trajectories of one process. The caller holds the buffer's lock.

    Nothing is remembered over a restart or a fork, so equal trajectory ids of two processes are never joined.
    """

    def __init__(self, traj_key: NestedKey | None) -> None:
        self._traj_key = traj_key
        self._tails: OrderedDict[Any, _Tail] = OrderedDict()
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Linker, (self._traj_key,)

    def forget(self) -> None:
        self._tails.clear()

    def link(self, data: TensorDictBase, columns: dict[str, Any], streams: int) -> tuple[Array, dict[Any, _Tail]]:
        """The links of flat rows that came from this many environments, and the tails to `remember` once written."""
        if self._process != os.getpid():
            self._tails, self._process = OrderedDict(), os.getpid()
        count, (key, trajectories) = len(data), self._trajectories(data, streams)
        ended = _ends(columns, count)
        starts = [0, *(np.flatnonzero(ended[:-1] | (trajectories[1:] != trajectories[:-1])) + 1).tolist()]
        # A new collector counts its trajectories from 0 again, so its ids alone do not prove that a run goes on.
        checked = key == _COLLECTOR_IDS
        links = np.empty((count, 4), np.int64)
        tails: dict[Any, _Tail] = {}
        for start, stop in zip(starts, [*starts[1:], count], strict=True):
            trajectory = trajectories.item(start)
            if (tail := tails.pop(trajectory, None)) is not None:
                before = tail.row - start
            elif (tail := self._tails.pop(trajectory, None)) is not None:
                before = tail.row
            if tail is None or (checked and tail.leads_to != _observation(columns, start)):
                tail, before = _Tail(secrets.randbits(62), -1, 0), 0
            links[start:stop] = tail.run, tail.step + 1, 0, before
            links[start:stop, STEP : OFFSET + 1] += np.arange(stop - start)[:, None]
            if not ended[stop - 1]:
                leads_to = _observation(columns, stop - 1, after=True) if checked else None
                tails[trajectory] = _Tail(tail.run, tail.step + stop - start, stop - 1, leads_to)
        return links, tails

    def remember(self, tails: dict[Any, _Tail], ids: Array) -> None:
        for trajectory, tail in tails.items():
            tail.row = ids.item(tail.row)
            self._tails[trajectory] = tail
        while len(self._tails) > _MOST_OPEN:
            self._tails.popitem(last=False)

    def _trajectories(self, data: TensorDictBase, streams: int) -> tuple[NestedKey | None, Array]:
        keys: list[NestedKey] = [_COLLECTOR_IDS, "episode"] if self._traj_key is None else [self._traj_key]
        for key in keys:
            found = data.get(key, None)
            if isinstance(found, torch.Tensor) and found.numel() == len(data):
                return key, found.numpy(force=True).reshape(-1)
        if self._traj_key is not None:
            raise InvalidInput(f"traj_key={self._traj_key!r} must name a tensor of the data with one number a row.")
        return None, np.arange(streams).repeat(len(data) // streams)


def _ends(columns: dict[str, Any], count: int) -> Array:
    ended = np.zeros(count, bool)
    if isinstance(after := columns.get("next"), dict):
        for name in _ENDS:
            if isinstance(flags := after.get(name), np.ndarray):
                ended |= flags.reshape(count, -1).any(axis=1)
    return ended


def _observation(columns: dict[str, Any], row: int, after: bool = False) -> int:
    """A hash of the entries that a row has both for before its step and, under "next", for after it."""

    def shared(root: Any, following: Any) -> list[Any]:
        if isinstance(root, dict) and isinstance(following, dict):
            keys = sorted(root.keys() & following.keys() - {"reward", *_ENDS})
            return [part for key in keys for part in shared(root[key], following[key])]
        column = following if after else root
        return [column[row].tobytes()] if isinstance(column, np.ndarray) else []

    return hash(tuple(shared(columns, columns.get("next", {}))))

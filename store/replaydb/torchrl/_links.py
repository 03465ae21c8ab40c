"""The links by which a slice is found without reading the other rows.

A run is an unbroken part of one trajectory. Its rows arrive in stretches: rows next to each other in one call, whose
ids are therefore consecutive. Each row has four numbers, which are named below.
"""

import os
import secrets
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput

RUN = 0  # a random name for the row's run
STEP = 1  # how many rows come before it in its run
OFFSET = 2  # how many come before it in its stretch
BEFORE = 3  # the id of the run's row before the stretch or, if negative, that id less the stretch's first

_COLLECTOR_IDS = ("collector", "traj_ids")
_ENDS = ("done", "terminated", "truncated")
_MOST_OPEN = 2**16
_MOST_COMPARED = 16  # pairs of steps in a call

_Pairs = dict[tuple[str, ...], tuple[Array, Array]]  # each entry as it is before a step and after it


def id_before_stretch(ids: Array, links: Array) -> Array:
    before = links[:, BEFORE]
    return np.where(before < 0, ids - links[:, OFFSET] + before, before)


@dataclass
class _Tail:
    """The last row of a run that may go on."""

    run: int
    step: int
    row: int  # its id or, until the call's rows have ids, its place among them
    leads_to: dict[tuple[str, ...], int] = field(default_factory=dict)  # a hash of each entry under "next"


class Linker:
    """Remembers the open trajectories of one process. The caller holds the buffer's lock.

    Nothing is remembered over a restart or a fork, so equal trajectory ids of two processes are never joined.
    """

    def __init__(self, traj_key: NestedKey | None) -> None:
        self._traj_key = traj_key
        self._tails: OrderedDict[Any, _Tail] = OrderedDict()
        self._process = os.getpid()
        # The entries that have changed, and those whose "next" has not been what the following step holds.
        self._varying: set[tuple[str, ...]] = set()
        self._rewritten: set[tuple[str, ...]] = set()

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
        cut = trajectories[1:] != trajectories[:-1]
        starts = [0, *(np.flatnonzero(cut if key else cut | ended[:-1]) + 1).tolist()]
        pairs = dict(_pairs(columns, columns.get("next"))) if key == _COLLECTOR_IDS else {}
        self._learn(pairs, np.flatnonzero(~cut & ~ended[:-1])[:_MOST_COMPARED])
        links = np.empty((count, 4), np.int64)
        tails: dict[Any, _Tail] = {}
        for start, stop in zip(starts, [*starts[1:], count], strict=True):
            trajectory = trajectories.item(start)
            if (tail := tails.pop(trajectory, None)) is not None:
                before = tail.row - start
            elif (tail := self._tails.pop(trajectory, None)) is not None:
                before = tail.row
            if tail is None or self._starts_anew(tail, pairs, start):
                tail, before = _Tail(secrets.randbits(62), -1, 0), 0
            links[start:stop] = tail.run, tail.step + 1, 0, before
            links[start:stop, STEP : OFFSET + 1] += np.arange(stop - start)[:, None]
            # A collector may mark the end of each batch as done, and go on with the same id.
            if not ended[stop - 1] or (key and stop % (count // streams) == 0):
                leads_to = {path: hash(after[stop - 1].tobytes()) for path, (_, after) in pairs.items()}
                tails[trajectory] = _Tail(tail.run, tail.step + stop - start, stop - 1, leads_to)
        return links, tails

    def _learn(self, pairs: _Pairs, rows: Array) -> None:
        """From rows that are followed by their own next step."""
        for path, (now, after) in pairs.items():
            if path not in self._rewritten:
                if (following := after[rows].tobytes()) != now[rows + 1].tobytes():
                    self._rewritten.add(path)
                elif path not in self._varying and following != now[rows].tobytes():
                    self._varying.add(path)

    def _starts_anew(self, tail: _Tail, pairs: _Pairs, row: int) -> bool:
        """A new collector counts from 0 again. It shows when all that has led from step to step stops doing so."""
        telling = (self._varying - self._rewritten) & pairs.keys() & tail.leads_to.keys()
        return bool(telling) and all(hash(pairs[path][0][row].tobytes()) != tail.leads_to[path] for path in telling)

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


class Relinker:
    """Gives saved rows links that hold under their new ids. Their runs and steps stay."""

    def __init__(self) -> None:
        self._last: dict[int, int] = {}  # the id of each run's latest row

    def relink(self, column: Array) -> dict[int, int]:
        """It changes the column, and returns the place of each run's last row, to `remember` once they have ids."""
        links, linked = np.ma.getdata(column), ~np.ma.getmaskarray(column)[:, 0]
        follows = linked[:-1] & linked[1:] & (np.diff(links[:, RUN]) == 0) & (np.diff(links[:, STEP]) == 1)
        starts = [0, *(np.flatnonzero(~follows) + 1).tolist()]
        tails: dict[int, int] = {}
        for start, stop in zip(starts, [*starts[1:], len(links)], strict=True):
            if linked[start]:
                run = links.item(start, RUN)
                links[start:stop, OFFSET] = np.arange(stop - start)
                links[start:stop, BEFORE] = tails[run] - start if run in tails else self._last.get(run, 0)
                tails[run] = stop - 1
        return tails

    def remember(self, tails: dict[int, int], ids: Array) -> None:
        self._last |= {run: ids.item(place) for run, place in tails.items()}


def _ends(columns: dict[str, Any], count: int) -> Array:
    ended = np.zeros(count, bool)
    if isinstance(after := columns.get("next"), dict):
        for name in _ENDS:
            if isinstance(flags := after.get(name), np.ndarray):
                ended |= flags.reshape(count, -1).any(axis=1)
    return ended


def _pairs(now: Any, after: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], tuple[Array, Array]]]:
    if isinstance(now, dict) and isinstance(after, dict):
        for key in now.keys() & after.keys() - {"reward", *_ENDS}:
            yield from _pairs(now[key], after[key], (*path, key))
    elif isinstance(now, np.ndarray) and isinstance(after, np.ndarray):
        yield path, (now, after)

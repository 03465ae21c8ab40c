"""Which shard each row goes to."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from replaydb._core.actions import digest
from replaydb._core.arrays import Array, from_bytes
from replaydb._core.rows.layout import Packed, Rows
from replaydb._kernel import protocol as p
from replaydb._transport.interface import Streams

_NUMBERED = re.compile(r"(.*?)([0-9]{0,9})", re.DOTALL)


class Placer:
    """Files depend on where actions and streams go, so those two rules must never change."""

    def __init__(self, count: int, evicts_worst: Callable[[str], bool]) -> None:
        self._count, self._evicts_worst = count, evicts_worst
        self._turns: dict[str, int] = {}

    def of_digest(self, action_digest: bytes) -> int:
        return int.from_bytes(action_digest[:8], "little") % self._count

    def of_action(self, action: bytes) -> int:
        return self.of_digest(digest(action))

    def of_stream(self, stream: str) -> int:
        """Streams that differ only in a closing number, such as env-0 and env-1, go to shards in turn."""
        stem, number = _stem_and_number(stream)
        return (self.of_digest(stem) + number) % self._count

    def of_streams(self, first: str, numbers: Array) -> Array:
        """Of those whose closing numbers are so much higher than the first one's."""
        shards: Array = (self.of_stream(first) + numbers) % self._count
        return shards

    def rows(self, name: str, packed: Packed, streams: Streams | None) -> dict[int, Packed]:
        """Steps follow their stream. A buffer's rows are dealt in turn, so that its shards fill evenly."""
        if streams is not None:
            first, numbers = streams
            return (
                {self.of_stream(first): packed} if numbers is None else split(packed, self.of_streams(first, numbers))
            )
        if (turn := self._turns.get(name)) is None:
            turn = self._first_turn(packed)
        self._turns[name] = turn + len(packed)
        turns: Any = turn if len(packed) == 1 else turn + np.arange(len(packed))
        if self._evicts_worst(name):  # each round starts one further on, or one env of a vector would have one shard
            turns = turns + turns // self._count
        return {turns % self._count: packed} if len(packed) == 1 else split(packed, turns % self._count)

    def _first_turn(self, packed: Packed) -> int:
        """Clients that add one row each must not all start alike."""
        return self.of_action(packed.ids[:8])

    def appends(self, write: p.Append) -> dict[int, p.Append]:
        parts = self.rows(write.name, write.rows, None if write.stream is None else (write.stream, None))
        return {shard: replace(write, rows=rows, calls=[len(rows)]) for shard, rows in parts.items()}

    def imported(self, write: p.Append) -> dict[int, p.Append]:
        """A file's episodes are spread out, since as one stream they would have only one shard's share of a limit."""
        episodes, which = np.unique(Rows.unpack(write.rows).stored(("episode",)), return_inverse=True)
        shards = np.array([self.of_action(episode.tobytes()) for episode in episodes])[which]
        return {n: replace(write, rows=rows, calls=[len(rows)]) for n, rows in split(write.rows, shards).items()}

    def round_from(self, token: str) -> list[int]:
        """Every shard, starting with one that differs from call to call."""
        start = self.of_action(token.encode())
        return [(start + step) % self._count for step in range(self._count)]


@functools.lru_cache(maxsize=4096)
def _stem_and_number(stream: str) -> tuple[bytes, int]:
    parts = _NUMBERED.fullmatch(stream)
    assert parts is not None
    return digest(parts[1].encode()), int(parts[2] or 0)


def priorities_of(part: Packed, whole: Packed, priorities: bytes) -> bytes:
    """Those of one shard's part of a call's rows."""
    mine = np.isin(from_bytes(whole.ids, "int64"), from_bytes(part.ids, "int64"))
    return from_bytes(priorities, "float64")[mine].tobytes()


def split(packed: Packed, shards: Array) -> dict[int, Packed]:
    if len(used := np.unique(shards).tolist()) == 1:
        return {used[0]: packed}
    rows = Rows.unpack(packed)
    return {shard: rows.take(np.flatnonzero(shards == shard)).pack() for shard in used}

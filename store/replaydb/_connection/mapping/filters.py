"""A filter whose rows the owner has marked in its cache, and which the client tests on those that it adds."""

from typing import NamedTuple

import msgspec
import numpy as np

from replaydb import _protocol as p
from replaydb._connection.mapping.unsent import Added
from replaydb._core.conditions.simple import Condition, Test, simple_test
from replaydb._core.rows.layout import Layout, Rows


class _Tested(NamedTuple):
    calls: int  # of `Added.records`
    rows: int
    matching: list[int]


class MarkedFilter:
    """It holds for one version of the cache. Within that, the client's unsent rows can only grow in number."""

    def __init__(self, marked: p.Marked, version: int, layout: Layout, earlier: "MarkedFilter | None") -> None:
        self.marked, self.version, self._layout = marked, version, layout
        self._test: Test | None
        if earlier and earlier.marked.condition == marked.condition:
            self._test = earlier._test
        else:
            self._test = simple_test(msgspec.msgpack.decode(marked.condition, type=Condition))
        self._tested = _Tested(0, 0, [])

    def matching(self, added: Added) -> list[int] | None:
        """The ids of the added rows that meet the condition, or None if only the owner can tell."""
        calls, count, matching = self._tested
        if calls == len(added.records):
            return matching
        if calls > len(added.records) or self._test is None:  # another thread has seen later ones
            return None
        ids, records = np.array(added.ids[count:]), np.frombuffer(b"".join(added.records[calls:]), np.uint8)
        if (met := self._test(Rows(self._layout, ids, records.reshape(len(ids), -1), []))) is None:
            return None
        self._tested = tested = _Tested(len(added.records), len(added.ids), matching + ids[met].tolist())
        return tested.matching

"""Reads that ask every shard and merge the answers. Across shards, order and ties go by id."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from replaydb._core import score_keys
from replaydb._core.arrays import Array, from_bytes
from replaydb._core.errors import InvalidInput, NotFound, QueryFailed
from replaydb._core.niches import elites, niche_keys
from replaydb._core.rows.fields import merge, stretched
from replaydb._core.rows.layout import Layout, Packed, Rows
from replaydb._kernel import protocol as p
from replaydb._transport.shards.catalog import Catalog
from replaydb._transport.shards.group import Group

_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"|--[^\n]*|/\*.*?\*/", re.DOTALL)
_SUBQUERY = re.compile(r"\bselect\b|\(\s*(from|with|table)\b", re.IGNORECASE)
_SEQ = re.compile(r"\b_seq\b", re.IGNORECASE)


def check_filter(filter: p.Filter) -> None:
    if filter.having is not None:
        raise InvalidInput("A sharded store has no groups, so it cannot answer having=. Use where=.")
    if _SUBQUERY.search(_QUOTED.sub(" ", filter.where)):
        raise QueryFailed(
            "A subquery in where= would see one shard at a time. Run it with db.sql, and pass its result in params."
        )
    if _SEQ.search(filter.where):
        raise QueryFailed("In where=, _seq would be each shard's own. Use _id, which is the order across shards.")


def no_expressions(call: str) -> InvalidInput:
    return InvalidInput(f"{call} does not work on shards. Choose ids with db.sql and pass them to get, or merge them.")


def joined(parts: Sequence[Packed]) -> Rows:
    """A shard may be a moment ahead of the others in learning a field."""
    layouts = [Layout.named(key).specs for key in dict.fromkeys(part.layout for part in parts)]
    layout = Layout.of(functools.reduce(lambda held, more: stretched(merge(held, more), more), layouts))
    return Rows.concatenate([Rows.unpack(part).conformed(layout) for part in parts])


def joined_values(parts: Sequence[bytes], dtype: str) -> Array:
    return np.frombuffer(b"".join(parts), dtype)


class Pooled:
    """Several shards' draws, one after another. In an episode set, each is a window of rows."""

    def __init__(self, parts: Sequence[p.Drawn]) -> None:
        self.rows = joined([part.rows for part in parts])
        self._lengths = joined_values([part.lengths for part in parts], "int64")
        self._widths = joined_values([part.widths for part in parts], "int64")
        self.width = len(self.rows) // len(self._lengths) if len(self._lengths) else 1
        self.counts = np.array([len(part.lengths) // 8 or len(part.rows) for part in parts])

    def pick(self, which: Array) -> p.Drawn:
        if len(self._widths):
            widths = self._widths[which]
            shifts = (self._widths.cumsum()[which] - widths.cumsum()).repeat(widths)
            rows = self.rows.take(np.arange(len(shifts)) + shifts)
            return p.Drawn(rows.pack(), lengths=self._lengths[which].tobytes(), widths=widths.tobytes())
        rows = self.rows.take((which[:, None] * self.width + np.arange(self.width)).reshape(-1))
        return p.Drawn(rows.pack(), lengths=self._lengths[which].tobytes() if len(self._lengths) else b"")


class ShardReader:
    def __init__(self, group: Group, catalog: Catalog) -> None:
        self._group, self._catalog = group, catalog

    def ids(self, request: p.ListIds) -> bytes:
        return np.sort(joined_values(self._group.all(request), "int64")).tobytes()

    def get(self, request: p.Get) -> p.Drawn:
        wanted = from_bytes(request.ids, "int64")
        pooled = Pooled(self._group.all(replace(request, skip_missing=True)))
        held = pooled.rows.ids[pooled.width - 1 :: pooled.width]
        found = np.isin(wanted, held)
        if not request.skip_missing and len(missing := wanted[~found]):
            raise NotFound(
                f"{request.name!r} holds no row with id {missing[0]} ({len(missing):,} of {len(wanted):,} ids are "
                "missing): it was evicted, or never added. Pass skip_missing=True to get the others."
            )
        order = held.argsort()
        return pooled.pick(order[held.searchsorted(wanted[found], sorter=order)])

    def top_k(self, request: Any, *, by_niche: bool = False) -> p.Drawn:
        """For any request with a `name`, a `count` and `use`. Niches go in the order of their best rows."""
        rows = joined([drawn.rows for drawn in self._group.all(replace(request, use=False))])
        if len(rows):
            settings = self._catalog.settings(request.name)
            score = (settings.score or "",)
            merits = score_keys.merits(rows.stored(score), rows.absent(score), settings.goal)
            rows, merits = rows.take(order := rows.ids.argsort()), merits[order]
            if by_niche:
                rows = rows.take(elites(niche_keys(rows, settings.niche or ()), merits, request.count))
            else:
                rows = rows.take(merits.argsort(kind="stable")[: request.count])
        self.count_use(request, rows)
        return p.Drawn(rows.pack())

    def count_use(self, request: Any, rows: Rows) -> None:
        """Only for the rows that were returned, and not for all that the shards offered."""
        if request.use and len(rows) and not self._group.first.address.readonly:
            settings = self._catalog.settings(request.name)
            if settings.evict == "lru" and (settings.budget or settings.capacity):
                self._group.all(p.Get(request.name, rows.ids.tobytes(), True, True))

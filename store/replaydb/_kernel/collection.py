"""A collection's live state: its rows, what lies beside them, and the hooks through which a feature shapes both."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from replaydb._core import score_keys
from replaydb._core.arrays import Array
from replaydb._core.errors import Empty, InvalidInput, NotFound
from replaydb._core.rate_limit import RateLimit
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import unseen
from replaydb._core.sql_text import view_name
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.edits import Editor
from replaydb._kernel.index import MERIT
from replaydb._kernel.limits import Limits, Part
from replaydb._kernel.protocol import Append, Drawn, Select, Stats
from replaydb._kernel.query.mentions import Mentions
from replaydb._kernel.rows.context import Context
from replaydb._kernel.rows.eviction_log import EvictionLog
from replaydb._kernel.rows.filling import Filler
from replaydb._kernel.rows.rowset import Derived, RowSet
from replaydb._kernel.select.candidates import AllRows, Candidates, Matches
from replaydb._kernel.select.niches import Niches, niche_column
from replaydb._kernel.select.pins import Pins
from replaydb._kernel.select.priorities import Priorities
from replaydb._kernel.select.sharing import Sharing
from replaydb._kernel.select.victims import Kept, KeptBest, Victims
from replaydb._kernel.selectors import BY_MERIT, Picked
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry


class LiveCollection:
    """`use` says whether a read counts for LRU, which no random draw does."""

    rows_stand_alone = True  # so that a client may draw them by itself

    def __init__(self, context: Context, entry: Entry) -> None:
        self.context, self.entry, self.settings = context, entry, entry.settings
        self.rows = RowSet(context, entry.table(), self._derived())
        self.layout = entry.layout  # as users see the rows, which may be stored otherwise
        self.index = self.rows.index
        self.parts: list[Part] = []
        self.priorities = Priorities(context, self.rows, self.settings.alpha, self.drawable)
        self.evictions = EvictionLog(context.committer, self.rows, self.scores if self.settings.score else None)
        self.filler = Filler(context, self.rows)
        self.sharing = Sharing(context, self.rows, self.layout)
        self.limits, self.pins = Limits(self), Pins(self)
        if self.rows_stand_alone and not self.settings.samples_per_insert:
            self.rows.cache.drawn_from, self.rows.cache.room = self.settings.min_size, self.limits.room

    def load(self, cursor: Cursor) -> None:
        self.priorities.prepare(cursor)
        self.rows.load(cursor, recency=True)
        self.priorities.load(cursor)
        self.evictions.load(cursor)
        self.pins.load(cursor)
        for part in self.parts:
            part.load(cursor)
        self._load_own(cursor)
        self.all_rows = AllRows(self)
        self.niches = Niches(self.rows, self.settings.keep_best) if self.settings.niche else None
        self.victims = Victims(self, self._kept())
        self.rate_limit = RateLimit(self.settings, len(self))

    def _load_own(self, cursor: Cursor) -> None:
        """Whatever else a feature keeps, once the rows and the parts are there."""

    def _kept(self) -> Kept | None:
        if not (self.settings.score and self.settings.keep_best):
            return None
        if self.niches and not unseen(self.settings, self.entry.specs, "niche"):
            return self.niches
        if self.settings.evict == "worst":  # the best of all go last anyway
            return None
        return KeptBest(self.rows, self.all_rows.prefix(BY_MERIT), self.settings.keep_best)

    def close(self) -> None:
        self.rows.close()
        self.priorities.close()
        for part in self.parts:
            part.close()

    def _derived(self) -> list[Derived]:
        name, goal = self.settings.score, self.settings.goal
        if name is None:
            return []

        def merits(rows: Rows) -> Array:
            if (name,) not in rows.layout.number:
                return np.full(len(rows), score_keys.UNRANKED)
            return score_keys.merits(rows.stored((name,)), rows.absent((name,)), goal)

        niche = [niche_column(self.settings.niche, self.entry.specs)] if self.settings.niche else []
        return [Derived(MERIT, [(name,)], merits), *niche]

    def scores(self, merits: Array) -> Array:
        dtype = next((s.read_dtype for s in self.rows.layout.specs if s.path == (self.settings.score,)), "")
        return score_keys.scores_of(merits, self.settings.goal, dtype)

    def __len__(self) -> int:
        return self.index.count

    def drawable(self) -> Array:
        return self.index.alive

    @property
    def nbytes(self) -> int:
        nbytes = self.rows.nbytes
        for part in self.parts:
            nbytes += part.nbytes
        return nbytes

    @property
    def awaits_first_row(self) -> bool:
        return not self.rows.next_seq and not self.settings.declared

    def stats(self) -> Stats:
        entry, settings = self.entry, self.settings
        totals: dict[str, Any] = {name: value for part in self.parts for name, value in part.totals().items()}
        limits, totals["pinned"] = (settings.budget, settings.capacity), len(self.pins)
        return Stats(entry.name, entry.kind, len(self), self.nbytes, *limits, self.evictions.total, **totals)

    # Writing

    def conformed(self, rows: Rows) -> Rows:
        if rows.layout is not self.layout:
            # Their writer may know fields that have gone since, which is no matter if these rows do without them.
            changed = set(rows.layout.specs) - set(self.layout.specs)
            if gone := {spec.path for spec in changed if rows.absent(spec.path).all()}:
                rows = rows.conformed(rows.layout.only(rows.layout.number.keys() - gone))
            self.check_known(rows)
        return rows.conformed(self.layout)

    def check_known(self, rows: Rows) -> None:
        if unknown := rows.layout.number.keys() - self.layout.number.keys():
            raise InvalidInput(
                f"{self.entry.name!r} no longer has the field {'.'.join(min(unknown))!r}, since it was rewound, "
                "restored or made anew. The rows that had it were not stored. Write them again if they still belong."
            )

    def encoded(self, rows: Rows) -> Rows:
        """Users' rows as they are stored."""
        return rows

    def encoded_patch(self, patch: Rows) -> Rows:
        return patch

    def accept(self, write: Append, rows: Rows, calls: Sequence[int], holder: Holder) -> None:
        """These are the rows of those of the write's calls that fit the fields."""
        if write.pool is not None or write.stream is not None:
            raise InvalidInput(f"These rows cannot be added to {write.name!r} in this way.")
        self.append(rows, calls)

    def append(self, rows: Rows, calls: Sequence[int] = ()) -> None:
        """`calls` says how the rows were grouped when the user gave them."""
        rows = self.encoded(rows)
        if self.limits.blindness:
            self.limits.check_room(len(rows), rows.nbytes)
        if len(calls) > 1 and self._order_matters() and self.limits.passed(len(rows), rows.nbytes):
            # Only here could batching change who is evicted, which would make a run depend on timing.
            for start, stop in pairwise(np.cumsum([0, *calls]).tolist()):
                self.append(rows.between(start, stop))
        elif len(rows):
            self._insert(rows)

    @property
    def _is_ranked(self) -> bool:
        return bool(self.settings.evict == "worst" or self.settings.keep_best or self.settings.objectives)

    def _order_matters(self) -> bool:
        return bool(self._is_ranked and self.settings.budget and self.rows.layout.sizes_vary)

    def _insert(self, rows: Rows, groups: Array | None = None) -> None:
        span, budget = self.rows.append(rows, groups), self.settings.budget
        if budget and self.rows.size_of(span) > budget:
            self.evict_oversized(np.arange(span.start, span.stop))
        self.limits.enforce()
        self.context.announce()

    def evict_oversized(self, positions: Array) -> None:
        """Rows that were accepted before the budget shrank must not push all the others out."""
        if self.settings.evict == "none":
            return
        if self.settings.budget and len(large := positions[self.rows.sizes(positions) > self.settings.budget]):
            self.evict(large)

    def evict(self, positions: Array) -> None:
        self.evictions.evict(positions)

    def editor(self) -> Editor[Any]:
        return Editor(self)

    # Reading

    def source(self, mentions: Callable[[str], Mentions], *expressions: str) -> str:
        """The FROM clause that a user's expressions need. It is called without the lock."""
        return view_name(self.entry.sql_name)

    def matches(self, fields: set[Path] | None, *, by_group: bool) -> Matches:
        """What keeps a condition's answers. It reads these fields of a row, or `by_group` of its whole group."""
        return Matches(self, fields)

    def require_niches(self) -> Niches:
        if self.niches is None:
            raise InvalidInput(
                "elites needs niches. Name the field that holds them: "
                f"db.{self.entry.kind}({self.entry.name!r}, niche=...)."
            )
        return self.niches

    def check_shape(self, request: Select) -> None:
        if request.shape is not None:
            raise InvalidInput(f"{request.name!r} cannot be sampled in this way.")

    def narrowed(self, request: Select, among: Candidates) -> Candidates:
        """Those of the candidates that the request's shape allows to be picked."""
        return among

    def shaped(self, request: Select, picked: Picked, drawn: Drawn) -> Picked:
        """All the rows that the picks stand for. How they are laid out may be noted in the answer."""
        return picked

    def nothing_to_draw(self, request: Select) -> Empty:
        if request.selector.sql:
            return Empty(f"Cannot sample {request.name!r}: no row that it may draw has a weight above 0.")
        if request.filter:
            return Empty(f"Cannot sample {request.name!r}: no row matches the filter. Widen it, or add rows first.")
        return Empty(
            f"Cannot sample {request.name!r}: it holds nothing that can be sampled. "
            "Add rows first, or set min_size to wait."
        )

    async def sampled(self, positions: Array, *, scattered: bool) -> Rows:
        return self.decoded(await self.rows.fetch(positions, admit=self.filler.all_fit, scattered=scattered))

    async def deliver(self, positions: Array, use: bool) -> Rows:
        if use and self.settings.evict == "lru" and len(positions):
            self.rows.touch(positions)
        return self.decoded(await self.rows.fetch(positions))

    def decoded(self, rows: Rows) -> Rows:
        """Stored rows as users see them."""
        return rows

    def positions_of(self, ids: Array, skip_missing: bool) -> Array:
        positions = self.index.find_ids(ids)
        if len(missing := ids[positions < 0]) and not skip_missing:
            raise NotFound(
                f"{self.entry.name!r} holds no row with id {missing[0]} ({len(missing):,} of {len(ids):,} ids are "
                "missing): it was evicted, or never added. Pass skip_missing=True to get the others."
            )
        found: Array = positions[positions >= 0]
        return found

    async def get(self, ids: Array, skip_missing: bool, use: bool) -> Drawn:
        return Drawn((await self.deliver(self.positions_of(ids, skip_missing), use)).pack())

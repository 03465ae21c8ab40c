"""A buffer's live state: its rows, held within its limits. Searches and episode sets extend it."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from replaydb._core import score_keys
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rate_limit import RateLimit
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import unseen, unseen_ranking
from replaydb._engine.embeddings.field import EmbeddingField
from replaydb._engine.embeddings.scan_columns import code_columns
from replaydb._engine.kinds.staging import Staging
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.eviction_log import EvictionLog
from replaydb._engine.rows.index import MERIT
from replaydb._engine.rows.rowset import Derived, RowSet
from replaydb._engine.selectors import eviction
from replaydb._engine.selectors.eviction_order import EvictionOrder
from replaydb._engine.selectors.kept import Kept, KeptBest
from replaydb._engine.selectors.niches import Niches, niche_column
from replaydb._engine.selectors.priorities import Priorities
from replaydb._engine.selectors.sampler import Sampler
from replaydb._engine.selectors.sharing import Sharing
from replaydb._engine.selectors.top_k import BestRows
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.entry import Entry
from replaydb._errors import InvalidInput, NotFound
from replaydb._protocol import Drawn, Sample, Stats, Weight


class LiveBuffer:
    """Every method needs the engine's lock. `use` says whether a read counts for LRU, which no random draw does."""

    def __init__(self, context: Context, entry: Entry) -> None:
        self.context, self.entry, self.settings = context, entry, entry.settings
        self.rows = RowSet(context, entry.table(), self._derived() + code_columns(entry.stored_layout))
        self.layout = entry.layout  # as users see the rows; an embedding is stored otherwise
        self.embeddings = EmbeddingField(context, entry, entry.vector, self.rows, self.scores) if entry.vector else None
        self.index = self.rows.index
        self.pools = Staging(context, entry)
        self.priorities = Priorities(context, self.rows, self.settings.alpha, self.drawable)
        self.evictions = EvictionLog(context.committer, self.rows, self.scores if self.settings.score else None)
        self.sampler = Sampler(context, self.rows, self.priorities, lone_rows=entry.kind != "episodes")
        self._unseen = unseen_ranking(entry.settings, entry.specs) if entry.kind == "buffer" else None
        self.may_evict = self.settings.evict != "none" and self._unseen is None
        self.sharing = Sharing(context, self.rows, self._forecast)
        if entry.kind != "episodes" and not self.settings.samples_per_insert:
            self.rows.cache.drawn_from = self.settings.min_size

    def load(self, cursor: Cursor) -> None:
        settings, sql_order = self.settings, self.context.sql_order
        self.priorities.prepare(cursor)
        self.rows.load(cursor, recency=True)
        self.priorities.load(cursor)
        self.evictions.load(cursor)
        self._load_parts(cursor)
        if self.embeddings:
            self.embeddings.load(cursor)
        self.best_rows = BestRows(self.rows, sql_order, settings.keep_best) if settings.score else None
        self.niches = Niches(self.rows, settings.keep_best) if settings.niche else None
        self.victims = eviction.POLICIES[settings.evict](self.rows, sql_order, self._kept())
        self.rate_limit = RateLimit(settings, len(self))

    def _load_parts(self, cursor: Cursor) -> None:
        self.pools.load(cursor)

    def _kept(self) -> Kept | None:
        """The rows that are evicted last."""
        if not (self.best_rows and self.settings.keep_best):
            return None
        if self.niches and not unseen(self.settings, self.entry.specs, "niche"):
            return self.niches
        if self.settings.evict == "worst":  # the best of all go last anyway
            return None
        return KeptBest(self.rows, self.best_rows, self.settings.keep_best)

    def close(self) -> None:
        for part in (self.rows, self.pools, self.priorities):
            part.close()
        if self.embeddings:
            self.embeddings.close()

    def rowsets(self) -> list[RowSet]:
        return [self.rows, *self.pools.rowsets()]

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
        dtype = next((spec.dtype for spec in self.rows.layout.specs if spec.path == (self.settings.score,)), "")
        return score_keys.scores_of(merits, self.settings.goal, dtype)

    def __len__(self) -> int:
        return self.index.count

    def drawable(self) -> Array:
        return self.index.alive

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.pools.nbytes + (self.embeddings.compressed.rows.nbytes if self.embeddings else 0)

    def stats(self) -> Stats:
        entry, settings, codes = self.entry, self.settings, self.embeddings.compressed if self.embeddings else None
        codec = self.embeddings.stored_codec if self.embeddings else None
        return Stats(
            entry.name, entry.kind, len(self), self.nbytes, settings.budget, settings.capacity, self.evictions.total,
            compressed=len(codes.rows) if codes else 0, codes_dropped=codes.dropped.total if codes else 0,
            staged=len(self.pools), staged_dropped=self.pools.dropped,
            fits=codec.fit_count if codec else 0, fit_bytes=codec.fit_bytes if codec else 0,
        )  # fmt: skip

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
            raise InvalidInput(f"{self.entry.name!r} has no field {'.'.join(min(unknown))!r}; it was made anew.")

    def encoded(self, rows: Rows) -> Rows:
        return self.embeddings.encoded(rows) if self.embeddings else rows

    def append(self, rows: Rows, calls: Sequence[int] = ()) -> None:
        """`calls` says how the rows were grouped when the user gave them."""
        settings = self.settings
        ranked = settings.evict == "worst" or settings.keep_best or settings.objectives
        order_matters = bool(ranked and settings.budget and self.rows.layout.sizes_vary)
        if self.embeddings:
            rows = self.embeddings.encoded(rows)
            if self.embeddings.compressed.limit:
                order_matters = bool(ranked or rows.layout.sizes_vary)
        if self._unseen:
            self.check_room(len(rows), len(rows) * rows.layout.fixed_bytes + int(rows.variable_bytes().sum()))
        if len(calls) > 1 and order_matters and self._would_evict(rows):
            # Only here could batching change who is evicted, which would make a run depend on timing.
            for start, stop in pairwise(np.cumsum([0, *calls]).tolist()):
                self.append(rows.between(start, stop))
        elif len(rows):
            self._insert(rows)

    def _insert(self, rows: Rows, groups: Array | None = None) -> None:
        span, budget = self.rows.append(rows, groups), self.settings.budget
        if budget and self.rows.size_of(span) > budget:
            self.evict_oversized(np.arange(span.start, span.stop))
        self.enforce_limits()
        self.context.announce()

    def _would_evict(self, rows: Rows) -> bool:
        nbytes = self.nbytes + len(rows) * rows.layout.fixed_bytes + int(rows.variable_bytes().sum())
        return nbytes > (self.settings.budget or np.inf) or len(self) + len(rows) > (self.settings.capacity or np.inf)

    def evict_oversized(self, positions: Array) -> None:
        """Rows that were accepted before the budget shrank must not push all the others out."""
        if self.settings.evict == "none":
            return
        if self.settings.budget and len(large := positions[self.rows.sizes(positions) > self.settings.budget]):
            self._evict(large)

    def stage(self, pool: str, rows: Rows) -> None:
        rows = self.encoded(rows)
        self.check_room(0, len(rows) * rows.layout.fixed_bytes + int(rows.variable_bytes().sum()))
        self.pools.stage(pool, rows, self._staged_groups(rows))
        self.rows.cache.forget_forecast()
        self.enforce_limits()

    def _staged_groups(self, rows: Rows) -> Array | None:
        return None

    def publish(self) -> None:
        """Hand every staged row over. It must run in the committer's exclusive section."""
        for pool in self.pools.rowsets():
            for rows, _ in self.pools.drained(pool):
                self.append(rows)

    def limit_passed(self, rows: int, nbytes: int) -> str | None:
        """The limit, in words, that so many more rows and bytes would exceed."""
        if len(self) + rows > (self.settings.capacity or np.inf):
            return f"capacity={self.settings.capacity:,}"
        if self.nbytes + nbytes > (self.settings.budget or np.inf):
            return f"a budget of {self.settings.budget:,} bytes"
        return None

    def check_room(self, rows: int = 0, nbytes: int = 0) -> None:
        """Under evict="none", refuse a change that cannot wait for room as `add` does.

        So too where victims would be chosen by a field that no row has had, as when its name is misspelt.
        """
        if self.may_evict or not (limit := self.limit_passed(rows, nbytes)):
            return
        exceeds = f"Nothing was changed: {self.entry.name!r} would exceed {limit}"
        if self._unseen:
            raise InvalidInput(f"{exceeds}, and cannot tell which rows to keep. {self._unseen}")
        raise InvalidInput(f"{exceeds}, and it never evicts. Raise the limit, or take or delete some rows first.")

    def apply_limits(self, shrink: bool) -> None:
        """After a change of settings. Only with `shrink` may that cost anything that is held."""
        if shrink:
            if self._unseen:
                self.check_room()
            self.pools.trim()
            self._evict_excess()
            self.enforce_limits()
        elif excess := self._excess():
            raise InvalidInput(
                f"{self.entry.name!r} holds {excess}, so nothing was changed. Give a higher limit or, to evict what "
                "does not fit, shrink=True (--shrink on the command line)."
            )

    def _excess(self) -> str | None:
        """In words, what is held beyond a limit."""
        if limit := self.limit_passed(0, 0):
            return f"{len(self):,} rows in {self.nbytes:,} bytes, which is more than {limit} allows"
        if self.pools.largest > (self.settings.pool_capacity or np.inf):
            return (
                f"a pool of {self.pools.largest:,} staged rows, more than pool_capacity={self.settings.pool_capacity}"
            )
        if self.embeddings and len((codes := self.embeddings.compressed).rows) > codes.limit:
            return f"{len(codes.rows):,} codes of evicted rows, and these limits leave room for {codes.limit:,}"
        return None

    def enforce_limits(self) -> None:
        if self.settings.evict != "none":
            self._evict_excess()

    def _evict_excess(self) -> None:
        """The one eviction path. It frees exactly as much as the limits require."""
        budget, capacity, rows = self.settings.budget, self.settings.capacity, self.rows
        if self.embeddings:
            self.embeddings.compressed.trim()
        while capacity is not None and len(self) > capacity:
            self._evict(self.victims.pop(len(self) - capacity))
        while budget is not None and (excess := self.nbytes - budget) > 0:
            spare = len(rows)
            if self.embeddings:  # codes go before the keep_best rows do, and before the only row
                spare = max(0, spare - max(self.settings.keep_best, 1))
                if not spare and len(self.embeddings.compressed.rows):
                    self.embeddings.compressed.free(excess)
                    continue
            if not len(rows):
                self.pools.drop_oldest(excess)
                continue
            victims = self.victims.pop(min(spare or 1, -(-excess * len(rows) // rows.nbytes)))
            if len(victims) > 1 and rows.layout.sizes_vary:
                needed = int(rows.sizes(victims).cumsum().searchsorted(excess)) + 1
                self.victims.give_back(victims[needed:])
                victims = victims[:needed]
            self._evict(victims)

    def _forecast(self, count: int) -> tuple[int, Array]:
        """How many more rows of a fixed size fit, and up to `count` victims of those after them."""
        settings, room = self.settings, 2**31
        if settings.capacity is not None:
            room = settings.capacity - len(self)
        if settings.budget is not None and self.rows.layout.sizes_vary:
            return 0, NO_POSITIONS
        if settings.budget is not None:
            room = min(room, (settings.budget - self.nbytes) // self.rows.layout.fixed_bytes)
        if room >= count or settings.keep_best or not isinstance(self.victims, EvictionOrder):
            return max(room, 0), NO_POSITIONS
        return max(room, 0), self.victims.upcoming(count)

    def _evict(self, positions: Array) -> None:
        if self.embeddings:
            self.embeddings.compress(positions)
        self.evictions.evict(positions)

    # Reading

    def deliver(self, positions: Array, use: bool) -> Rows:
        """The last step of every read, since it may release the lock."""
        if use and self.settings.evict == "lru" and len(positions):
            self.rows.touch(positions)
        return self.decoded(self.rows.read(positions))

    def decoded(self, rows: Rows) -> Rows:
        return self.embeddings.decoded(rows) if self.embeddings else rows

    def positions_of(self, ids: Array, skip_missing: bool) -> Array:
        positions = self.index.find_ids(ids)
        if len(missing := ids[positions < 0]) and not skip_missing:
            raise NotFound(
                f"{self.entry.name!r} holds no row with id {missing[0]} ({len(missing):,} of {len(ids):,} ids are "
                "missing): it was evicted, or never added. Pass skip_missing=True to get the others."
            )
        found: Array = positions[positions >= 0]
        return found

    def get(self, ids: Array, skip_missing: bool, use: bool) -> Drawn:
        return Drawn(self.deliver(self.positions_of(ids, skip_missing), use).pack())

    def ids(self, allowed: Array | None) -> Array:
        positions = np.flatnonzero(self.drawable()[: self.index.end]) if allowed is None else allowed
        return self.index.id[positions].astype(np.int64)

    def ranked_at_least(self, positions: Array, min_rank: float | None) -> Array:
        return positions

    def top_k(self, count: int, allowed: Array | None, min_rank: float | None, use: bool) -> Drawn:
        if self.best_rows is None:
            raise InvalidInput(f"top_k needs a score. Name its field: db.buffer({self.entry.name!r}, score=...).")
        return Drawn(self.deliver(self.ranked_at_least(self.best_rows.top(count, allowed), min_rank), use).pack())

    def sample(self, request: Sample, allowed: Array | None) -> Drawn:
        if request.min_rank is not None:
            allowed = self.candidates(request, allowed)
        draw = self.sampler.draw(request, allowed)
        self.count_samples(request, len(draw.positions))
        if not self.embeddings and (located := self.sharing.locate(request, draw.positions)):
            return draw.with_rows(*located)
        return draw.with_rows(self.decoded(self.sampler.read(request, draw)).pack())

    def candidates(self, request: Sample, allowed: Array | None) -> Array:
        """Every position that the sample could pick."""
        return self.ranked_at_least(self.index.live() if allowed is None else allowed, request.min_rank)

    def weigh(self, request: Sample, allowed: Array | None) -> Weight:
        if allowed is None and request.min_rank is None and not request.narrows_starts:
            if not request.prioritized:
                return Weight(len(self))
            tree = self.priorities.tree()
            return Weight(len(self), tree.total(), tree.least(), self.priorities.tree_log_scale)
        positions = self.candidates(request, allowed)
        if not request.prioritized:
            return Weight(len(positions))
        weights, log_scale = self.priorities.weights(positions)
        return Weight(len(positions), float(weights.sum()), float(weights[weights > 0].min(initial=np.inf)), log_scale)

    def count_samples(self, request: Sample, count: int) -> None:
        if self.settings.samples_per_insert and not request.repeats:
            self.rate_limit.sampled(count)
            self.context.announce()

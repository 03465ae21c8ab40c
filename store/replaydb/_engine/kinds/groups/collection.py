"""A buffer with `group_by`, whose groups are evicted, deleted and sampled whole."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import missing_key
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.groups.members import KEY, Members, keys_of, whole_groups
from replaydb._engine.rows.index import GROUP
from replaydb._engine.rows.rowset import Derived
from replaydb._engine.selectors.sampling import Draw
from replaydb._engine.storage.cursor import Cursor
from replaydb._errors import Empty, InvalidInput
from replaydb._protocol import MAX_DRAWS, Drawn, Sample


class LiveGroups(LiveBuffer):
    def _derived(self) -> list[Derived]:
        return [*super()._derived(), self._key_column()]

    def _key_column(self) -> Derived:
        return Derived(KEY, [(self.settings.group_by or "",)], self._keys)

    def _keys(self, rows: Rows) -> Array:
        return keys_of(self.settings.group_by or "", rows)

    def _load_parts(self, cursor: Cursor) -> None:
        self.pools.derived = [self._key_column()]
        super()._load_parts(cursor)
        self.members = Members(self.rows, self.settings.group_size or 1)

    # Writing

    def conformed(self, rows: Rows) -> Rows:
        rows, key = super().conformed(rows), (self.settings.group_by or "",)
        if len(rows) and (key not in rows.layout.number or rows.absent(key).any()):
            raise missing_key(self.settings)
        return rows

    def append(self, rows: Rows, calls: Sequence[int] = ()) -> None:
        """Whether a row finds its group still there must not depend on how calls travel."""
        apart = len(calls) > 1 and self._would_evict(rows)
        for start, stop in pairwise(accumulate(calls if apart else [len(rows)], initial=0)):
            if len(some := rows.between(start, stop)):
                keys = self._keys(some)
                whole = whole_groups(keys, some.ids, calls if calls and not apart else [len(some)], self.members.size)
                self._insert(self.encoded(some), self.members.placed(keys, some.ids, whole))

    def _staged_groups(self, rows: Rows) -> Array:
        return whole_groups(self._keys(rows), rows.ids, [len(rows)], self.members.size)

    def publish(self) -> None:
        """Nothing is evicted meanwhile, since a piece may end in the middle of a group."""
        for pool in self.pools.rowsets():
            index, live = pool.index, pool.index.live()
            index[GROUP][live] = self.members.placed(index[KEY][live], index.id[live], index[GROUP][live])
            for rows, positions in self.pools.drained(pool):
                self.rows.append(rows, index[GROUP][positions])
        self.enforce_limits()
        self.context.announce()

    def _evict(self, positions: Array) -> None:
        """The groups of these victims, in turn, until the limits hold."""
        excess_rows = len(self) - (self.settings.capacity or np.inf)
        excess_bytes = self.nbytes - (self.settings.budget or np.inf)
        groups = []
        for group in self.members.around(positions):
            groups.append(group)
            excess_rows -= len(group)
            excess_bytes -= self.rows.size_of(group)
            if excess_rows <= 0 and excess_bytes <= 0:
                break
        super()._evict(np.concatenate(groups))
        self.victims.give_back(positions[self.index.alive[positions]])

    def _forecast(self, count: int) -> tuple[int, Array]:
        """It names no victims, since one more row may push out several."""
        return super()._forecast(count)[0], NO_POSITIONS

    # Sampling

    def sample_groups(self, request: Sample, allowed: Array | None) -> Drawn:
        """A group's weight is the sum of its rows'. Each of its rows reports the group's probability."""
        members = self.members
        heads = np.flatnonzero(members.is_head[: self.index.end]) if allowed is None else members.wholly_among(allowed)
        if not len(heads) and request.replace and request.count:
            matching = " whose rows all match the filter" * (allowed is not None)
            raise Empty(f"Cannot sample groups of {request.name!r}: it holds no complete group{matching}.")
        if request.replace and request.count * members.size > MAX_DRAWS:
            raise InvalidInput(f"One call returns at most {MAX_DRAWS:,} rows. Ask for fewer groups.")
        draw = self._draw(request, heads)
        positions = members.of(draw.positions).reshape(-1)
        if draw.probabilities is not None and draw.weights is not None:
            draw.probabilities, draw.weights = (
                draw.probabilities.repeat(members.size),
                draw.weights.repeat(members.size),
            )
        self.count_samples(request, len(positions))
        return draw.with_rows(self.deliver(positions, use=False).pack())

    def _draw(self, request: Sample, heads: Array) -> Draw:
        rng = self.context.rng if request.seed is None else np.random.default_rng(request.seed)
        weights = np.zeros(0)
        if request.prioritized and len(heads):
            of_rows = self.priorities.weights(self.members.of(heads).reshape(-1)).values
            weights = of_rows.reshape(len(heads), -1).sum(axis=1)
        if not weights.any():
            count = request.count if request.replace else min(request.count, len(heads))
            return Draw(heads[rng.choice(len(heads), count, request.replace)], len(heads))
        chances = weights / weights.sum()
        count = request.count if request.replace else min(request.count, int(np.count_nonzero(chances)))
        chosen = rng.choice(len(heads), count, request.replace, chances)
        least = chances[chances > 0].min()
        return Draw(heads[chosen], len(heads), chances[chosen], (least / chances[chosen]) ** request.beta)

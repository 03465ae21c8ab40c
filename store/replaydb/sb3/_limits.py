"""Keeping a buffer's steps within `buffer_size`, in an episode set that may also hold other writers' steps."""

from types import EllipsisType as Omitted
from typing import Any

import numpy as np

from replaydb._client.state import State
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.sql_text import view_name
from replaydb._features.episodes.handle import Episodes
from replaydb._kernel.protocol import Stats
from replaydb._store.handle import Store
from replaydb.sb3 import _older
from replaydb.sb3._streams import CAPACITIES, OWN_STREAMS, Streams

_REPLACED = "sb3-replaced-capacity"  # of the state: the capacity that each set had before a buffer gave it one
_MOST_UNWATCHED = 1024  # steps between two looks for another writer
_SHARE_OF_BUDGET = 0.9  # that a shared set is kept within, since its steps may differ in size


def held_episodes(store: Store, episodes: Episodes) -> dict[str, Array]:
    """Oldest first: each `episode`, its `stream`, its `steps` still held, and whether it is a buffer's `own`."""
    found = store.sql(
        "SELECT episode, e.stream, count(*) AS steps, "
        f"starts_with(e.stream, ?) OR {_older.was_a_buffers(store, episodes)} AS own "
        f"FROM {view_name(episodes.sql_name)} s JOIN meta.episodes e USING (episode) "
        "GROUP BY episode, e.stream, e.started ORDER BY e.started, episode",
        [OWN_STREAMS],
        timeout=None,
    )
    return {name: found[name].to_numpy() for name in found.column_names}


class Room:
    """While a set holds only buffers' steps, `capacity` is its own, and it evicts the oldest.

    Once it is `shared` with other writers, that would evict theirs. So it has the limits that the user gave it, and
    the buffer deletes its own oldest episodes in time to stay within those and `capacity`.
    """

    def __init__(self, store: Store, episodes: Episodes, streams: Streams, capacity: int, evicts_others: bool) -> None:
        self.shared = False
        self._store, self._episodes, self._streams = store, episodes, streams
        self._capacity, self._evicts_others = capacity, evicts_others
        self._given, self._replaced = (State(store._connection, scope) for scope in (CAPACITIES, _REPLACED))
        self._free = 0  # steps that may be added before the next look
        self._expected = 0  # the steps ever added at the next look, if nobody else writes

    def apply(self, most_steps: int, budget: int | Omitted | None, shrink: bool) -> None:
        """`most_steps` is the user's buffer_size, which the capacity rounds down to whole steps of every env."""
        name, stats = self._episodes.name, self._episodes.stats()
        held = self._others_too(stats)
        own = stats.rows if held is None else held["steps"][held["own"]].sum()
        over_budget = isinstance(budget, int) and stats.bytes > budget
        if not shrink and (over_budget or own > most_steps):
            limit = f"the budget of {budget:,} bytes" if over_budget else f"buffer_size={most_steps:,}"
            raise InvalidInput(
                f"{self._episodes!r} holds {own:,} steps, and {limit} would delete some. Raise it, give another "
                '"path" or "name" in replay_buffer_kwargs, or pass "shrink": True there to delete the oldest.'
            )
        if held is not None:
            self._make_room(held, len(self._streams), budget)
            self._store.episodes(name, budget=budget)
            return
        if self._given.get(name) != stats.capacity:
            self._replaced[name] = stats.capacity
        if stats.capacity != self._capacity:
            self._given[name] = self._capacity
        self._store.episodes(name, budget=budget, capacity=self._capacity, shrink=True)
        self._expected = stats.rows + stats.evicted

    def make(self, count: int) -> None:
        """Call it before adding that many steps."""
        if count > self._free:
            stats = self._episodes.stats()
            written = stats.rows + stats.evicted
            if (self.shared or written != self._expected) and (held := self._others_too(stats)) is not None:
                self._make_room(held, count, ...)
            elif self.shared:  # the others' steps have gone
                self.shared = False
                self.apply(self._capacity, ..., shrink=True)
            else:
                fits = self._capacity if stats.budget is None else min(self._capacity, stats.rows)
                self._free = min(fits // 4, _MOST_UNWATCHED)
            self._expected = written
        self._free -= count
        self._expected += count

    def _others_too(self, stats: Stats) -> dict[str, Array] | None:
        """The episodes held, if some are others' and must be kept."""
        if self._evicts_others or not stats.rows:
            return None
        held = held_episodes(self._store, self._episodes)
        return None if held["own"].all() else held

    def _make_room(self, held: dict[str, Array], count: int, budget: Any) -> None:
        name, stats = self._episodes.name, self._episodes.stats()
        if not self.shared and stats.capacity is not None and self._given.get(name) == stats.capacity:
            before = self._replaced.get(name)
            stats = self._store.episodes(name, capacity=before if (before or 0) >= stats.rows else None).stats()
            self._given[name] = 0
        self.shared = True
        episodes, steps = held["episode"][held["own"]], held["steps"][held["own"]]
        own, others = int(steps.sum()), int(held["steps"][~held["own"]].sum())
        room = self._capacity if stats.capacity is None else min(self._capacity, stats.capacity - others)
        if (budget := stats.budget if budget is ... else budget) is not None:
            room = min(room, int(_SHARE_OF_BUDGET * budget * stats.rows / stats.bytes) - others)
        if room < count:
            raise InvalidInput(
                f"{self._episodes!r} holds {others:,} steps that others wrote, and its limits leave no room for "
                f'{count:,} more. Raise them, or pass "evict_others": True in replay_buffer_kwargs.'
            )
        cut = episodes[steps >= max(room // 4, 1)]  # or deleting one endless episode would leave nothing
        if own + count > room:  # a little more than is needed, since each deletion takes a query and a commit
            doomed = 1 + int(np.searchsorted(steps.cumsum(), own + max(count, room // 32) - room))
            self._episodes.delete(episodes[:doomed])
            own, cut = own - int(steps[:doomed].sum()), np.concatenate([cut, episodes[:doomed]])
        self._streams.cut(cut)
        self._free = min(room - own, room // 4)
        if budget is not None:
            self._free = min(self._free, (room + others) // 16)

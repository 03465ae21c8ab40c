"""Making `buffer_size` the capacity of an episode set that may hold other people's steps."""

import warnings
from typing import Any

from replaydb._handles.episodes.episode_set import Episodes
from replaydb._handles.state import State
from replaydb._handles.store import Store

_SCOPE = "sb3-capacity"  # of the state: the capacity that a buffer last gave to each set
_CHOICE = 'In replay_buffer_kwargs, "evict_others": True lets the buffer evict them, and False keeps them.'


def apply_limits(store: Store, episodes: Episodes, capacity: int, budget: Any, evict_others: bool | None) -> bool:
    """Set the limits unless that would delete what others wrote. Returns whether the set holds such steps.

    A set is a buffer's own while its capacity is the one that a buffer gave it.
    """
    given, stats = State(store._connection, _SCOPE), episodes.stats()
    own = stats.capacity is not None and given.get(episodes.name) == stats.capacity
    over_budget = isinstance(budget, int) and stats.bytes > budget
    tightens = over_budget or (stats.rows > 0 and (stats.capacity is None or capacity < stats.capacity))
    of_others, excess = tightens and not own, stats.rows - capacity
    spare = of_others and (excess > 0 or over_budget if evict_others is None else not evict_others)
    if evict_others is None and tightens:
        held = f"{episodes!r} holds {stats.rows:,} steps"
        if spare:
            limit = f"buffer_size={capacity:,}" if excess > 0 else f"the budget of {budget:,} bytes"
            _warn(f"{held} that others wrote, so {limit} is not applied and the set keeps its own limits. {_CHOICE}")
        elif of_others:
            _warn(f"{held} that others wrote. They go first once buffer_size={capacity:,} is reached. {_CHOICE}")
        elif excess > 0:
            _warn(f"{held}, so the smaller buffer_size={capacity:,} deletes the oldest {excess:,}.")
    if not spare:
        store.episodes(episodes.name, budget, capacity)
        if capacity != stats.capacity and (own or tightens or not stats.rows):
            given[episodes.name] = capacity
    return of_others


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)

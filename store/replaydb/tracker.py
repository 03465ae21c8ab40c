"""The lifecycle of episodes that are known only by their ids, as in a policy server."""

from __future__ import annotations

import asyncio
import inspect
import os
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from replaydb._core import arguments
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.locks import ClientLock
from replaydb._core.sql_text import view_name
from replaydb._store.handle import Store

if TYPE_CHECKING:
    import pyarrow as pa

__all__ = ["EpisodeTracker", "Event"]

EpisodeId = str | int
EpisodeIds = Mapping[int, EpisodeId | None] | Sequence[EpisodeId | None] | EpisodeId

_FIELDS = {"event": str, "session": str, "route": str, "env_index": "int64", "episode_id": str, "key": str, "run": str}
_EPISODES = """
    SELECT s.session, s.route, s.env_index, s.episode_id,
        CASE WHEN e.key IS NOT NULL THEN 'ended' WHEN r.status = 'open' THEN 'open' ELSE 'interrupted' END AS status,
        s._time AS started, e._time AS ended
    FROM {events} s LEFT JOIN {events} e ON e.key = s.key AND e.event = 'end'
        LEFT JOIN meta.episodes r ON r.stream = s.run
    WHERE s.event = 'start' ORDER BY s._seq
"""


@dataclass(frozen=True)
class Event:
    """What a callback of `EpisodeTracker` is given.

    Attributes:
        kind: "start", "end" or "reset".
        session, route: As they were given to `observe`.
        env_index, episode_id: Which episode started or ended. A reset is of a whole route, so it has None for both.
    """

    kind: Literal["start", "end", "reset"]
    session: str
    route: str
    env_index: int | None = None
    episode_id: EpisodeId | None = None


Callback = Callable[[Event], Any]
_Slot = tuple[str, str, int]


class _Active(NamedTuple):
    episode_id: EpisodeId
    key: str


class EpisodeTracker:
    """Holds the active episode id of each (session, route, env index), and records their starts and ends.

    >>> tracker = replaydb.tracker.EpisodeTracker(db)
    >>> [event.kind for event in tracker.observe("session", "/act", ["first"])]
    ['start']
    >>> [event.kind for event in tracker.observe("session", "/act", ["second"])]
    ['end', 'reset', 'start']
    >>> [event.episode_id for event in tracker.finish()]
    ['second']

    Args:
        db, name: The store, and the name of the buffer that holds the record.
        on_start, on_end, on_reset: Plain or async functions of one `Event`, which run once it is committed. If one
            raises, the other events are still delivered, and then the first error reaches the caller.
    """

    def __init__(
        self, db: Store, name: str = "lifecycle", *, on_start: Callback | None = None, on_end: Callback | None = None,
        on_reset: Callback | None = None,
    ) -> None:  # fmt: skip
        self._callbacks = {"start": on_start, "end": on_end, "reset": on_reset}
        for kind, callback in self._callbacks.items():
            if callback is not None and not callable(callback):
                raise InvalidType(f"on_{kind} must be a function of one event; got {arguments.brief(callback)}.")
        self._db, self._events = db, db.buffer(name, evict="fifo", fields=_FIELDS)
        # An episode of the store's own stays open while any is tracked, since the store marks it if we die.
        self._runs = db.episodes(f"{name}_runs", capacity=1)
        self._run = self._runs.writer()
        self._active: dict[_Slot, _Active] = {}
        self._undelivered: list[Event] = []
        self._lock = ClientLock()

    @property
    def active(self) -> dict[tuple[str, str, int], EpisodeId]:
        """The episode id of each (session, route, env index)."""
        with self._lock:
            return {slot: active.episode_id for slot, active in self._active.items()}

    def observe(self, session: str, route: str, episode_ids: EpisodeIds, reset: bool = False) -> list[Event]:
        """Note the episode ids of an observation from a `session` and `route`, and return the events that follow.

        They are in the order delivered: the ends of slots whose id changed, one reset if any did, then the starts.

        Args:
            episode_ids: A dict by env index, a list from env 0 on, or one env's id. A slot that is left out, or
                None, stays as it is.
            reset: Whether to deliver a reset even if no id changed.

        Raises:
            InvalidInput: If a callback is async and an event loop is running. Use `observe_async` there.
        """
        self._check_can_block("observe")
        return self._deliver(self._observed(session, route, episode_ids, reset))

    def finish(self, session: str | None = None, route: str | None = None) -> list[Event]:
        """End every active episode, or those of one `session` or `route`, and return the events.

        They are in order of env index, then of episode id.
        """
        self._check_can_block("finish")
        return self._deliver(self._finished(session, route))

    async def observe_async(
        self, session: str, route: str, episode_ids: EpisodeIds, reset: bool = False
    ) -> list[Event]:
        """Do as `observe` does with `session`, `route`, `episode_ids` and `reset`, inside an event loop."""
        return await self._deliver_async(self._observed(session, route, episode_ids, reset))

    async def finish_async(self, session: str | None = None, route: str | None = None) -> list[Event]:
        """Do as `finish` does with `session` and `route`, inside an event loop."""
        return await self._deliver_async(self._finished(session, route))

    def episodes(self) -> pa.Table:
        """Every episode in the table, with its status: open, ended, or interrupted if its tracker went away."""
        return self._db.sql(_EPISODES.format(events=view_name(self._events.sql_name)))

    # Recording

    def _observed(self, session: str, route: str, episode_ids: EpisodeIds, reset: bool) -> list[Event]:
        session, route = arguments.text("session", session), arguments.text("route", route)
        given = {(session, route, index): episode_id for index, episode_id in _by_index(episode_ids)}
        reset = arguments.flag("reset", reset)
        with self._lock:
            changed = [slot for slot in given if slot in self._active and self._active[slot].episode_id != given[slot]]
            events = [self._end(slot) for slot in changed]
            if reset or changed:
                events.append(Event("reset", session, route))
            return events + [self._start(slot, given[slot]) for slot in given if slot not in self._active]

    def _finished(self, session: str | None, route: str | None) -> list[Event]:
        def order(slot: _Slot) -> tuple[int, bool, EpisodeId]:
            episode_id = self._active[slot].episode_id
            return slot[2], isinstance(episode_id, str), episode_id

        with self._lock:
            slots = [slot for slot in self._active if session in (None, slot[0]) and route in (None, slot[1])]
            events = [self._end(slot) for slot in sorted(slots, key=order)]
            if not self._active and self._run.episode is not None:
                self._run.step(0, 0.0, 0, terminated=True)
            return events

    def _start(self, slot: _Slot, episode_id: EpisodeId) -> Event:
        event = Event("start", *slot, episode_id)
        if self._run.episode is None:
            self._run = self._runs.writer(_new_key())
            self._run.reset(0)
        self._write(event, key=(key := _new_key()), run=self._run.stream)
        self._active[slot] = _Active(episode_id, key)
        return event

    def _end(self, slot: _Slot) -> Event:
        event = Event("end", *slot, self._active[slot].episode_id)
        self._write(event, key=self._active[slot].key)
        del self._active[slot]
        return event

    def _write(self, event: Event, **link: str) -> None:
        slot = {"session": event.session, "route": event.route, "env_index": event.env_index}
        self._events.add({"event": event.kind, **slot, "episode_id": str(event.episode_id), **link})

    # Delivering

    def _check_can_block(self, method: str) -> None:
        if any(map(inspect.iscoroutinefunction, self._callbacks.values())) and _in_event_loop():
            raise InvalidInput(f"Async callbacks inside a running event loop need `await tracker.{method}_async(...)`.")

    def _deliver(self, events: list[Event]) -> list[Event]:
        with self._delivery(events) as (queue, errors):
            if queue:
                self._events.flush()
            while queue:
                with _noting(errors):
                    if inspect.isawaitable(result := self._call(queue.popleft())):
                        _run_to_end(result)
        return events

    async def _deliver_async(self, events: list[Event]) -> list[Event]:
        with self._delivery(events) as (queue, errors):
            if queue:
                await asyncio.to_thread(self._events.flush)
            while queue:
                with _noting(errors):
                    if inspect.isawaitable(result := self._call(queue.popleft())):
                        await result
        return events

    @contextmanager
    def _delivery(self, events: list[Event]) -> Iterator[tuple[deque[Event], list[Exception]]]:
        """Events that Ctrl-C or a cancellation leaves in the queue come first in the next call."""
        with self._lock:
            events[:0], self._undelivered = self._undelivered, []
        queue, errors = deque(events), list[Exception]()
        try:
            yield queue, errors
        finally:
            with self._lock:
                self._undelivered += queue
        for later in errors[1:]:
            errors[0].add_note(f"A later callback also raised {later!r}.")
        if errors:
            raise errors[0]

    def _call(self, event: Event) -> Any:
        callback = self._callbacks[event.kind]
        return None if callback is None else callback(event)


def _new_key() -> str:
    """Rows are not linked by id, since merging stores shifts ids."""
    return os.urandom(8).hex()


def _by_index(episode_ids: Any) -> list[tuple[int, EpisodeId]]:
    if isinstance(episode_ids, str | bytes) or not hasattr(episode_ids, "__len__"):
        episode_ids = [episode_ids]
    pairs = episode_ids.items() if isinstance(episode_ids, Mapping) else enumerate(episode_ids)
    return sorted((arguments.whole("An env index", index), _id(given)) for index, given in pairs if given is not None)


def _id(given: Any) -> EpisodeId:
    if hasattr(given, "__index__"):
        return arguments.whole("An episode id", given, -(2**128), 2**128)
    return arguments.text("An episode id that is not an integer", given)


@contextmanager
def _noting(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(error)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _run_to_end(awaitable: Awaitable[Any]) -> None:
    async def wait() -> None:
        await awaitable

    if _in_event_loop():
        raise InvalidInput("A callback returned an awaitable inside an event loop. Use observe_async and finish_async.")
    asyncio.run(wait())

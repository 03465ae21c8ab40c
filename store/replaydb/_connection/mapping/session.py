"""A session that gathers its samples from the engine's cache, and draws the plainest ones without asking."""

from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from replaydb import _platform
from replaydb import _protocol as p
from replaydb._connection.mapping.filters import MarkedFilter
from replaydb._connection.mapping.unsent import Unsent
from replaydb._connection.mapping.view import View
from replaydb._connection.session import Session
from replaydb._core.rows import mapped
from replaydb._core.rows.layout import Layout

T = TypeVar("T")

_MOST_FAILURES = 3  # in a row, to open the files, before it takes the system to forbid that
_GATHERS, _DRAWS, _REPEATS = p.Mapping(), p.Mapping(draws=True), p.Mapping(repeats=True)


class _Shared(NamedTuple):
    view: View
    unsent: Unsent
    filters: dict[bytes, MarkedFilter]


class MappingSession(Session):
    """Whenever a shortcut is in doubt the engine is asked, and the reasons for doubt never depend on what was drawn.

    The one exception is a draw that only the engine can settle, and that is then kept as a proposal.
    """

    def _reset(self) -> None:
        self._shared: dict[str, _Shared] = {}
        self._rng: np.random.Generator | None = None
        self._failures = 0 if _platform.CAN_SHARE_MAPS else _MOST_FAILURES
        super()._reset()

    def call(self, request: p.Request[T]) -> T:
        if type(request) is p.Sample and self._failures < _MOST_FAILURES:
            return self._sample(request)  # type: ignore[no-any-return]
        return super().call(request)

    def _sample(self, request: p.Sample) -> Any:
        name, filter, mapping = request.name, request.filter, _GATHERS
        key = msgspec.msgpack.encode(filter) if filter else None
        if request == p.Sample(name, request.count, beta=0.0, filter=filter, timeout=request.timeout):
            if isinstance(outcome := self._draw(name, request.count, key), p.Drawn):
                return outcome
            mapping = outcome
        answer = super().call(replace(request, mapping=mapping))
        if isinstance(answer, p.Held):
            return answer
        if (places := answer.places) is None:
            self._shared.pop(name, None)
            return answer
        shared = self._open(name, places.files, answer.rows.layout)
        if not (shared and shared.view.fill(answer, places)):
            return super().call(replace(request, mapping=_REPEATS))
        if key and places.marked:
            earlier = shared.filters.get(key)
            if len(shared.filters) > len(mapped.MARKS):
                shared.filters.clear()
            shared.filters[key] = MarkedFilter(places.marked, places.version, Layout.named(answer.rows.layout), earlier)
        return answer

    def _draw(self, name: str, count: int, filter_key: bytes | None) -> p.Drawn | p.Mapping:
        """A uniform sample, or what to tell the engine in asking it for one."""
        if not (self._rng and not self._fault and (shared := self._shared.get(name))):
            return _DRAWS
        view, among = shared.view, None
        version = view.header[mapped.VERSION]  # first, so that no unsent row can be among that version's
        if (added := shared.unsent.added()) is None:
            return _DRAWS
        if filter_key is None:
            among = None if version & 1 else view.among_all(added.ids)
        elif (filter := shared.filters.get(filter_key)) and filter.version == version:
            matching = filter.matching(added)
            among = None if matching is None else view.among_marked(filter.marked, len(added.ids), matching)
        drawn = among and view.draw(count, among, version, self._rng)
        if isinstance(drawn, p.Drawn):
            return drawn
        return p.Mapping(draws=True, adding=bool(added.ids), proposed=drawn.ids if drawn else b"")

    def _open(self, name: str, files: p.SharedFiles, layout: bytes) -> _Shared | None:
        if (shared := self._shared.get(name)) and shared.view.token == files.token and not shared.view.is_outgrown:
            return shared
        kept = {
            other: s for other, s in self._shared.copy().items() if s.view.process == files.process and other != name
        }
        self._shared = {other: s for other, s in kept.items() if s.view.header[mapped.VERSION] != mapped.RETIRED}
        try:
            view = View(files, Layout.named(layout))
        except OSError as error:
            if error.errno is None:  # a signal handler's
                raise
            self._failures += 1
            return None
        self._rng, self._failures = self._rng or np.random.default_rng(), 0
        self._shared[name] = shared = _Shared(view, Unsent(self._outbox, name, layout), {})
        return shared

"""A session that gathers its samples from the engine's cache, and draws the plainest ones without asking."""

from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from replaydb import _platform
from replaydb import _protocol as p
from replaydb._connection.mapping.unsent import Unsent
from replaydb._connection.mapping.view import Proposal, View
from replaydb._connection.session import Session
from replaydb._core.rows import mapped
from replaydb._core.rows.layout import Layout

T = TypeVar("T")

_MOST_FAILURES = 3  # in a row, to open the files, before it takes the system to forbid that
_PLAIN, _REPEATS = p.Mapping(), p.Mapping(repeats=True)


class _Shared(NamedTuple):
    view: View
    unsent: Unsent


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
        name, mapping = request.name, _PLAIN
        plain = request == p.Sample(name, request.count, beta=0.0, timeout=request.timeout)
        if plain and self._rng and not self._fault and (shared := self._shared.get(name)):
            view = shared.view
            version = view.header[mapped.VERSION]  # first, so that no unsent row can be among that version's
            added = shared.unsent.added()
            drawn = None if added is None or version & 1 else view.draw(request.count, version, added, self._rng)
            if isinstance(drawn, p.Drawn):
                if view.tracks_use and not self.address.readonly:
                    self.submit(p.Use(name, drawn.rows.ids))
                return drawn
            mapping = p.Mapping(adding=bool(added), proposed=drawn.ids if isinstance(drawn, Proposal) else b"")
        answer = super().call(replace(request, mapping=mapping))
        if isinstance(answer, p.Held):
            return answer
        if answer.places is None:
            self._shared.pop(name, None)
            return answer
        if (found := self._view(name, answer.places.files, answer.rows.layout)) and found.fill(answer, answer.places):
            return answer
        return super().call(replace(request, mapping=_REPEATS))

    def _view(self, name: str, files: p.SharedFiles, layout: bytes) -> View | None:
        if (shared := self._shared.get(name)) and shared.view.token == files.token and not shared.view.is_outgrown:
            return shared.view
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
        self._shared[name] = _Shared(view, Unsent(self._outbox, name, layout))
        return view

"""A session that gathers its samples from the engine's mapped cache, and draws the plainest ones without asking."""

import errno
import os
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from replaydb._core import platform
from replaydb._core.arrays import Array, from_bytes
from replaydb._core.rows import mapped
from replaydb._core.rows.layout import Layout
from replaydb._kernel import protocol as p
from replaydb._kernel.selectors import Uniform
from replaydb._transport.outbox import Outbox, Staged
from replaydb._transport.session import Session

T = TypeVar("T")

_MOST_FAILURES = 3  # in a row, to open the files, before it takes the system to forbid that
_LARGEST_DRAW_BYTES = 2**25
_MOST_UNSENT = 2048
_UNIFORM = Uniform()


class MappingSession(Session):
    """Whenever a local draw is in doubt the engine is asked. No reason for doubt depends on what was drawn."""

    def _reset(self) -> None:
        self._views: dict[str, _View] = {}
        self._rng: np.random.Generator | None = None
        self._failures = 0 if platform.CAN_SHARE_MAPS else _MOST_FAILURES
        super()._reset()

    def call(self, request: p.Request[T]) -> T:
        if type(request) is p.Select and request.selector.draws and self._failures < _MOST_FAILURES:
            return self._sample(request)  # type: ignore[no-any-return]
        return super().call(request)

    def _sample(self, request: p.Select) -> Any:
        view = self._views.get(request.name)
        is_plain = request.selector == _UNIFORM and request.seed is None and not (request.filter or request.shape)
        if view and is_plain and self._rng and not self._fault and (drawn := view.draw(request.count, self._rng)):
            return drawn
        answer = super().call(replace(request, maps=True))
        if isinstance(answer, p.Held):
            return answer
        if (places := answer.places) is None:
            self._views.pop(request.name, None)
            return answer
        view = self._open(request.name, places.files, answer.rows.layout)
        return answer if view and view.fill(answer, places) else super().call(replace(request, again=True))

    def _open(self, name: str, files: p.SharedFiles, layout: bytes) -> "_View | None":
        if (view := self._views.get(name)) and view.token == files.token and not view.is_outgrown:
            return view
        others = {other: v for other, v in self._views.copy().items() if v.process == files.process and other != name}
        self._views = {other: v for other, v in others.items() if v.header[mapped.VERSION] != mapped.RETIRED}
        try:
            view = _View(files, Layout.named(layout), _Unsent(self._outbox, name, layout))
        except OSError as error:
            if error.errno is None:  # a signal handler's
                raise
            self._failures += 1
            return None
        self._rng, self._failures = self._rng or np.random.default_rng(), 0
        self._views[name] = view
        return view


class _Unsent:
    """What a client has added to one collection that the engine does not have yet.

    It remembers how far it has read the outbox in one value, so threads and signal handlers may share it.
    """

    def __init__(self, outbox: Outbox, name: str, layout: bytes) -> None:
        self._outbox, self._name, self._layout = outbox, name, layout
        self._scan: tuple[object, int, tuple[tuple[Staged, int], ...] | None] = None, 0, None

    def rows(self) -> tuple[tuple[Staged, int], ...] | None:
        """Each row as its write and its place in that. None if anything else is on its way that a sample must see."""
        outbox, name = self._outbox, self._name
        numbered, seen, rows = self._scan
        if numbered is not (current := outbox.numbered):
            under_way = current.writes[current.applied - current.committed :]
            seen, rows = 0, None if any(write.name == name for write in under_way) else ()
        fresh = outbox.staged[seen:]
        for item in fresh:
            if item.name != name or rows is None:
                continue
            if type(item) is Staged and item.layout == self._layout and len(rows) + len(item.ids) // 8 <= _MOST_UNSENT:
                rows += tuple([(item, place) for place in range(len(item.ids) // 8)])
            else:
                rows = None
        if outbox.numbered is not current:
            return None
        self._scan = current, seen + len(fresh), rows
        return rows


class _View:
    """One collection's cache. It only reads, and every result is checked afterwards, so any thread may use it.

    Raises:
        OSError: If the files have gone, or the system does not let this process open them.
    """

    _lifeline = -1

    def __init__(self, shared: p.SharedFiles, layout: Layout, unsent: _Unsent) -> None:
        self.token, self.process, self._unsent = shared.token, shared.process, unsent
        with ExitStack() as stack:
            control, records, heap, lifeline = (
                stack.enter_context(platform.open_from_process(shared.process, descriptor))
                for descriptor in (shared.control, shared.records, shared.heap, shared.lifeline)
            )
            # The owner retires its files before it closes them, so if it has not, the descriptors were theirs.
            header = memoryview(platform.read_at(control.fileno(), 16, 0).ljust(16)).cast("q")
            if header[mapped.TOKEN] != shared.token or header[mapped.VERSION] == mapped.RETIRED:
                raise OSError(errno.ESTALE, "the cache has been replaced")
            self._rows = mapped.MappedRows(layout, mapped.Files(control, records, heap))
            self._lifeline = os.dup(lifeline.fileno())
        self.header = self._rows.header
        self._capacity = 0 if layout.variable else min(len(self._rows.ids), len(self._rows.states))
        self._most_draws = _LARGEST_DRAW_BYTES // (layout.width + 1)

    def __del__(self) -> None:
        if self._lifeline >= 0:
            os.close(self._lifeline)

    @property
    def is_outgrown(self) -> bool:
        return self._rows.file_bytes != self.header[mapped.FILE_BYTES]

    def fill(self, drawn: p.Drawn, places: p.Places) -> bool:
        """Gather the values of rows that the owner has drawn. Returns whether they were all still there."""
        slots = from_bytes(places.slots, "int32")
        drawn.rows = self._rows.gather(slots, drawn.rows.ids)
        # After any update the sample is made again. If only those that met it were, updated rows would be too rare.
        return self._rows.unchanged(slots, places.version) and self.header[mapped.REWRITES] == places.rewrites

    def draw(self, count: int, rng: np.random.Generator) -> p.Drawn | None:
        """Draw uniformly among the cached rows and this client's unsent ones. None if the owner must.

        The rows that those are about to evict take part too, so they may be at most a hundredth of all.
        """
        header = self.header
        version = header[mapped.VERSION]  # first, so that no unsent row can be among that version's
        end, held, room = header[mapped.SLOTS : mapped.ROOM + 1].tolist()
        if version & 1 or (unsent := self._unsent.rows()) is None or count > self._most_draws:
            return None
        if not 100 * len(unsent) < held <= end <= self._capacity:
            return None
        if len(slots := self._slots(count, end, held, rng)) < count:
            return None
        stand_ins = []
        if unsent and (own := rng.binomial(count, len(unsent) / (held + len(unsent)))):
            places = dict.fromkeys((rng.random(own) * count).astype(np.int64).tolist())
            while len(places) < own:
                places[int(rng.random() * count)] = None
            for place in places:
                write, at = unsent[int(rng.random() * len(unsent))]
                stand_ins.append((place, write.ids, write.records, at))
        drawn = p.Drawn(self._rows.gather(slots, stand_ins=stand_ins), held + min(len(unsent), room))
        return drawn if header[mapped.VERSION] == version and not platform.has_ended(self._lifeline) else None

    def _slots(self, count: int, end: int, held: int, rng: np.random.Generator) -> Array:
        """By rejection. It gives too few only if the owner changes the cache meanwhile, or by a very small chance."""
        if held == end:
            return (rng.random(count) * end).astype(np.int64)
        slots = (
            rng.random(int(count * end / held + 8 * (count * (end / held - 1) * end / held) ** 0.5) + 8) * end
        ).astype(np.int64)
        live: Array = slots[self._rows.states.take(slots).view(bool)][:count]
        return live

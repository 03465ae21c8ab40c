"""One collection's cache, as a client sees it."""

import errno
import os
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from replaydb import _platform
from replaydb import _protocol as p
from replaydb._core.arrays import Array, from_bytes
from replaydb._core.rows import mapped
from replaydb._core.rows.layout import Layout

_LARGEST_DRAW_BYTES = 2**25
_LIVE = bytes([mapped.LIVE])


class Proposal(NamedTuple):
    """Uniform draws of which some depend on what the client's unsent rows will evict, or fall on those rows."""

    ids: bytes


class View:
    """It only reads, and every result is checked afterwards, so any thread may use it at any time.

    Raises:
        OSError: If the files have gone, or the system does not let this process open them.
    """

    _lifeline = -1

    def __init__(self, shared: p.SharedFiles, layout: Layout) -> None:
        self.token, self.process, self.tracks_use = shared.token, shared.process, shared.tracks_use
        with ExitStack() as stack:
            control, records, heap, lifeline = (
                stack.enter_context(_platform.open_from_process(shared.process, descriptor))
                for descriptor in (shared.control, shared.records, shared.heap, shared.lifeline)
            )
            # The owner retires its files before it closes them, so if it has not, the descriptors were theirs.
            header = memoryview(_platform.read_at(control.fileno(), 16, 0).ljust(16)).cast("q")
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

    def draw(self, count: int, version: int, added: list[int], rng: np.random.Generator) -> p.Drawn | Proposal | None:
        """Draw uniformly from the rows of this version, as they will be once the rows `added` have joined them.

        None says that only the owner can.
        """
        rows, header = self._rows, self.header
        end, population, room, foreseen = header[mapped.SLOTS : mapped.FORESEEN + 1].tolist()
        if not (0 < population <= end <= self._capacity and count <= self._most_draws and len(added) <= foreseen):
            return None
        slots, states = self._any_live(count, end, population, rng)
        result: p.Drawn | Proposal
        if added and (own := min(rng.binomial(count, len(added) / (population + len(added))), len(slots))):
            ids = rows.ids[slots]
            ids[rng.permutation(len(ids))[:own]] = [added[int(place * len(added))] for place in rng.random(own)]
            result = Proposal(ids.tobytes())
        elif states != _LIVE * count:
            result = Proposal(rows.ids[slots].tobytes())
        else:
            result = p.Drawn(rows.gather(slots), population + min(len(added), room))
        return result if header[mapped.VERSION] == version and not _platform.has_ended(self._lifeline) else None

    def _any_live(self, count: int, end: int, population: int, rng: np.random.Generator) -> tuple[Array, bytes]:
        """By rejection, with their states. There may be too few, and the owner then draws the rest."""
        holes = end - population
        spare = 0 if 16 * holes * count < population else holes * count // population * 5 // 4 + 32
        slots = (rng.random(count + spare) * end).astype(np.int64)
        states = self._rows.states.take(slots)
        if spare or (holes and mapped.FREE in states.tobytes()):
            live = states.nonzero()[0][:count]
            slots, states = slots.take(live), states.take(live)
        return slots, states.tobytes()

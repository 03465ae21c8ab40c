"""One collection's cache, as a client sees it."""

import errno
import math
import os
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from replaydb import _platform
from replaydb import _protocol as p
from replaydb._core.arrays import NO_POSITIONS, Array, from_bytes
from replaydb._core.rows import mapped
from replaydb._core.rows.layout import Layout

_LARGEST_DRAW_BYTES = 2**25
_RAREST = 128  # slots for each one that may be drawn, beyond which asking the owner is quicker
_MOST_TRIES = 2**20
_HAS_BIT = {1 << shift: bytes(state >> shift & 1 for state in range(256)) for shift in range(8)}  # for bytes.translate


class Among(NamedTuple):
    """What to draw from."""

    bit: int  # in the states of their slots
    held: int  # how many the cache has
    added: list[int]  # the ids of those that the client has yet to send
    population: int  # how many there will be then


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
        self.token, self.process = shared.token, shared.process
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

    def among_all(self, added: list[int]) -> Among | None:
        """All the rows, as they will be once those that this client has `added` have joined them."""
        population, room, foreseen = self.header[mapped.POPULATION : mapped.FORESEEN + 1].tolist()
        return (
            Among(mapped.LIVE, population, added, population + min(len(added), room))
            if len(added) <= foreseen
            else None
        )

    def among_marked(self, marked: p.Marked, added: int, matching: list[int]) -> Among | None:
        """The same under a filter, which only the ids `matching` of the rows added meet."""
        population, room, foreseen = self.header[mapped.POPULATION : mapped.FORESEEN + 1].tolist()
        if not population or added > foreseen:
            return None
        evicted = marked.victims.count(1, 0, max(0, added - room))
        return Among(marked.bit, marked.population, matching, marked.population + len(matching) - evicted)

    def draw(self, count: int, among: Among, version: int, rng: np.random.Generator) -> p.Drawn | Proposal | None:
        """Draw uniformly, if this has been the version since before `among` was worked out. None if the owner must."""
        rows, end, (_, held, added, population) = self._rows, self.header[mapped.SLOTS], among
        if not (0 < held <= end <= min(self._capacity, _RAREST * held) and count <= self._most_draws):
            return None
        slots, states = self._by_rejection(count, end, among, rng)
        result: p.Drawn | Proposal
        if added and (own := min(rng.binomial(count, len(added) / (held + len(added))), len(slots))):
            ids = rows.ids[slots]
            ids[rng.permutation(len(ids))[:own]] = [added[int(place * len(added))] for place in rng.random(own)]
            result = Proposal(ids.tobytes())
        elif len(slots) < count or 1 in states.tobytes().translate(_HAS_BIT[mapped.DOOMED]):
            result = Proposal(rows.ids[slots].tobytes())
        else:
            result = p.Drawn(rows.gather(slots), population)
        return result if self.header[mapped.VERSION] == version and not _platform.has_ended(self._lifeline) else None

    def _by_rejection(self, count: int, end: int, among: Among, rng: np.random.Generator) -> tuple[Array, Array]:
        """Slots and their states. There may be too few, and the owner then draws the rest."""
        nearly_all = 16 * (end - among.held) * count < among.held
        tries = count if nearly_all else (count + 3 * math.isqrt(count) + 4) * end // among.held
        if tries > _MOST_TRIES:
            return NO_POSITIONS, NO_POSITIONS
        slots = (rng.random(tries) * end).astype(np.int64)
        states = self._rows.states.take(slots)
        if not nearly_all or 0 in states.tobytes().translate(_HAS_BIT[among.bit]):
            wanted = (states & among.bit).astype(bool).nonzero()[0][:count]
            slots, states = slots.take(wanted), states.take(wanted)
        return slots, states

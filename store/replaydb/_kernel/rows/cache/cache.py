"""One set of rows' cache: which slot holds each row, and where the slots are kept."""

from collections.abc import Callable
from functools import partial

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Layout, Rows
from replaydb._core.rows.mapped import slot_bytes as mapped_slot_bytes
from replaydb._kernel.index import UNCACHED, Index
from replaydb._kernel.rows.cache.files import CacheFiles
from replaydb._kernel.rows.cache.mapped import MappedShelf
from replaydb._kernel.rows.cache.memory import Memory

_PIECE_BYTES = 8 * 2**20
_SPARE_BYTES = 64 * 2**20  # that mapped files may take, beside twice what their rows need
_BYTES_OBJECT = 41  # Python's overhead on a byte string, with the pointer to it


class Slots:
    """Freed slots are used again before new ones, so those in use stay close together from 0."""

    def __init__(self) -> None:
        self.used = 0
        self.end = 0  # no slot from here on has been used
        self._free: Array = np.zeros(0, np.int32)  # a stack: the first `end - used` entries

    def take(self, count: int) -> Array:
        """In ascending order."""
        top = self.end - self.used
        self.used += count
        if count <= top:
            return self._free[top - 1 : top].copy() if count == 1 else np.sort(self._free[top - count : top])
        fresh = np.arange(self.end, self.used, dtype=np.int32)
        self.end = self.used
        return np.concatenate([np.sort(self._free[:top]), fresh]) if top else fresh

    def give_back(self, slots: Array) -> None:
        top = self.end - self.used
        if top + len(slots) > len(self._free):
            self._free = np.resize(self._free, 2 * top + len(slots))
        self._free[top : top + len(slots)] = slots
        self.used -= len(slots)

    def cut(self, end: int) -> None:
        """Forget the slots from here on, which are all free."""
        free = self._free[: self.end - self.used]
        self._free, self.end = free[free < end], min(self.end, end)


class PrivateShelf:
    on_disk = False

    def __init__(self, layout: Layout) -> None:
        self.capacity = self.variable_bytes = 0
        self.slot_bytes = layout.width + _BYTES_OBJECT * len(layout.variable)
        self._layout = layout
        self._records: Array = np.zeros((0, layout.width), np.uint8)
        self._blobs: list[Array] = [np.zeros(0, object) for _ in layout.variable]

    @property
    def memory_bytes(self) -> int:
        return self.capacity * self.slot_bytes + self.variable_bytes

    def read(self, slots: Array, ids: Array, mapping: bool) -> Rows:
        return Rows(self._layout, ids, self._records.take(slots, 0), [blob.take(slots) for blob in self._blobs])

    def write(self, slots: Array, rows: Rows) -> None:
        self._records[slots] = rows.records
        for mine, theirs in zip(self._blobs, rows.blobs, strict=True):
            mine[slots] = theirs
            self.variable_bytes += sum(map(len, theirs))

    def clear(self, slots: Array) -> None:
        for blob in self._blobs:
            self.variable_bytes -= sum(map(len, blob[slots]))
            blob[slots] = None

    def resize(self, capacity: int) -> None:
        # In place, so that the old and the new array are never both resident. No view of them outlives a call.
        self._records.resize((capacity, self._layout.width), refcheck=False)
        for blob in self._blobs:
            blob.resize(capacity, refcheck=False)
        self.capacity = capacity

    def close(self) -> None:
        """The arrays go with the object."""


class Cache:
    """It starts in private memory, where rows make way for others once the memory limit is reached.

    When someone has asked for all the rows, by `reserve`, it moves to a file on the disk instead of letting any go.
    Mapped files never displace a row: if they cannot grow, the whole cache is dropped and starts again.
    """

    def __init__(self, memory: Memory, files: CacheFiles, index: Index, layout: Layout) -> None:
        self.nbytes = 0  # in memory that it could give up
        self.losses = 0  # how often it has let live rows go, or not taken them in
        self.shelf: PrivateShelf | MappedShelf = PrivateShelf(layout)
        self.drawn_from: int | None = None  # readers may draw by themselves while there are this many rows
        self.room: Callable[[], int] = int  # how many more rows its collection's limits allow
        self._memory, self._files, self._index, self._layout = memory, files, index, layout
        self._slots = Slots()
        self._wanted_whole = False
        self._hand = 0
        memory.caches.add(self)

    @property
    def count(self) -> int:
        return self._slots.used

    @property
    def capacity(self) -> int:
        return self.shelf.capacity

    @property
    def disk_bytes(self) -> int:
        return self.shelf.file_bytes if isinstance(self.shelf, MappedShelf) and self.shelf.on_disk else 0

    def gather(self, slots: Array, ids: Array, mapping: bool) -> Rows | None:
        """None if the disk has failed, and the cache is then empty. `mapping` allows pages to be mapped in."""
        try:
            return self.shelf.read(slots, ids, mapping)
        except OSError:
            self._give_up()
            return None

    def reserve(self, rows: int, variable_bytes: int) -> bool:
        """Make room for so many rows in all without displacing any, if the limits allow."""
        self._wanted_whole = True
        if self.count == rows:
            return True
        return self._grow(max(rows, self.capacity), max(0, variable_bytes - self.shelf.variable_bytes))

    def admit(self, positions: Array | slice, rows: Rows) -> None:
        """Cache these uncached rows, or as many as fit."""
        count = len(rows)
        if self.capacity - self.count < count:
            self._make_room(count)
            if self.capacity - self.count < count:
                count = self.capacity - self.count
                every = np.r_[positions]
                positions, rows = every[len(every) - count :], rows.between(len(every) - count, len(every))
                self.losses += 1
        self._index.slot[positions] = slots = self._slots.take(count)
        try:
            self.shelf.write(slots, rows)
        except OSError:
            self._give_up()
        if rows.blobs:
            self._account()
            self._memory.settle()

    def release(self, positions: Array) -> None:
        slots = self._index.slot[positions]
        if self.count < self._index.count:
            slots = slots[slots != UNCACHED]
        self._index.slot[positions] = UNCACHED
        self.shelf.clear(slots)
        self._slots.give_back(slots)
        if self._layout.variable:
            self._account()

    def close(self) -> None:
        self.drop()
        self._memory.caches.discard(self)

    # Room

    def _make_room(self, count: int) -> None:
        needed, slot_bytes = self.count + count, self.shelf.slot_bytes
        if not self.shelf.on_disk:
            granted = self._memory.grant(self, max(needed - self.capacity, self.capacity // 4) * slot_bytes)
            possible = self.capacity + granted // slot_bytes
            if possible >= needed and self._attempt(lambda: self._resize(possible)):
                return
        if self._wanted_whole and self._grow_on_disk(max(needed, self._index.count) * 9 // 8, 0):
            return
        if isinstance(self.shelf, MappedShelf):
            self._give_up()
        self._make_private_room(count)

    def _make_private_room(self, count: int) -> None:
        slot_bytes = self.shelf.slot_bytes
        short = count - (self.capacity - self.count)
        added = self._memory.grant(self, short * slot_bytes) // slot_bytes
        if added >= min(short, max(1, self.capacity // 16)):
            self._resize(self.capacity + added)
        elif self.capacity:
            span = max(count, self.capacity // 16)
            start = self._hand if self._hand + span <= self.capacity else 0
            self._displace(start, start + span)
            self._hand = start + span

    def _grow(self, capacity: int, more_variable_bytes: int) -> bool:
        wanted = (capacity - self.capacity) * self.shelf.slot_bytes + more_variable_bytes
        if not self.shelf.on_disk and self._memory.grant(self, wanted) == wanted:
            return self._attempt(lambda: self._resize(capacity))
        return self._grow_on_disk(capacity, more_variable_bytes)

    def _grow_on_disk(self, capacity: int, more_variable_bytes: int) -> bool:
        shelf = self.shelf
        nbytes = capacity * mapped_slot_bytes(self._layout) + shelf.variable_bytes + more_variable_bytes
        if shelf.on_disk:
            fits = capacity <= self.capacity or self._files.has_room(nbytes - self.disk_bytes)
            return fits and self._attempt(lambda: self._resize(capacity))
        fits = self._files.allows_another() and self._files.has_room(nbytes + nbytes // 8)
        return fits and self._attempt(lambda: self._move(max(capacity, self._slots.end), on_disk=True))

    def shrink(self, nbytes: int) -> None:
        if self._wanted_whole and self._grow_on_disk(self._index.count, 0):
            return
        if isinstance(self.shelf, MappedShelf):
            self._give_up()
            return
        share = max(nbytes / max(self.nbytes, 1), 1 / 16)  # in large steps, since each costs a scan
        capacity = max(0, min(self.capacity - 1, int(self.capacity * (1 - share))))
        self._displace(capacity, self.capacity)
        self._slots.cut(capacity)
        self._resize(capacity)

    def _displace(self, first_slot: int, stop_slot: int) -> None:
        slots = self._index.slot[: self._index.end]
        self.release(np.flatnonzero((slots >= first_slot) & (slots < stop_slot)))
        self.losses += 1

    def _resize(self, capacity: int) -> None:
        if capacity != self.capacity:
            self.shelf.resize(capacity)
            self._account()

    def _account(self) -> None:
        """Giving up a cache on the disk would free little memory, so what it has there counts as a need."""
        held, on_disk = self.shelf.memory_bytes, self.shelf.on_disk
        self._memory.need(self, held * on_disk)
        self._memory.cached += held * (not on_disk) - self.nbytes
        self.nbytes = held * (not on_disk)

    # Mapped files

    def share(self, *, may_move: bool) -> MappedShelf | None:
        """The files that hold every row, if there are any. Rows of a fixed size may move to a file in memory."""
        if self.count < self._index.count:
            return None
        movable = may_move and isinstance(self.shelf, PrivateShelf) and not self._layout.variable
        if movable and self._files.allows_another():
            extra = self.capacity * (mapped_slot_bytes(self._layout) + 1) - self.nbytes
            if self._memory.grant(self, extra) == extra:
                self._attempt(lambda: self._move(self.capacity, on_disk=False))
            elif not self._grow_on_disk(self.capacity, 0):
                self._files.pause()
        return self.shelf if isinstance(self.shelf, MappedShelf) else None

    def note_rewrite(self) -> None:
        if isinstance(self.shelf, MappedShelf):
            self.shelf.count_rewrite()

    def _move(self, capacity: int, *, on_disk: bool) -> None:
        """Every row keeps its slot."""
        old, index, files = self.shelf, self._index, self._files
        on_change = partial(files.changing.append, self)
        self.shelf = new = MappedShelf(self._layout, files.open(on_disk), capacity, on_change, on_disk=on_disk)
        files.caches.add(self)
        try:
            new.begin()
            cached = np.flatnonzero(index.slot[: index.end] != UNCACHED)
            holders = np.full(self._slots.end, -1, np.int32)  # the position of each slot's row
            holders[index.slot[cached]] = cached
            step = max(1, _PIECE_BYTES * self.count // max(self.nbytes, 1))
            for start in reversed(range(0, len(holders), step)):
                slots = start + np.flatnonzero(holders[start : start + step] >= 0)
                if len(slots):
                    new.write(slots, old.read(slots, index.id[holders[slots]], True))
                if isinstance(old, PrivateShelf):
                    old.resize(start)  # so that the rows are not in memory twice
        finally:
            old.close()
            self._account()

    def _attempt(self, change: Callable[[], None]) -> bool:
        try:
            change()
        except OSError:
            self._give_up()
            return False
        return True

    def _give_up(self) -> None:
        """After trouble with the files."""
        self._files.pause()
        if isinstance(self.shelf, MappedShelf):
            self.drop()

    def drop(self) -> None:
        self.shelf.close()
        self._files.caches.discard(self)
        self.shelf, self._slots = PrivateShelf(self._layout), Slots()
        self._index.slot[:] = UNCACHED
        self.losses += 1
        self._account()

    def drop_if_wasteful(self) -> None:
        shelf = self.shelf
        needed = self.count * shelf.slot_bytes + shelf.variable_bytes
        complete = self.count == self._index.count
        if isinstance(shelf, MappedShelf) and complete and shelf.file_bytes > 2 * needed + _SPARE_BYTES:
            self.drop()

    def publish(self) -> None:
        if isinstance(self.shelf, MappedShelf):
            count, least = self.count, self.drawn_from
            drawable = least is not None and least <= count == self._index.count and 4 * count >= self._slots.end
            self.shelf.publish(self._slots.end, count * drawable, self.room())

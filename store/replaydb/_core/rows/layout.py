"""Rows in the one form that is staged, sent, cached and committed.

A row is a packed record (its fixed-size values, then one "absent" byte per field) and a byte string per
variable field. Gathering a batch is then one copy, however many fields there are.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from replaydb._core.arrays import Array, from_bytes, objects
from replaydb._core.errors import InvalidInput
from replaydb._core.rows import bfloat16, cells
from replaydb._core.rows.fields import Path, Spec, check_specs

ROW_OVERHEAD = 32  # charged to the budget for a row's id, arrival number, time and recency


class Layout:
    """Where each field lies in a row. `key` names the layout in messages."""

    def __init__(self, key: bytes) -> None:
        try:
            self.specs = msgspec.msgpack.decode(key, type=tuple[Spec, ...])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InvalidInput(f"The rows' layout is malformed: {error}") from None
        check_specs(self.specs)
        self.key = key
        self.number = {spec.path: number for number, spec in enumerate(self.specs)}
        self.variable = [number for number, spec in enumerate(self.specs) if spec.variable]
        self.json_paths = frozenset(spec.path for spec in self.specs if spec.dtype == "json")
        self.blob_number = {number: blob for blob, number in enumerate(self.variable)}
        fixed = [(f"f{n}", spec.read_dtype, spec.shape) for n, spec in enumerate(self.specs) if not spec.variable]
        self.dtype = np.dtype([*fixed, ("absent", "?", (len(self.specs),))])
        self.width = self.dtype.itemsize
        # numpy copies an array field a third quicker as one opaque value.
        self.opaque = np.dtype([(name, _opaque(self.dtype[name])) for name in self.dtype.names or ()])
        self.reading = [
            (spec.path, None if spec.variable else f"f{n}", self.dtype[f"f{n}"] if _is_block(spec) else None)
            for n, spec in enumerate(self.specs)
        ]
        self.flags_at = self.width - len(self.specs)
        self.late = {n: spec.nbytes for n, spec in enumerate(self.specs) if spec.late and not spec.variable}
        self.most_bytes = self.flags_at + ROW_OVERHEAD  # of a row with every field, not counting variable ones
        self.sizes_vary = bool(self.variable or self.late)
        self.fixed_bytes = self.most_bytes - sum(self.late.values())  # what every row is charged

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def named(key: bytes) -> Layout:
        return Layout(key)

    @staticmethod
    def of(specs: Sequence[Spec]) -> Layout:
        return Layout.named(msgspec.msgpack.encode(specs))

    def only(self, paths: Container[Path]) -> Layout:
        """The layout of those of these fields that it has."""
        return Layout.of([spec for spec in self.specs if spec.path in paths])


def _is_block(spec: Spec) -> bool:
    return bool(not spec.variable and spec.shape and spec.elements)


def _opaque(field: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"V{field.itemsize}") if field.shape and field.itemsize else field


class Packed(msgspec.Struct, array_like=True):
    """Rows in a message."""

    layout: bytes
    ids: bytes
    records: bytes  # those that a client has gathered from a mapped cache are a view, with a tail after each
    blobs: list[list[bytes]]

    def __len__(self) -> int:
        return len(self.ids) // 8


@dataclass(slots=True)
class Rows:
    layout: Layout
    ids: Array
    records: Array  # uint8, (rows, layout.width)
    blobs: list[Array]  # an object array of bytes for each variable field

    def __len__(self) -> int:
        return len(self.ids)

    @staticmethod
    def blank(layout: Layout, ids: Array) -> Rows:
        """Rows in which every field is absent."""
        records = np.zeros((len(ids), layout.width), np.uint8)
        records[:, layout.flags_at :] = 1
        return Rows(layout, ids, records, [np.full(len(ids), b"", object) for _ in layout.variable])

    @staticmethod
    def unpack(packed: Packed, *, trusted: bool = True) -> Rows:
        layout, ids = Layout.named(packed.layout), from_bytes(packed.ids, "int64")
        if not trusted:
            lengths = [len(values) for values in packed.blobs]
            if len(packed.records) != len(ids) * layout.width or lengths != [len(ids)] * len(layout.variable):
                raise InvalidInput("The rows do not match their layout.")
            for number, values in zip(layout.variable, packed.blobs, strict=True):
                cells.check_encoded(layout.specs[number], values)
        stride = len(packed.records) // len(ids) if len(ids) else layout.width
        records = np.ndarray((len(ids), layout.width), np.uint8, packed.records, strides=(stride, 1))
        return Rows(layout, ids, records, [objects(values) for values in packed.blobs])

    @staticmethod
    def concatenate(parts: Sequence[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        return Rows(
            parts[0].layout,
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.records for part in parts]),
            [np.concatenate(column) for column in zip(*(part.blobs for part in parts), strict=True)],
        )

    def pack(self) -> Packed:
        ids = self.ids.astype(np.int64, copy=False).tobytes()
        held: Any = self.records.base  # rows that are just as they were unpacked need no copy
        records = held if type(held) is bytes and len(held) == self.records.size else self.records.tobytes()
        return Packed(self.layout.key, ids, records, [blob.tolist() for blob in self.blobs])

    def take(self, which: Array) -> Rows:
        """A copy of the rows at these offsets."""
        return Rows(self.layout, self.ids[which], self.records.take(which, 0), [b[which] for b in self.blobs])

    def copy(self) -> Rows:
        return Rows(self.layout, self.ids.copy(), self.records.copy(), [blob.copy() for blob in self.blobs])

    def between(self, start: int, stop: int) -> Rows:
        span = slice(start, stop)
        return Rows(self.layout, self.ids[span], self.records[span], [blob[span] for blob in self.blobs])

    def put(self, which: Array, source: Rows) -> None:
        self.records[which] = source.records
        for mine, theirs in zip(self.blobs, source.blobs, strict=True):
            mine[which] = theirs

    def patch(self, which: Array | slice, source: Rows) -> None:
        """Like `put`, from rows that have only some of the fields. The others keep their values."""
        for path in source.layout.number:
            self.stored(path)[which] = source.stored(path)
            self.records[which, self.layout.flags_at + self.layout.number[path]] = source.absent(path)

    def stored(self, path: Path) -> Array:
        """A view of one field as it is held: numbers, or byte strings if the field is variable."""
        number = self.layout.number[path]
        if number in self.layout.blob_number:
            return self.blobs[self.layout.blob_number[number]]
        return self.records.view(self.layout.dtype)[f"f{number}"][:, 0]

    def absent(self, path: Path) -> Array:
        flags: Array = self.records[:, self.layout.flags_at + self.layout.number[path]] != 0
        return flags

    def has_gaps(self) -> bool:
        return bool(np.count_nonzero(self.records[:, self.layout.flags_at :]))

    def any_absent(self, path: Path) -> bool:
        return any(self.records[:, self.layout.flags_at + self.layout.number[path]].tobytes())

    def lacks(self, path: Path) -> Array:
        """Where the value is absent, or is or holds a NaN."""
        spec, lacks = self.layout.specs[self.layout.number[path]], self.absent(path)
        if spec.read_dtype.startswith("float") and spec.variable:
            lacks |= np.array([np.isnan(cells.decode(spec, data)).any() for data in self.stored(path)], bool)
        elif spec.read_dtype.startswith("float"):
            lacks |= np.isnan(self.stored(path)).any(axis=tuple(range(1, 1 + len(spec.shape))))
        return lacks

    def assign(self, path: Path, values: object, absent: Array | bool = False) -> None:
        self.stored(path)[...] = values
        self.records[:, self.layout.flags_at + self.layout.number[path]] = absent

    def columns(self) -> dict[Path, Array]:
        """Every field's values, in new arrays."""
        layout, columns, blobs = self.layout, {}, iter(self.blobs)
        fixed = self.records.view(layout.opaque)[:, 0] if layout.specs else self.records
        for path, name, block in layout.reading:
            if name is None:
                columns[path] = _decoded(layout.specs[layout.number[path]], next(blobs))
            else:
                columns[path] = fixed[name].copy() if block is None else fixed[name].copy().view(block)
        return columns

    @property
    def nbytes(self) -> int:
        """What they cost a budget."""
        return len(self) * self.layout.fixed_bytes + int(self.variable_bytes().sum())

    def variable_bytes(self) -> Array:
        """What each row is charged beyond the layout's `fixed_bytes`."""
        if len(self.ids) == 1:
            size = sum([len(blob[0]) for blob in self.blobs])
            for number, nbytes in self.layout.late.items():
                size += 0 if self.records.item(0, self.layout.flags_at + number) else nbytes
            return np.array([size], np.int64)
        sizes = np.zeros(len(self), np.int64)
        for number, nbytes in self.layout.late.items():
            sizes += nbytes * (self.records[:, self.layout.flags_at + number] == 0)
        for blob in self.blobs:
            sizes += np.fromiter(map(len, blob), np.int64, len(blob))
        return sizes

    def conformed(self, layout: Layout) -> Rows:
        """The same rows in another layout. Fields that it lacks are dropped, and fields it adds are absent."""
        if layout.key == self.layout.key:
            return self
        rows = Rows.blank(layout, self.ids)
        for spec in self.layout.specs:
            if spec.path not in layout.number:
                continue
            target, values = layout.specs[layout.number[spec.path]], self.stored(spec.path)
            stretches = target.ragged and spec.shape and spec.shape[1:] == target.shape[1:]
            moves_apart = target.late == "apart" and spec.shape == target.shape
            if (stretches or moves_apart) and target != spec:
                encode, absent = cells.encoder(msgspec.structs.replace(target, widens=False)), self.absent(spec.path)
                arrays = _decoded(spec, values) if spec.variable else values
                encoded = [b"" if gap else encode(array) for array, gap in zip(arrays, absent, strict=True)]
                rows.assign(spec.path, objects(encoded), absent)
                continue
            if spec.late == "apart" and not (target.variable or spec.compress):
                spec, values = msgspec.structs.replace(spec, late=None), _decoded(spec, values)
            same_form = (target.shape, target.compress) == (spec.shape, spec.compress)
            if not same_form or (target.dtype != spec.dtype and (spec.variable or target.variable)):
                raise InvalidInput(f"Field {spec.name!r} is {target.describe()}, not {spec.describe()}.")
            if not spec.variable:
                values = cells.fit(msgspec.structs.replace(target, widens=False), values)
            rows.assign(spec.path, values, self.absent(spec.path))
        return rows


def _decoded(spec: Spec, blob: Array) -> Array:
    if spec.is_halved and not (spec.ragged or spec.compress):
        joined = b"".join([data or bytes(spec.nbytes) for data in blob])
        return bfloat16.from_bytes(joined).reshape(len(blob), *spec.fixed_shape)
    values = [cells.decode(spec, data) for data in blob]
    if not spec.numeric:
        return objects(values)
    if spec.ragged:
        return objects([value.copy() for value in values])
    return np.array(values, spec.read_dtype).reshape((len(values), *spec.shape))  # type: ignore[arg-type]

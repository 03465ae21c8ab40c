"""Reads and writes Parquet through pyarrow, which keeps float16 and names that differ only in case."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.arrow import from_arrow, nested_batch, no_rows
from replaydb._files.chunk import Chunk, FieldPath
from replaydb._files.formatting import json_text, plain_values
from replaydb._files.limits import CHUNK_BYTES, MAX_COLUMNS, MAX_DEPTH, TOO_DEEP, TOO_MANY_COLUMNS
from replaydb._files.origin import column_note, decode_origin, noted_column
from replaydb._files.source import Source

# Parquet's lists have no length, so the shapes travel in the file's metadata.
_COLUMNS_KEY = b"replaydb.columns"
_ORIGIN_KEY = b"replaydb.origin"
# Coding a list takes several bytes an element beyond the element itself.
_GROUP_ELEMENTS = 2**20
_BATCH_BYTES = 2 * 2**20


def write_parquet(file: BinaryIO, columns: Sequence[Spec], chunks: Iterable[Chunk], origin: bytes) -> None:
    schema = nested_batch(columns, no_rows(columns)).schema
    notes = msgspec.json.encode([column_note(column) for column in columns])
    schema = schema.with_metadata({_COLUMNS_KEY: notes, _ORIGIN_KEY: origin})
    element_bytes = [np.dtype(column.dtype).itemsize for column in columns if column.shape]
    group_bytes = min(_BATCH_BYTES, _GROUP_ELEMENTS * min(element_bytes)) if element_bytes else CHUNK_BYTES // 2
    # Trying a dictionary on each column costs some 60 MB, and zstd finds the repeats anyway.
    with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=False, write_page_checksum=True) as writer:
        for chunk in chunks:
            for part in chunk.split(group_bytes):
                writer.write_batch(nested_batch(columns, part))


@dataclass
class _Leaf:
    """A column of the file that is not a struct."""

    path: FieldPath
    kind: Any
    # For a list, the lengths seen at each depth (two are enough to tell), and the type inside.
    lengths: list[set[int]] = field(default_factory=list)
    element: Any = None
    has_holes: bool = False
    is_rounded: bool = False  # it has a decimal that float64 would change
    tensor: Any = None  # the type of the innermost lists, if each is a flattened tensor

    def __post_init__(self) -> None:
        kind = self.kind
        while _is_list(_storage(kind)):
            self.lengths.append(set())
            self.tensor = kind if isinstance(kind, pa.FixedShapeTensorType) else None
            kind = _storage(kind).value_type
        self.element = _storage(kind)
        if len(self.lengths) > MAX_DEPTH:
            raise InvalidInput(f"column {'.'.join(self.path)!r} {TOO_DEEP}")

    def array(self, batch: Any) -> Any:
        array = batch.column(self.path[0])
        for name in self.path[1:]:
            array = array.flatten()[array.type.get_field_index(name)]  # `field` ignores a null struct
        if self.tensor is not None and self.tensor != self.kind:
            return array.cast(_without_tensor(array.type))
        if isinstance(array, pa.ExtensionArray) and not _is_uuid(array.type):
            return array.storage
        return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array

    @property
    def axes(self) -> list[int]:
        """For each axis of a tensor, which of the stored axes it is."""
        return list(self.tensor.permutation or range(len(self.tensor.shape)))

    def in_logical_order(self, values: Array) -> Array:
        """Rearrange tensors that have the right shape, but their numbers still in the order stored."""
        if self.tensor is None or self.axes == sorted(self.axes):
            return values
        if values.dtype == object:
            return objects([self.in_logical_order(value) for value in values])
        stored = values.reshape(-1, *self.tensor.shape)
        return stored.transpose(0, *(1 + axis for axis in self.axes)).reshape(values.shape).copy()

    def measure(self, array: Any) -> None:
        array = array.drop_null()
        for lengths in self.lengths:
            if len(array):
                sizes = array.value_lengths().to_numpy(zero_copy_only=False)
                lengths.update((int(sizes.min()), int(sizes.max())))
            array = array.flatten()
            if array.null_count:
                self.has_holes = True
                return
        if self.has_long_decimals and not self.is_rounded:
            self.is_rounded = any(Decimal(repr(float(value))) != value for value in array.to_pylist())

    @property
    def has_long_decimals(self) -> bool:
        return bool(pa.types.is_decimal(self.element) and self.element.scale and self.element.precision > 15)

    def column(self) -> Spec | None:
        """None if only JSON text can hold the values."""
        kind, types = self.element, pa.types
        if self.lengths:
            dtype = _numeric_dtype(kind)
            if dtype is None or self.has_holes or self.is_rounded or any(len(seen) > 1 for seen in self.lengths[1:]):
                return None
            first = min(self.lengths[0]) if len(self.lengths[0]) == 1 else None
            shape = (first or None, *(min(seen, default=0) for seen in self.lengths[1:]))
            if self.tensor is not None:
                shape = (*shape[:-1], *(self.tensor.shape[axis] for axis in self.axes))
            return Spec(self.path, dtype, shape)
        if types.is_nested(kind):
            return None
        binary = types.is_binary, types.is_large_binary, types.is_fixed_size_binary, types.is_binary_view
        if any(test(kind) for test in binary) and not _is_uuid(self.kind):
            return Spec(self.path, "bytes")
        return Spec(self.path, "text" if self.is_rounded else _numeric_dtype(kind) or "text")


class ParquetSource(Source):
    format = "parquet"
    _damage = (pa.ArrowException, OSError, ValueError)

    def _survey(self) -> None:
        # An open file, since pyarrow would read a name such as "s3:x" as an address.
        stream = self._resources.enter_context(self.path.open("rb"))
        self._file = pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True)
        if self._file.metadata.num_columns > MAX_COLUMNS:
            raise InvalidInput(f"the file {TOO_MANY_COLUMNS}")
        self.rows = self._file.metadata.num_rows
        self.origin = decode_origin((self._file.schema_arrow.metadata or {}).get(_ORIGIN_KEY, b""))
        declared = self._declared()
        leaves = {leaf.path: leaf for leaf in _leaves(self._file.schema_arrow, ())}
        lists = [leaf for leaf in leaves.values() if _numeric_dtype(leaf.element)]
        lists = [leaf for leaf in lists if leaf.lengths or leaf.has_long_decimals]
        # Other programs keep the metadata while changing the data, so it is checked and not trusted.
        for batch in self._batches(sorted({leaf.path[0] for leaf in lists})) if lists else ():
            for leaf in lists:
                leaf.measure(leaf.array(batch))
        order = {path: index for index, path in enumerate(declared)}
        self._leaves = sorted(leaves.values(), key=lambda leaf: order.get(leaf.path, len(order)))
        for leaf in self._leaves:
            self._add_column(leaf, declared.get(leaf.path))

    def _declared(self) -> dict[FieldPath, Spec]:
        text = (self._file.schema_arrow.metadata or {}).get(_COLUMNS_KEY, b"[]")
        try:
            notes = msgspec.json.decode(text, type=list[dict[str, Any]])
            return {column.path: column for column in map(noted_column, notes)}
        except msgspec.DecodeError:
            return {}

    def _add_column(self, leaf: _Leaf, declared: Spec | None) -> None:
        column = leaf.column()
        if column is None:
            column = Spec(leaf.path, "text")
            self.json_paths.add(leaf.path)
            self.notes.append(f"column {column.name!r} is kept as JSON text: it is not a block of numbers")
        elif declared and declared.dtype == column.dtype and len(declared.shape) == len(leaf.lengths):
            sizes = zip(declared.shape, leaf.lengths, strict=True)
            column = declared if all(size is None or seen <= {size} for size, seen in sizes) else column
        if leaf.tensor is not None and [leaf.axes[axis] for axis in leaf.axes] != sorted(leaf.axes):
            self.notes.append(
                f"column {column.name!r} has the shape {column.shape}, as Arrow defines the permutation {leaf.axes}; "
                "pyarrow may have written its inverse, so if that is wrong, save numpy.ascontiguousarray of the array"
            )
        if leaf.is_rounded:
            self.notes.append(f"column {column.name!r} is text: it has a decimal that float64 would round")
        self.columns.append(column)

    def _batches(self, names: list[str] | None = None) -> Iterator[Any]:
        metadata = self._file.metadata
        # A dot in a name would be taken for a path.
        names = None if names and any("." in name or not name for name in names) else names
        for index in range(metadata.num_row_groups):
            # A dictionary hides how large the rows are, so a few are decoded. The columns' own metadata
            # is not asked for: pyarrow aborts the process when it is damaged.
            first = next(self._file.iter_batches(8, [index], names, use_threads=False), None)
            if first is None:
                continue
            group = metadata.row_group(index)
            row_bytes = max(1, first.nbytes // len(first), group.total_byte_size // max(1, group.num_rows))
            rows = min(_BATCH_BYTES // row_bytes, self._rows_per_chunk(), 16_384)
            yield from self._file.iter_batches(max(1, rows), [index], names, use_threads=False)

    def _read(self) -> Iterator[Chunk]:
        for batch in self._batches():
            chunk = Chunk({})
            for leaf, column in zip(self._leaves, self._surveyed, strict=True):
                array = leaf.array(batch)
                if column.dtype == "text":
                    spell = json_text if leaf.path in self.json_paths else str
                    texts = ["" if value is None else spell(value) for value in plain_values(array)]
                    chunk.put(leaf.path, objects(texts), array.is_valid().to_numpy(zero_copy_only=False))
                else:
                    values, present = from_arrow(column, array)
                    chunk.put(leaf.path, leaf.in_logical_order(values), present)
            yield chunk


def _leaves(fields: Any, above: FieldPath) -> Iterator[_Leaf]:
    for name, count in Counter(member.name for member in fields).items():
        if count > 1:
            raise InvalidInput(f"{count} columns are named {'.'.join((*above, name))!r}; rename all but one")
    if len(above) >= MAX_DEPTH:
        raise InvalidInput(f"column {above[0]!r} {TOO_DEEP}")
    for member in fields:
        if pa.types.is_struct(member.type):
            yield from _leaves(member.type, (*above, member.name))
        else:
            yield _Leaf((*above, member.name), member.type)


def _storage(kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _without_tensor(kind: Any) -> Any:
    return pa.large_list(_without_tensor(_storage(kind).value_type)) if _is_list(_storage(kind)) else kind


def _is_uuid(kind: Any) -> bool:
    return isinstance(kind, pa.UuidType)


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _numeric_dtype(kind: Any) -> str | None:
    if pa.types.is_boolean(kind) or pa.types.is_integer(kind):
        return str(kind)
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    if pa.types.is_decimal(kind):
        return "float64" if kind.scale else "int64" if kind.precision <= 18 else None
    return "float64" if pa.types.is_null(kind) else None

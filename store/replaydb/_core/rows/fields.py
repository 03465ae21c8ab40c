"""What a field is, how users declare one, and how two sets of fields combine."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from replaydb._core.arguments import brief, label, whole
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows import bfloat16

Path = tuple[str, ...]

NUMERIC = frozenset(
    ["bool", "float16", "float32", "float64"] + [f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)]
)
SYSTEM_COLUMNS = ("_id", "_seq", "_time", "_bytes", "_priority", "_code")
MAX_FIELDS = 4096
MAX_DEPTH = 16
MAX_ROW_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Field:
    """A declared field, for the setting `fields` of a buffer or a search.

    >>> fields = {"image": replaydb.Field("uint8", (84, 84), compress=True), "tokens": replaydb.Field("int32", (None,))}
    >>> steps = db.buffer("steps", fields=fields)

    Attributes:
        dtype: A numpy dtype, "bfloat16", `str`, `bytes` or "json".
        shape: The shape of one row's value. A first dimension of None may differ from row to row.
        compress: Whether each value is stored as a zstd frame, which suits images.
    """

    dtype: Any
    shape: tuple[int | None, ...] = ()
    compress: bool = False


class Spec(msgspec.Struct, frozen=True, array_like=True):
    """A field of a collection, or a column of a file."""

    path: Path
    dtype: str  # a name in NUMERIC, "bfloat16", "text", "bytes" or "json"
    shape: tuple[int | None, ...] = ()
    compress: bool = False
    widens: bool = False  # learned from a Python int, so a later float may turn it into float64
    # A field that came after the others costs only the rows that have it. It lies in their record, or apart from it.
    late: Literal["inside", "apart"] | None = None

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def numeric(self) -> bool:
        return self.dtype in NUMERIC or self.dtype == bfloat16.NAME

    @property
    def read_dtype(self) -> str:
        """That of its values in a batch or a file."""
        return "float32" if self.dtype == bfloat16.NAME else self.dtype

    @property
    def is_halved(self) -> bool:
        """Whether it is held as the bits of bfloat16. One such number is a float32, so that it can rank rows."""
        return self.dtype == bfloat16.NAME and bool(self.shape and self.elements)

    @property
    def held_dtype(self) -> str:
        return "uint16" if self.is_halved else self.read_dtype

    @property
    def ragged(self) -> bool:
        return None in self.shape

    @property
    def holds_objects(self) -> bool:
        """Whether a column of its values is an array of Python objects, and not one block of numbers."""
        return not self.numeric or self.ragged

    @property
    def variable(self) -> bool:
        """Whether values differ in size, and so are held as byte strings outside the fixed record."""
        return self.compress or not self.numeric or self.ragged or self.late == "apart" or self.is_halved

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape without the dimension that varies."""
        return tuple(size for size in self.shape if size is not None)

    @property
    def elements(self) -> int:
        """The numbers in one value or, if it is ragged, in one entry of its first dimension."""
        return math.prod(self.fixed_shape)

    @property
    def nbytes(self) -> int:
        return self.elements * np.dtype(self.held_dtype).itemsize if self.numeric else 1

    def describe(self) -> str:
        sizes = ", ".join("any" if size is None else str(size) for size in self.shape)
        return self.dtype + (f"[{sizes}]" if sizes else "") + ", compressed" * self.compress


def flatten(values: Mapping[Any, Any], prefix: Path = (), whole: Container[Path] = ()) -> Iterator[tuple[Path, Any]]:
    """The values in nested dicts, by path. A dict at one of the `whole` paths is a value itself."""
    if len(prefix) >= MAX_DEPTH:
        raise InvalidInput(f"Field {prefix[0]!r} nests dicts more than {MAX_DEPTH} deep.")
    for key, value in values.items():
        if isinstance(value, Mapping) and (*prefix, key) not in whole:
            yield from flatten(value, (*prefix, key), whole)
        else:
            yield (*prefix, key), value


def nest(values: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, value in values:
        level = nested
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = value
    return nested


def checked_path(path: Path) -> Path:
    return tuple(label("A field's name", key) for key in path)


def declare(fields: Mapping[str, Any]) -> tuple[Spec, ...]:
    """Read `fields=`, whose values are dtypes, (dtype, shape) pairs, Fields or dicts of these."""
    return tuple(_declare_one(checked_path(path), declared) for path, declared in flatten(fields))


def _declare_one(path: Path, declared: Any) -> Spec:
    name = ".".join(path)
    if isinstance(declared, tuple | list) and len(declared) == 2:
        declared = Field(*declared)
    elif not isinstance(declared, Field):
        declared = Field(declared)
    sizes = declared.shape if isinstance(declared.shape, tuple | list) else (declared.shape,)
    shape = tuple(None if size in (None, -1) else whole(f"The shape of {name!r}", size) for size in sizes)
    return Spec(path, _dtype_name(name, declared.dtype), shape, bool(declared.compress))


def _dtype_name(name: str, dtype: Any) -> str:
    if isinstance(dtype, str) and dtype == "json":
        return dtype
    if dtype is str or dtype is bytes or (isinstance(dtype, str) and dtype in ("str", "text", "bytes")):
        return "bytes" if dtype in (bytes, "bytes") else "text"
    if bfloat16.is_named(dtype):
        return bfloat16.NAME
    try:
        if dtype is not None and np.dtype(dtype).name in NUMERIC:
            return str(np.dtype(dtype).name)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise InvalidType(
        f"Field {name!r} is declared as {brief(dtype)}. Give a bool, integer or float dtype of up to 64 bits, "
        "str, bytes, 'json', or a pair such as ('float32', (17,))."
    )


def check_specs(specs: tuple[Spec, ...]) -> None:
    if len(specs) > MAX_FIELDS:
        raise InvalidInput(f"{len(specs):,} fields are more than the limit of {MAX_FIELDS:,}. Use arrays.")
    groups = {spec.path[:depth] for spec in specs for depth in range(1, len(spec.path))}
    if len({spec.path for spec in specs}) < len(specs):
        raise InvalidInput("A field is named twice.")
    for spec in specs:
        checked_path(spec.path)
        if spec.path in groups:
            raise InvalidInput(f"Field {spec.name!r} cannot be both a dict of fields and a value.")
        if not 0 < len(spec.path) <= MAX_DEPTH or not (spec.numeric or spec.dtype in ("text", "bytes", "json")):
            raise InvalidInput(f"Field {spec.name!r} has an unusable name or dtype ({brief(spec.dtype)}).")
        _check_shape(spec)
    if sum(spec.nbytes for spec in specs) > MAX_ROW_BYTES:
        raise InvalidInput(f"A row of these fields is larger than the limit of {MAX_ROW_BYTES >> 20} MiB.")


def _check_shape(spec: Spec) -> None:
    if spec.shape and not spec.numeric:
        raise InvalidInput(f"Field {spec.name!r} holds one {spec.dtype} value a row, so it takes no shape.")
    if None in spec.shape[1:] or len(spec.shape) > MAX_DEPTH or any((size or 0) < 0 for size in spec.shape):
        raise InvalidInput(
            f"Field {spec.name!r} has shape {spec.shape}. Only the first of at most {MAX_DEPTH} dimensions may vary."
        )
    if spec.ragged and not spec.elements:
        raise InvalidInput(f"Field {spec.name!r} varies in length, so its other dimensions cannot be 0.")


def merge(held: tuple[Spec, ...], offered: Iterable[Spec]) -> tuple[Spec, ...]:
    """The held fields, widened where a float was offered to one that widens, then the new fields."""
    merged = {spec.path: spec for spec in held}
    for spec in offered:
        old = merged.setdefault(spec.path, spec)
        alike = (len(old.shape), old.shape[1:]) == (len(spec.shape), spec.shape[1:])
        if old.widens and spec.read_dtype.startswith("float") and alike:
            merged[spec.path] = replace(old, dtype="float64", widens=False)
    return tuple(merged.values())


def stretched(specs: tuple[Spec, ...], offered: Iterable[Spec]) -> tuple[Spec, ...]:
    """The fields, of which an array comes to vary in length if one of another length is offered."""
    held = {spec.path: spec for spec in specs}
    for spec in offered:
        old = held.get(spec.path)
        if old and _may_stretch(old) and spec.shape and spec.shape != old.shape and spec.shape[1:] == old.shape[1:]:
            held[spec.path] = replace(old, shape=(None, *old.shape[1:]))
    return tuple(held.values())


def _may_stretch(spec: Spec) -> bool:
    is_image = spec.dtype == "uint8" and spec.nbytes > 8192 and not spec.ragged  # stored as bytes, and not as a list
    return bool(spec.shape) and not (spec.compress or is_image or 0 in spec.shape[1:])

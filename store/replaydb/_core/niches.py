"""Which niche each row is in."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.fields import Path, Spec
from replaydb._core.rows.layout import Rows

NO_NICHE = 0


def niche_paths(names: Sequence[str], specs: Iterable[Spec]) -> list[Path]:
    """The fields that these names stand for. A name is that of a field, or of a dict of fields."""
    return [spec.path for spec in specs if spec.path[0] in names or spec.name in names]


def niche_keys(rows: Rows, names: Sequence[str]) -> Array:
    """A 64-bit hash of each row's values in the named fields. A row that lacks one, or has NaN, is in no niche."""
    paths = niche_paths(names, rows.layout.specs)
    if not len(rows) or not all(niche_paths([name], rows.layout.specs) for name in names):
        return np.full(len(rows), NO_NICHE, np.int64)
    outside, parts = np.zeros(len(rows), bool), []
    for path in paths:
        values = rows.stored(path)
        outside |= rows.absent(path)
        if values.dtype == object:
            parts.append([len(value).to_bytes(4, "little") + value for value in values])
            continue
        if values.dtype.kind == "f":
            outside |= np.isnan(values).reshape(len(rows), -1).any(axis=1)
            values = values + 0.0  # which clears -0.0
        data, width = values.tobytes(), values.nbytes // len(rows)
        parts.append([data[n * width : (n + 1) * width] for n in range(len(rows))])
    hashes = [hashlib.blake2b(b"".join(cells), digest_size=8).digest() for cells in zip(*parts, strict=True)]
    return np.where(outside, NO_NICHE, np.frombuffer(b"".join(hashes), np.int64) | 1)


def leaders(keys: Array, merits: Array, count: int) -> Array:
    """The offsets of each niche's best `count`, niche by niche and best first. Ties go to the lower offset."""
    order = np.lexsort((merits, keys))
    ordered = keys[order]
    first: Array = order[(np.arange(len(order)) - ordered.searchsorted(ordered) < count) & (ordered != NO_NICHE)]
    return first


def elites(keys: Array, merits: Array, count: int) -> Array:
    """The same, with the niches in the order of their best rows."""
    chosen = leaders(keys, merits, count)
    best = chosen[keys[chosen].searchsorted(keys[chosen])]
    ordered: Array = chosen[np.lexsort((best, merits[best]))]
    return ordered

"""What an embedding field may hold, and how it changes the row that is stored."""

import functools

import numpy as np

from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._core.rows.layout import Layout, Rows

CODE = ("_code",)
TRAILER = np.dtype([("rms", "<f4"), ("angle", "<u2"), ("correction_and_basis", "<u2")])
MAX_DIM = 32_768


def vector_spec(name: str | None, specs: tuple[Spec, ...]) -> Spec | None:
    """The embedding field, or None until a row has brought one. It raises if the field is not a vector."""
    spec = next((spec for spec in specs if spec.path[0] == name), None)
    if spec and (spec.path[1:] or spec.variable or len(spec.shape) != 1 or not 0 < spec.elements <= MAX_DIM):
        raise InvalidInput(
            f"Field {name!r} is the embedding, so it must be an uncompressed vector of one length, from 1 to "
            f"{MAX_DIM:,} numbers, not {'a dict' if spec.path[1:] else spec.describe()}."
        )
    return spec


def check_vectors(name: str, rows: Rows) -> None:
    """Refuse embeddings that have no direction. An absent one is fine."""
    if spec := vector_spec(name, rows.layout.specs):
        vectors = rows.stored(spec.path)
        sound = rows.absent(spec.path) | (np.isfinite(vectors).all(axis=1) & vectors.any(axis=1))
        if not sound.all():
            row = int(sound.argmin())
            fault = "holds NaN or infinity" if vectors[row].any() else f"is all zeros as {spec.dtype}"
            raise InvalidInput(
                f"Field {name!r} is the embedding, and {f'row {row}' if len(rows) > 1 else 'it'} {fault}. "
                "Give a finite vector that is not zero, or None for a row without one."
            )


@functools.lru_cache(maxsize=4096)
def stored_layout(layout: Layout, name: str | None, bits: int, keep_exact: bool) -> Layout:
    """The layout in which rows are held and charged: the code comes last, beside the vector or in its place."""
    if (vector := vector_spec(name, layout.specs)) is None:
        return layout
    kept = [spec for spec in layout.specs if keep_exact or spec is not vector]
    return Layout.of([*kept, Spec(CODE, "uint8", (code_bytes(vector.elements, bits),), late=vector.late)])


def code_bytes(dim: int, bits: int) -> int:
    return -(-dim * bits // 8) + TRAILER.itemsize

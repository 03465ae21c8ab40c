"""The columns of a search: those that its history adds to the pool's, and lists whose length comes to vary."""

from collections.abc import Iterable

from msgspec.structs import replace

from replaydb._core.rows.fields import Spec
from replaydb._core.sql_text import distinct_name

ADDED = ("status", "params", "repeats", "spread", "digest", "parents", "children", "lookup_only", "worker", "program")


def added_names(specs: Iterable[Spec]) -> dict[str, str]:
    """What each is called in a search with these fields. A field keeps its name, so there may be a suffix."""
    taken: set[str] = set()
    for name in dict.fromkeys(spec.path[0] for spec in specs):
        distinct_name(name, taken)
    return {name: distinct_name(name, taken) for name in ADDED}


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

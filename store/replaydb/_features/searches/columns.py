"""The columns of a search: those that its history adds to the pool's, and lists whose length comes to vary."""

from collections.abc import Iterable

from replaydb._core.rows.fields import Spec
from replaydb._core.sql_text import distinct_name

ADDED = (
    *("status", "params", "repeats", "spread", "digest", "parents", "children", "lookup_only", "worker", "program"),
    *("version", "feasible"),
)


def added_names(specs: Iterable[Spec]) -> dict[str, str]:
    """What each is called in a search with these fields. A field keeps its name, so there may be a suffix."""
    taken: set[str] = set()
    for name in dict.fromkeys(spec.path[0] for spec in specs):
        distinct_name(name, taken)
    return {name: distinct_name(name, taken) for name in ADDED}

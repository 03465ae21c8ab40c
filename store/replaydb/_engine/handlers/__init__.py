"""What the engine does for each request. Importing a module here registers its handlers."""

from replaydb._engine.handlers import (
    edits,
    history,
    leases,
    nearest,
    offers,
    rows,
    searches,
    selections,
    state,
    store,
    studies,
)

__all__ = [
    "edits",
    "history",
    "leases",
    "nearest",
    "offers",
    "rows",
    "searches",
    "selections",
    "state",
    "store",
    "studies",
]

"""What the engine does for each request. Importing a module here registers its handlers."""

from replaydb._engine.handlers import edits, leases, nearest, rows, searches, state, store, studies

__all__ = ["edits", "leases", "nearest", "rows", "searches", "state", "store", "studies"]

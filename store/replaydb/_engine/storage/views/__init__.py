"""The views that users query: each collection's own, a search's history, and a study's trials."""

from replaydb._engine.storage.views.collection import MARK_COLUMNS, RECENCY, create, drop

__all__ = ["MARK_COLUMNS", "RECENCY", "create", "drop"]

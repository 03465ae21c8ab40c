"""A storage for Optuna's studies."""

from replaydb._core.extras import needs_extra

with needs_extra("optuna", "optuna"):
    from replaydb.optuna._storage import Storage

__all__ = ["Storage"]

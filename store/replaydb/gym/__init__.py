"""Gymnasium wrappers that write to a store."""

from replaydb._core.extras import needs_extra

with needs_extra("gym", "gymnasium"):
    from replaydb.gym._memory import MemoryBounded
    from replaydb.gym._record import RecordEpisodes, RecordVectorEpisodes

__all__ = ["MemoryBounded", "RecordEpisodes", "RecordVectorEpisodes"]

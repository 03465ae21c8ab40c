"""What reads return, and its conversion to tables."""

from replaydb._handles.batch.batch import Batch, with_gaps

__all__ = ["Batch", "with_gaps"]

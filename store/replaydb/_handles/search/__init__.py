"""The handle of a search, and its jobs."""

from replaydb._handles.search.handle import Search
from replaydb._handles.search.job import Job

__all__ = ["Job", "Search"]

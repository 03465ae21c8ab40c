"""Copies of rows, so that reading them needs no SQL. The tables alone are durable, and a cache may go at any time."""

from replaydb._kernel.rows.cache.cache import Cache
from replaydb._kernel.rows.cache.files import CacheFiles
from replaydb._kernel.rows.cache.memory import Memory

__all__ = ["Cache", "CacheFiles", "Memory"]

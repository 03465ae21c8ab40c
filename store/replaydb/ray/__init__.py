"""A store divided into shards, each a Ray actor with its own file."""

from replaydb._core.extras import needs_extra

with needs_extra("ray", "ray"):
    from replaydb.ray._opening import open

__all__ = ["open"]

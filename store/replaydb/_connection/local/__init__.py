"""A file on this host: starting its owner, and being it."""

from replaydb._connection.local.launch import LocalAddress

# Handles pickled by earlier releases name their address here.
__all__ = ["LocalAddress"]

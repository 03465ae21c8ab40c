"""A file on this host: electing its owner, starting it and being it."""

from replaydb._connection.local.launch import LocalAddress

# Handles pickled by earlier releases name their address here.
__all__ = ["LocalAddress"]

"""A store on another host: its client, its server, and how they trust each other."""

from replaydb._connection.tcp.client import TcpAddress

# Handles pickled by earlier releases name their address here.
__all__ = ["TcpAddress"]

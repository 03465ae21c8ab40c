"""Staged rows across shards."""

from replaydb._features.buffers import messages as m
from replaydb._transport.shards.router import Router, routes

routes(m.Refresh)(Router.summed)

"""Shards hold no studies."""

from replaydb._core.errors import InvalidInput
from replaydb._features.studies import messages as m
from replaydb._transport.shards.router import Router, routes


@routes(m.ListStudies)
def refuse(router: Router, request: m.ListStudies) -> None:
    raise InvalidInput("A sharded store cannot hold Optuna's studies. Give one file, or a replaydb:// address.")

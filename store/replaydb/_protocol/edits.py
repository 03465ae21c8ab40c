"""Changing and deleting rows that are held."""

from replaydb._core.rows.layout import Packed
from replaydb._protocol.base import Request, Write

PROMISE_SECONDS = 0.05


class Update(Write):
    """Its result is how many of the ids are held. With no field, it only counts them."""

    rows: Packed  # of just the fields that change


class Delete(Write):
    ids: bytes


class CountDoomed(Request[int]):
    """How many rows a Delete would remove now."""

    name: str
    ids: bytes


class Promise(Request[int]):
    """For a reader that fetches ahead: a number that changes whenever rows are updated or deleted.

    No such edit is acknowledged for the next PROMISE_SECONDS, so until then what was fetched may be served.
    """

    sees_writes = False
    name: str


EditWrite = Update | Delete
EditRequest = CountDoomed | Promise

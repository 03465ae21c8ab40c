"""Changing and deleting rows that are held."""

from replaydb._core.rows.layout import Packed
from replaydb._protocol.base import Change, Request

PROMISE_SECONDS = 0.05


class Update(Change[int]):
    """Its answer is how many of the ids are held. A local one returns once it is in the log."""

    once = True
    slow = False
    name: str
    rows: Packed  # of just the fields that change


class Delete(Change[int]):
    once = True
    name: str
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


EditRequest = Update | Delete | CountDoomed | Promise

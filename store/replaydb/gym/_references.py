"""Handles as they appear in an environment's `spec`, which must be convertible to JSON."""

import os
from collections.abc import Mapping
from typing import Any

from replaydb._core.errors import FileMissing
from replaydb._features.episodes.handle import Episodes
from replaydb._store import opening
from replaydb._store.handle import Store
from replaydb._transport.endpoint import SCHEME


class Reference(dict[str, str]):
    """Says where a store or an episode set is. Until it goes through JSON, it also holds the handle."""

    handle: Store | Episodes | None = None

    @classmethod
    def to(cls, handle: Store | Episodes) -> "Reference":
        reference = cls(store=handle._connection.address.location)
        if isinstance(handle, Episodes):
            reference["episodes"] = handle.name
        reference.handle = handle
        return reference


def followed(given: Any) -> Any:
    """The handle that `gymnasium.make(spec)` passes a reference to. Any other argument is left as it is."""
    if isinstance(given, Reference) and given.handle is not None:
        return given.handle
    if not isinstance(given, Mapping) or given.keys() - {"episodes"} != {"store"}:
        return given
    if not (location := given["store"]).startswith(SCHEME) and not os.path.isfile(location):
        raise FileMissing(
            f"The environment's spec records to {location}, which is no store's file. Put the file there, or take "
            "replaydb's wrapper out of the spec's additional_wrappers."
        )
    store = opening.open(location)
    return store.episodes(given["episodes"]) if "episodes" in given else store

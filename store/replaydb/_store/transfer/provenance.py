"""What an imported dataset said about itself, such as its spaces, kept for when its episode set is exported."""

import msgspec

from replaydb._client.sql import run_query
from replaydb._kernel import protocol as p
from replaydb._transport.interface import Connection

_SCOPE = "datasets"


class _Saved(msgspec.Struct):
    episode: int  # the first that was imported. Its record outlives eviction, but not a drop
    about: bytes


def saving(name: str, episode: int, about: bytes) -> p.SetState:
    return p.SetState(_SCOPE, {name: msgspec.msgpack.encode(_Saved(episode, about))})


def saved(connection: Connection, name: str) -> bytes | None:
    """That of the latest import, unless the set has since been dropped."""
    if (state := connection.call(p.GetState(_SCOPE, name))) is None:
        return None
    found = msgspec.msgpack.decode(state, type=_Saved)
    query = "SELECT 1 FROM meta.episodes WHERE collection = ? AND episode = ?"
    return found.about if len(run_query(connection, query, [name, found.episode], None, None).read_all()) else None

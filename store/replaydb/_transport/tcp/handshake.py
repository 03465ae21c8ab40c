"""How a client and a server prove to each other that they have a token, without sending it.

Each sends a nonce, and then a MAC of both. The client's comes first, so a stranger is given nothing on which
to test guesses.
"""

import hmac
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.msgpack import Decoder

from replaydb._core.errors import AccessDenied
from replaydb._transport.wire import Channel

MESSAGE_BYTES = 128
TLS_FIRST_BYTE = b"\x16"  # as a length, it is less than any knock's

Rights = Literal["write", "read"]
Refusal = Literal["needs tls", "wrong token", "full"]
_Bytes32 = Annotated[bytes, Meta(min_length=32, max_length=32)]


class _Offer(Struct, array_like=True, tag="replaydb"):
    """A nonce or a MAC."""

    value: _Bytes32


class _Refused(Struct, array_like=True, tag="refused"):
    why: Refusal


_OFFERS = Decoder(_Offer)
_ANSWERS: Decoder[_Offer | _Refused] = Decoder(_Offer | _Refused)


class Full(ConnectionError):
    """The server has no room now."""


def _mac(key: bytes, speaker: str, nonces: bytes) -> bytes:
    return hmac.digest(key, nonces + speaker.encode(), "sha256")


def knock(channel: Channel, key: bytes, location: str) -> Rights:
    """The client's side."""

    def swap(value: bytes) -> bytes:
        channel.send(_Offer(value))
        if isinstance(answer := channel.receive(_ANSWERS, MESSAGE_BYTES), _Offer):
            return answer.value
        if answer.why == "full":
            raise Full("it has as many connections as its --max-connections allows")
        if answer.why == "needs tls":
            raise AccessDenied(f"{location} requires TLS. Give its certificate's file as tls= or REPLAYDB_TLS.")
        raise AccessDenied(
            f"{location} refused the token. Give the one that `replaydb serve` was started with. "
            "In Python, text is the token itself, and a Path names its file."
        )

    nonces = (mine := os.urandom(32)) + swap(mine)
    proof = swap(_mac(key, "client", nonces))
    if hmac.compare_digest(proof, _mac(key, "write", nonces)):
        return "write"
    if hmac.compare_digest(proof, _mac(key, "read", nonces)):
        return "read"
    raise AccessDenied(f"{location} could not prove that it has the token. Check that it is your server.")


def answer(channel: Channel, keys: Mapping[Rights, bytes], has_room: Callable[[], bool]) -> Rights | None:
    """The server's side. It returns None after a refusal."""
    nonces = channel.receive(_OFFERS, MESSAGE_BYTES).value + (mine := os.urandom(32))
    channel.send(_Offer(mine))
    proof = channel.receive(_OFFERS, MESSAGE_BYTES).value
    matches = [rights for rights, key in keys.items() if hmac.compare_digest(proof, _mac(key, "client", nonces))]
    if not matches or not has_room():
        channel.send(_Refused("full" if matches else "wrong token"))
        return None
    channel.send(_Offer(_mac(keys[matches[0]], matches[0], nonces)))
    return matches[0]


def demand_tls(channel: Channel) -> None:
    channel.receive(_OFFERS, MESSAGE_BYTES)
    channel.send(_Refused("needs tls"))

"""Asking a file's owner something without starting one, and without keeping it from ending."""

import os
from contextlib import suppress
from typing import Any, TypeVar

from replaydb._core import platform
from replaydb._core.errors import Error
from replaydb._kernel import protocol as p
from replaydb._kernel.protocol.base import new_token
from replaydb._transport.election import Seat
from replaydb._transport.link import LinkDown
from replaydb._transport.sockets import OnSilence, SocketLink
from replaydb._transport.wire import Channel

T = TypeVar("T")


class Guest(SocketLink):
    """Its calls raise LinkDown if there is no owner, or no longer one. Any thread may make them."""

    def __init__(self, seat: Seat) -> None:
        super().__init__(str(seat.path))
        self._seat = seat
        process = platform.process_identity(os.getpid()) or ""
        self._hello = p.Hello(p.VERSION, new_token(), "", process, readonly=True, guest=True)

    def _dial(self, on_silence: OnSilence) -> Channel:
        try:
            return Channel(platform.connect_privately(self._seat.socket))
        except OSError as error:
            raise LinkDown(str(error), unreached=True) from None

    def _stopped_owner(self) -> str | None:
        return self._seat.stopped_holder()

    def call(self, request: p.Request[T]) -> T:
        reply = self.exchange(self._hello, p.Envelope(0, 1, [], request), request.patience())
        if reply.failure:
            raise reply.failure.error()
        result: Any = reply.result
        return result  # type: ignore[no-any-return]

    def leave(self) -> None:
        with suppress(Error, LinkDown):
            if self.owner:
                self.call(p.Goodbye())
        self.close()

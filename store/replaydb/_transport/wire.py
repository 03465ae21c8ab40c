"""Messages over a socket: a 4-byte little-endian length, then MessagePack."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from replaydb._core import platform
from replaydb._core.errors import InvalidInput
from replaydb._kernel.protocol import MAX_MESSAGE_BYTES

T = TypeVar("T")

GREETING_BYTES = 4096  # all that is read from a peer that has not said who it is

_HEADER = 4
_BUFFER = 2**18
_POLL_SECONDS = 1e-3
_encode_into = msgspec.msgpack.Encoder().encode_into


class Broken(ConnectionError):
    """The peer closed the connection, or sent something that is no message."""


class Channel:
    """One side speaks at a time, so a read never meets the start of a second message, unless `takes_runs` is set."""

    _latest = 0  # the id of the channel on which this process last received

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = memoryview(bytearray(GREETING_BYTES))
        self._has_input = platform.input_check(connection)
        self._answers_quickly = False
        self.takes_runs = False  # the peer may send a message without waiting for an answer to the one before
        self._ahead = b""  # what has been read of the next messages
        self.on_silence: Callable[[float], None] | None = None  # told of each socket timeout, which it then outlasts

    def send(self, message: Any) -> None:
        frame = bytearray(_HEADER)
        _encode_into(message, frame, _HEADER)
        if (size := len(frame) - _HEADER) > MAX_MESSAGE_BYTES:
            raise InvalidInput(f"One message carries at most {MAX_MESSAGE_BYTES:,} bytes. Split the call.")
        frame[:_HEADER] = size.to_bytes(_HEADER, "little")
        if self.on_silence is None:
            self.socket.sendall(frame)
        elif (sent := self._transfer(self.socket.send, frame)) < len(frame):
            rest = memoryview(frame)[sent:]
            while rest:
                rest = rest[self._transfer(self.socket.send, rest) :]

    def receive(self, decoder: msgspec.msgpack.Decoder[T], limit: int = MAX_MESSAGE_BYTES) -> T:
        buffer, started = self._buffer, time.perf_counter()
        if filled := len(self._ahead):
            buffer[:filled], self._ahead = self._ahead, b""
        else:
            self._poll_until(started + _POLL_SECONDS)
        filled = self._fill(buffer, filled, _HEADER)
        self._answers_quickly, Channel._latest = time.perf_counter() - started < _POLL_SECONDS, id(self)
        end = _HEADER + int.from_bytes(buffer[:_HEADER], "little")
        if filled > end and self.takes_runs:
            self._ahead, filled = bytes(buffer[end:filled]), end
        if not filled <= end <= limit + _HEADER:
            raise Broken(f"a message of {end - _HEADER:,} bytes was announced, and the limit is {limit:,}")
        while filled < end:
            if filled == len(buffer):  # grown only as data comes, so that a false length costs nothing
                buffer = memoryview(bytearray(max(_BUFFER, min(end, 16 * filled))))
                buffer[:filled], self._buffer = self._buffer[:filled], buffer
            filled = self._fill(buffer[:end], filled, min(end, len(buffer)))
        if len(buffer) > _BUFFER:
            self._buffer = memoryview(bytearray(_BUFFER))
        try:
            return decoder.decode(buffer[_HEADER:end])
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError, OverflowError) as error:
            raise Broken(f"a malformed message arrived: {error}") from None

    def _poll_until(self, deadline: float) -> None:
        """Being woken costs as much as a sample, so a quick peer is awaited awake, if it is the only one."""
        while self._answers_quickly and Channel._latest == id(self) and time.perf_counter() < deadline:
            if self._has_input():
                return

    def _fill(self, buffer: memoryview, filled: int, wanted: int) -> int:
        while filled < wanted:
            if not (count := self._transfer(self.socket.recv_into, buffer[filled:])):
                raise Broken("the connection was closed")
            filled += count
        return filled

    def _transfer(self, move: Callable[[Any], int], data: bytearray | memoryview) -> int:
        silent = 0.0
        while True:
            started = time.perf_counter()
            try:
                return move(data)
            except TimeoutError as error:
                tick = self.socket.gettimeout() or 0
                # One with a number is the network's, and one that comes early is a signal handler's.
                if self.on_silence is None or error.errno or time.perf_counter() - started < 0.99 * tick:
                    raise
            silent += tick
            self.on_silence(silent)

    def await_end(self) -> None:
        """Say that nothing more will come, and wait until the peer has dealt with all that did."""
        try:
            self.socket.shutdown(socket.SHUT_WR)
            while self._transfer(self.socket.recv_into, self._buffer):
                pass
        except OSError as error:
            if error.errno is None:
                raise

    def close(self) -> None:
        with suppress(OSError):
            self.socket.close()

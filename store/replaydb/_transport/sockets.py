"""A link over sockets: one for each thread that is in the middle of a request."""

import logging
import time
from collections.abc import Callable

import msgspec

from replaydb._core import families
from replaydb._core.errors import ConnectionFailed, Timeout
from replaydb._kernel.protocol import STALL_SECONDS, VERSION, Envelope, Hello, NextPage, Reply, Welcome
from replaydb._transport.election import owner_is_stopped
from replaydb._transport.link import TICK_SECONDS, LinkDown
from replaydb._transport.wire import GREETING_BYTES, Broken, Channel

_REPLIES = families.decoder(Reply)
_WELCOMES = msgspec.msgpack.Decoder(Welcome)

OnSilence = Callable[[float], None]


class SocketLink:
    """A subclass says how to reach the owner, and how to tell one that is stopped from one that is busy."""

    def __init__(self, location: str) -> None:
        self.silence_limit: float | None = None
        self.owner = ""  # the identity of the owner's process
        self._location = location
        self._idle: list[Channel] = []
        self._all: set[Channel] = set()
        self._unanswered: set[Channel] = set()  # each carried a change that timed out, and that may yet be made
        self._timed_out = False

    def _dial(self, on_silence: OnSilence) -> Channel:
        """A new connection. It raises LinkDown if it is worth trying again."""
        raise NotImplementedError

    def _stopped_owner(self) -> str | None:
        """The owner's process id, if it is there but does not run."""
        raise NotImplementedError

    def exchange(self, hello: Hello, envelope: Envelope, patience: float) -> Reply:
        if envelope.again and isinstance(envelope.request, NextPage):  # it would get the page after the lost one
            raise ConnectionFailed(f"Part of the result was lost with a connection to {self._location}. Run it again.")

        def on_silence(seconds: float) -> None:
            self._check_owner(seconds, patience)

        if self._timed_out:
            self._await_owner(patience, on_silence)
        idle = self._take_idle()
        channel = idle or self._dial(on_silence)
        try:
            channel.on_silence = on_silence
            if not idle:
                self._all.add(channel)
                self._greet(channel, hello)
            channel.send(envelope)
            reply = Reply(0, 0) if envelope.unanswered else channel.receive(_REPLIES)
        except BaseException as error:
            # Also after Ctrl-C: the reply that is still to come must not be taken for another's.
            if isinstance(error, Timeout) and envelope.request is not None and envelope.request.changes:
                self._unanswered.add(channel)
            else:
                self._discard(channel)
            if _is_lost_connection(error):
                while other := self._take_idle():
                    self._discard(other)
                raise LinkDown(str(error)) from error
            raise
        self._idle.append(channel)
        return reply

    def _check_owner(self, silent: float, patience: float) -> None:
        """Silence alone proves nothing, since a request may take long. So the owner is looked at once a second."""
        if silent % 1 or silent < min(patience, STALL_SECONDS) or (pid := self._stopped_owner()) is None:
            return
        if silent >= patience:
            self._timed_out = True
            raise owner_is_stopped(pid, self._location)
        if silent == STALL_SECONDS:
            logging.getLogger("replaydb").warning("Still waiting. %s", owner_is_stopped(pid, self._location))

    def _await_owner(self, patience: float, on_silence: OnSilence) -> None:
        """After a timeout, nothing more is sent until the owner runs and has dealt with what it was sent before."""
        deadline = time.monotonic() + patience
        while pid := self._stopped_owner():
            if time.monotonic() >= deadline:
                raise owner_is_stopped(pid, self._location)
            time.sleep(TICK_SECONDS)
        for channel in list(self._unanswered):
            channel.on_silence = on_silence
            channel.await_end()
            self._discard(channel)
        self._timed_out = False

    def _greet(self, channel: Channel, hello: Hello) -> None:
        channel.socket.settimeout(TICK_SECONDS)
        channel.send(hello)
        welcome = channel.receive(_WELCOMES, 4 * GREETING_BYTES)
        if welcome.version != VERSION:
            pid = welcome.process.partition(" ")[0]
            raise ConnectionFailed(
                f"{self._location} is held by replaydb {welcome.version} (process {pid}), "
                f"and this program has {VERSION}. Use one version for both, or end the other's programs first."
            )
        if welcome.failure:
            raise welcome.failure.error()
        self.silence_limit, self.owner = welcome.silence_limit, welcome.process

    def _discard(self, channel: Channel) -> None:
        self._all.discard(channel)
        self._unanswered.discard(channel)
        channel.close()

    def _take_idle(self) -> Channel | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def is_connected(self) -> bool:
        return bool(self._all)

    def close(self) -> None:
        self._idle = []
        for channel in list(self._all):
            self._discard(channel)

    def forget(self) -> None:
        self.close()  # closing a copy of a descriptor sends nothing


def _is_lost_connection(error: BaseException) -> bool:
    """An OSError with no number is this library's own, or was raised by a signal handler."""
    return isinstance(error, Broken) or (isinstance(error, OSError) and error.errno is not None)

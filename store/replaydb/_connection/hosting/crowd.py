"""Serving the claims and results of many fast workers from one thread.

With a thread each, they pass the GIL between cores at every system call, which costs as much as the requests do.
"""

import selectors
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec

from replaydb import _protocol as p
from replaydb._connection.wire import Broken, Channel
from replaydb._engine.commit.clients import Client
from replaydb._engine.dispatch import Call
from replaydb._engine.engine import Engine

ENVELOPES = msgspec.msgpack.Decoder(p.Envelope)

_GAP_SECONDS = 0.02  # there is a crowd while different connections ask within this of each other
_STREAK = 4  # joining and leaving cost more than they save for a worker that asks other things in between
_POLL_SECONDS = 0.002


@dataclass(eq=False)
class Member:
    """A local connection that may join the crowd."""

    channel: Channel
    client: Client
    streak: int = 0  # of requests that the crowd's thread could have served
    handed_back: Future[p.Envelope | None] = field(default_factory=Future)


class Crowd:
    """A connection's own thread sleeps in `join`, until the connection asks for something else or the crowd ends.

    The crowd's thread must never wait for a member. So it hands back half a message, and a claim that another holds.
    """

    def __init__(self, engine: Engine, is_stopped: Callable[[], bool]) -> None:
        self._engine, self._is_stopped = engine, is_stopped
        self._door = threading.Lock()  # guards the next two
        self._joining: list[Member] = []
        self._has_thread = False
        self._latest = 0  # the id of the member that asked last
        self._ends_at = 0.0

    def invites(self, member: Member, envelope: p.Envelope) -> bool:
        """Whether the connection should join, now that its own thread has answered this envelope."""
        member.streak = member.streak + 1 if _can_share(envelope) else 0
        if member.streak < _STREAK or member.channel.has_read_ahead:
            return False
        self._note_request(member)
        return time.monotonic() < self._ends_at

    def join(self, member: Member) -> p.Envelope | None:
        """Returns the envelope that made it leave, which has not been carried out, or None if none has been read."""
        member.streak, member.handed_back = 0, Future()
        with self._door:
            if not self._has_thread:
                try:
                    threading.Thread(target=self._run, name="replaydb-crowd", daemon=True).start()
                except RuntimeError:  # out of threads
                    return None
                self._has_thread = True
            self._joining.append(member)
        return member.handed_back.result()

    def _note_request(self, member: Member) -> None:
        if id(member) != self._latest:
            self._latest, self._ends_at = id(member), time.monotonic() + _GAP_SECONDS

    def _run(self) -> None:
        members: set[Member] = set()
        try:
            with selectors.DefaultSelector() as selector:
                while self._admit(selector, members) and time.monotonic() < self._ends_at:
                    self._serve_round(selector, members)
        except Exception as error:  # their clients connect again, and repeat what was not answered
            while members:
                members.pop().handed_back.set_exception(Broken(repr(error)))
        finally:
            with self._door:
                members.update(self._joining)
                self._joining, self._has_thread = [], False
            for member in members:
                member.handed_back.set_result(None)

    def _admit(self, selector: selectors.BaseSelector, members: set[Member]) -> bool:
        """Returns whether there are any members."""
        with self._door:
            joining, self._joining = self._joining, []
        members.update(joining)
        for member in joining:
            selector.register(member.channel.socket, selectors.EVENT_READ, member)
        return bool(members)

    def _serve_round(self, selector: selectors.BaseSelector, members: set[Member]) -> None:
        """Carry out every request that has come before answering any, so that one sync serves them all."""

        def leave(member: Member) -> Future[p.Envelope | None]:
            selector.unregister(member.channel.socket)
            members.remove(member)
            return member.handed_back

        begun: list[tuple[Member, Call | None, p.Reply]] = []
        for key, _ in selector.select(_POLL_SECONDS):
            member, channel = key.data, key.data.channel
            envelope = channel.receive(ENVELOPES) if channel.read_arrived() else None
            if envelope is not None and _can_share(envelope):
                self._note_request(member)
                call, reply = self._engine.begin(member.client, envelope, may_wait=False)
                if not isinstance(reply.result, p.Held):
                    begun.append((member, call, reply))
                    continue
            leave(member).set_result(envelope)
        begun.sort(key=lambda answer: answer[1] is not None and answer[1].needs_sync)  # the rest work meanwhile
        for member, call, reply in begun:
            self._engine.conclude(call, reply)
            if self._is_stopped():
                raise Broken("the server has stopped")
            try:
                member.channel.send(reply)
            except OSError as error:
                leave(member).set_exception(error)
        self._engine.do_chores()


def _can_share(envelope: p.Envelope) -> bool:
    return type(envelope.request) in (p.Claim, p.Take, p.Record) and not envelope.writes

"""A session's background thread. It sends what is waiting, keeps a lease alive, and closes a dropped session."""

import time
import weakref
from queue import Empty, SimpleQueue
from typing import Protocol

from replaydb._connection.link import Link
from replaydb._connection.outbox import Outbox
from replaydb._connection.shield import start_thread

SEND_DELAY = 0.05  # seconds that a write may wait for company


class Served(Protocol):
    def send_in_background(self, sender: "Sender") -> None: ...

    def finish_dropped(self) -> None: ...


class Sender:
    """It holds its session weakly, so that one that nobody uses any more can be noticed.

    `wake`, `adopt` and `stop` take no lock, and may be called from a signal handler or a finalizer.
    """

    def __init__(self, session: Served, outbox: Outbox, link: Link) -> None:
        self.asleep = False
        self.stopped = False
        self._session, self._outbox = weakref.ref(session), outbox
        self._link = link  # held here so that the collector does not close the sockets of a dropped session
        self._calls: SimpleQueue[Served | None] = SimpleQueue()

    def start(self) -> None:
        start_thread(self._run, "replaydb-sender")

    def wake(self) -> None:
        self.asleep = False
        self._calls.put(None)

    def adopt(self, dropped: Served) -> None:
        self._calls.put(dropped)

    def stop(self) -> None:
        self.stopped = True
        self.wake()

    def _run(self) -> None:
        """It keeps asking until the writes are committed, since that is how it learns of the owner's death."""
        while not self.stopped:
            if dropped := self._sleep():
                dropped.finish_dropped()
                return
            if self._link.lease or self._outbox.uncommitted:
                time.sleep(SEND_DELAY)
                self._send()

    def _sleep(self) -> Served | None:
        self.asleep = True
        lease = self._link.lease
        try:
            return self._calls.get(not self._outbox.uncommitted, min(lease / 4, 15) if lease else 0.5)
        except Empty:
            return None
        finally:
            self.asleep = False

    def _send(self) -> None:
        if session := self._session():
            session.send_in_background(self)

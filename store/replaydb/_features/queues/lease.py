"""Lease: rows that one consumer has taken, until it is done with them."""

from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from replaydb._client.batch import Batch
from replaydb._core.errors import ClaimLost, Error, InvalidType
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._features.queues import messages as m
from replaydb._transport.interface import Connection


class Lease:
    """Rows that one consumer holds, and nobody else can take, until the lease ends or is dropped, or its process ends.

    Get one from `Buffer.take`. As a context manager, it gives the rows back on the way out unless `done` was called.

    >>> queue = db.buffer("rollouts")
    >>> ids = queue.extend({"x": [1, 2, 3]})
    >>> with queue.take(2) as lease:
    ...     lease.batch["x"]
    array([1, 2])

    Attributes:
        batch: The rows, oldest group first.
    """

    def __init__(self, connection: Connection, name: str, token: str, batch: Batch) -> None:
        self.batch = batch
        self._connection, self._name, self._token = connection, name, token
        self._client = connection.client
        self._ended = False

    def done(self, *, state: Fields = None) -> None:
        """Remove the rows and set the entries of `db.state` in the dict `state`, in one commit that it waits for.

        So after any crash, either the rows are gone and the state says so, or they are served again and it does not.

        >>> queue = db.buffer("rollouts")
        >>> ids = queue.extend({"x": [1, 2, 3]})
        >>> queue.take(2).done(state={"step": 1})
        >>> len(queue), db.state["step"]
        (1, 1)

        Raises:
            ClaimLost: If the lease had ended, so that others may have taken the rows. Nothing is changed.
            InvalidInput: If the state cannot be stored. The lease is still held.
        """
        request = m.FinishLease(self._token, encoded_state(state))
        if self._ended or self._client != self._connection.client:
            raise ClaimLost("This lease has already ended, or belongs to another process. Take the rows again.")
        try:
            finished = self._connection.call(request)
            self._ended = True
        except BaseException:
            self._end()  # it does nothing if the request was carried out
            raise
        if not finished:
            raise ClaimLost(
                f"The lease on {self._name!r} had ended: its holder was silent for too long, or the buffer was "
                "dropped or restored. No row was removed, and the state was not saved."
            )

    def release(self) -> None:
        """Give the rows back, to be taken again in their turn. It does nothing if the lease has ended."""
        if not self._ended and self._client == self._connection.client:
            self._end()
            self._connection.push()

    def _end(self) -> None:
        end_lease(self._connection, self._name, self._token)
        self._ended = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with suppress(*[Error] * (error is not None)):  # the caller's own exception matters more
            self.release()

    def __del__(self) -> None:
        """The collector may run in any thread and under any lock, so this only leaves a write for the sender."""
        if not self._ended and self._client == self._connection.client:
            self._end()

    def __reduce__(self) -> Any:
        raise InvalidType("A lease belongs to the process that took it. Send lease.batch, and finish the lease here.")

    def __repr__(self) -> str:
        return f"<Lease of {len(self.batch):,} rows of {self._name!r}>"


def end_lease(connection: Connection, name: str, token: str) -> None:
    """Whether or not it was ever granted. Wherever Ctrl-C strikes this must follow, for nobody else would end it."""
    with suppress(Error):
        connection.submit(m.EndLease(name, token))

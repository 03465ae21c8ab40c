"""Lease: rows that one consumer has taken, until it is done with them."""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, Self

import numpy as np

from replaydb._client.batch import Batch
from replaydb._client.collection import Collection
from replaydb._client.waiting import DEFAULT_TIMEOUT, off_loop, wait_for, wait_for_async
from replaydb._core import arguments
from replaydb._core.arrays import Array
from replaydb._core.errors import ClaimLost, Error, InvalidInput, InvalidType, NotFound, Timeout
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._features.queues import messages as m
from replaydb._features.queues.destination import destination
from replaydb._kernel.protocol import Held
from replaydb._transport.interface import Connection

_MOST_PARTS = 2**16
_MOST_COMPARED = 1024  # of the groups of two parts, in search of a swap


class Lease:
    """Rows that one consumer holds, and nobody else can take, until the lease ends or is dropped, or its process ends.

    Get one from `Buffer.take`. In a `with` or `async with` block, it gives the rows back on the way out unless `done`
    was called.

    >>> queue = db.buffer("rollouts")
    >>> ids = queue.extend({"x": [1, 2, 3]})
    >>> with queue.take(2) as lease:
    ...     lease.batch["x"]
    array([1, 2])

    Attributes:
        batch: The rows, oldest group first.
        dropped: How many groups `take` dropped on the way.
    """

    def __init__(self, buffer: Collection, token: str, batch: Batch, dropped: int) -> None:
        self.batch, self.dropped = batch, dropped
        self._buffer, self._connection, self._token = buffer, buffer._connection, token
        self._ids = batch.ids.copy()  # the batch's arrays are the caller's to change
        self._client = self._connection.client
        self._give_back = partial(_give_back, self._connection, self._client, buffer.name, token)
        # Python drops a Ctrl-C that comes during __del__, so a finished lease must have nothing to run.
        self._if_dropped = weakref.finalize(self, self._give_back)
        self._if_dropped.atexit = False

    def split(self, n: int, *, by: str | tuple[str, ...] | None = None) -> list[Array]:
        """Deal the groups out to `n` ranks, whole and about evenly, and return each rank's ids for `Buffer.get`.

        >>> queue = db.buffer("rollouts")
        >>> for texts in (["aaaa", "aaaa"], ["bbb"], ["cc", "ccc"]):
        ...     ids = queue.add_group({"text": texts})
        >>> [queue.get(ids)["text"].tolist() for ids in queue.take(3).split(2, by="text")]
        [['aaaa', 'aaaa'], ['bbb', 'cc', 'ccc']]

        Args:
            n: The number of parts. One is empty only if there are fewer groups.
            by: The field whose total length is balanced, or whose sum if it is a number. By default, rows are counted.

        Raises:
            NotFound: If the rows have no such field.
        """
        n, batch = arguments.whole("n", n, 1, _MOST_PARTS), self.batch
        _, group = np.unique(self._ids if batch.groups is None else batch.groups, return_inverse=True)
        parts = _dealt(np.bincount(group, None if by is None else _lengths(batch, by)), n)[group]
        order = parts.argsort(kind="stable")
        return np.split(self._ids[order], parts[order].searchsorted(np.arange(1, n)))

    def done(
        self, *, into: Collection | None = None, fields: Mapping[str, Any] | None = None, state: Fields = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:  # fmt: skip
        """Remove the rows or move them on, and set entries of `db.state`, in one commit that it waits for.

        So after any crash, either the rows are gone and the state says so, or they are served again and it does not.

        >>> queue, archive = db.buffer("rollouts"), db.buffer("archive")
        >>> ids = queue.extend({"x": [1, 2, 3]})
        >>> queue.take(2).done(into=archive, fields={"step": 1}, state={"step": 1})
        >>> len(queue), archive.to_dict(), db.state["step"]
        (1, {'x': array([1, 2]), 'step': array([1, 1])}, 1)

        Args:
            into: Another buffer of this store, to which the rows move with their ids and groups.
            fields: Fields to add or replace on the way, each with a value for every row of `batch`, or one for all.
                None leaves a field behind.
            state: Entries of `db.state` to set.
            timeout: The seconds to wait for room, if `into` never evicts.

        Raises:
            ClaimLost: If the lease had ended, so that others may have taken the rows. Nothing is changed.
            InvalidInput: If a value does not fit, or the state cannot be stored. The lease is still held.
            Timeout: If there is no room in time. The lease is still held.
        """
        wait_for(self._buffer.name, timeout, self._finishing(into, fields, state))

    async def done_async(
        self, *, into: Collection | None = None, fields: Mapping[str, Any] | None = None, state: Fields = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:  # fmt: skip
        """`done` for an asyncio task, with the same `into`, `fields`, `state` and `timeout`.

        If it is cancelled, either it has happened or the lease is still held.
        """
        attempt = await off_loop(self._connection, self._finishing, into, fields, state)
        await wait_for_async(self._connection, self._buffer.name, timeout, attempt, ("done", into and into.name))

    def _finishing(
        self, into: Collection | None, fields: Mapping[str, Any] | None, state: Fields
    ) -> Callable[[float], Held | None]:
        values = encoded_state(state)
        if not self._is_held:
            raise ClaimLost("This lease has already ended, or belongs to another process. Take the rows again.")
        target = destination(self._buffer, into, fields, self._ids)

        def attempt(left: float) -> Held | None:
            try:
                answer = self._connection.call(m.FinishLease(target, values, left, self._token))
                if not isinstance(answer, Held):
                    self._if_dropped.detach()
            except (InvalidInput, NotFound):
                raise
            except BaseException as error:
                self._end()  # it does nothing if the request was carried out
                if isinstance(error, Timeout):
                    raise Timeout(str(error)) from None  # of a kind that no wait repeats
                raise
            if answer == 0:
                raise ClaimLost(
                    f"The lease on {self._buffer.name!r} had ended: its holder was silent for too long, or the buffer "
                    "was dropped, restored or rewound. No row was removed, and the state was not saved."
                )
            return answer if isinstance(answer, Held) else None

        return attempt

    def release(self) -> None:
        """Give the rows back, to be taken again in their turn. It does nothing if the lease has ended."""
        if self._is_held:
            self._end()
            self._connection.push()

    @property
    def _is_held(self) -> bool:
        return self._if_dropped.alive and self._client == self._connection.client

    def _end(self) -> None:
        self._give_back()
        self._if_dropped.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with suppress(*[Error] * (error is not None)):  # the caller's own exception matters more
            self.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._is_held:
            await off_loop(self._connection, self.__exit__, kind, error, trace)

    def __reduce__(self) -> Any:
        raise InvalidType(
            "A lease belongs to the process that took it. Send lease.batch or the ids of lease.split, and finish the "
            "lease here."
        )

    def __repr__(self) -> str:
        return f"<Lease of {len(self.batch):,} rows of {self._buffer.name!r}>"


def _give_back(connection: Connection, client: str, name: str, token: str) -> None:
    """The collector may run in any thread and under any lock, so this only leaves a write for the sender."""
    if client == connection.client:  # and not in a forked child
        end_lease(connection, name, token)


def end_lease(connection: Connection, name: str, token: str) -> None:
    """Whether or not it was ever granted. Wherever Ctrl-C strikes this must follow, for nobody else would end it."""
    with suppress(Error):
        connection.submit(m.EndLease(name, token))


def _lengths(batch: Batch, name: str | tuple[str, ...]) -> Array:
    values, present = batch._one_column("by", name)
    if values.dtype == object:
        return np.array(
            [len(v) if held and hasattr(v, "__len__") else 0 for v, held in zip(values, present, strict=True)]
        )
    lengths = np.where(present, values.shape[1] if values.ndim > 1 else values, 0).astype(np.float64)
    if not (np.isfinite(lengths) & (lengths >= 0)).all():
        raise InvalidInput(f"by={name!r} is a number, so it must be finite and at least 0 in every row.")
    return lengths


def _dealt(weights: Array, count: int) -> Array:
    """The part of each weight. The largest goes first, each to the lightest part, and then swaps even them out."""
    parts, heap = np.zeros(len(weights), np.int64), [(0.0, 0, part) for part in range(count)]
    for at in (-weights).argsort(kind="stable").tolist():
        load, members, parts[at] = heap[0]
        heapq.heapreplace(heap, (load + weights[at], members + 1, heap[0][2]))
    for _ in range(4 * count if len(weights) > count else 0):
        if not _lighten_heaviest(weights, parts, np.bincount(parts, weights, count)):
            break
    return parts


def _lighten_heaviest(weights: Array, parts: Array, loads: Array) -> bool:
    """By the best swap of one of its weights for one of another part. The slowest rank sets the pace of a step."""
    is_heavy = parts == loads.argmax()
    mine, others = np.flatnonzero(is_heavy)[:_MOST_COMPARED], np.flatnonzero(~is_heavy)[:_MOST_COMPARED]
    shifts = weights[mine, None] - weights[others]
    gains = np.minimum(shifts, loads.max() - loads[parts[others]] - shifts)
    if gains.max(initial=0) <= 0:
        return False
    one, other = np.unravel_index(gains.argmax(), gains.shape)
    pair = np.array([mine[one], others[other]])
    parts[pair] = parts[pair[::-1]]
    return True

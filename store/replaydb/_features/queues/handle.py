"""What makes a buffer a queue: adding groups, taking them, and moving them on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from replaydb._client.batch import Batch, with_gaps
from replaydb._client.collection import Collection
from replaydb._client.editing import Editable
from replaydb._client.params import Params, filter_of
from replaydb._client.waiting import DEFAULT_TIMEOUT, off_loop, wait_for, wait_for_async
from replaydb._core import arguments
from replaydb._core.arrays import Array, from_bytes
from replaydb._core.errors import Error, InvalidInput
from replaydb._core.priorities import checked_priorities
from replaydb._core.rows import packing
from replaydb._core.rows.fields import Spec, stretched
from replaydb._core.rows.layout import Packed, Rows
from replaydb._core.settings import missing_key
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._features.queues import messages as m
from replaydb._features.queues.destination import destination
from replaydb._features.queues.lease import Lease, end_lease
from replaydb._kernel import protocol as p
from replaydb._kernel.protocol.base import new_token

Columns = Mapping[str, Any] | Batch
Attempt = Callable[[float], p.Held | None]  # it is given the seconds that it may wait


class Consumable(Editable):
    """The part of a buffer that serves as a queue."""

    def add_group(
        self, columns: Columns, *, priorities: ArrayLike | None = None, timeout: float | None = DEFAULT_TIMEOUT,
        state: Fields = None,
    ) -> Array:  # fmt: skip
        """Add the rows of one complete group, of any size, and return their ids once they are committed.

        The group is taken, sampled, evicted and deleted whole. It needs no `group_by`.

        >>> queue = db.buffer("rollouts", evict="none", capacity=1000)
        >>> ids = queue.add_group({"answer": ["4", "5", "4"], "reward": [1.0, 0.0, 1.0]}, state={"cursor": 1})
        >>> len(queue.take(1).batch)
        3

        Args:
            columns, priorities: As in `extend`.
            timeout: The seconds to wait for a rate limit, or for room under evict="none".
            state: Entries of `db.state` to set in the same commit, such as the place in the prompts.

        Raises:
            InvalidInput: If a value does not fit its field, or the group is empty or larger than the buffer's limit.
            Timeout: If the wait takes too long. Neither the group nor the state is stored.
        """
        with self._leasing() as token:
            ids, admit, request = self._group(columns, priorities, state, token)
            wait_for(self.name, timeout, admit)
            self._connection.call(request)
        return ids

    async def add_group_async(
        self, columns: Columns, *, priorities: ArrayLike | None = None, timeout: float | None = DEFAULT_TIMEOUT,
        state: Fields = None,
    ) -> Array:  # fmt: skip
        """`add_group` for an asyncio task, with the same `columns`, `priorities`, `timeout` and `state`.

        It holds no thread while it waits. If it is cancelled, the group and the state are both stored or both not.
        """
        connection = self._connection
        with self._leasing() as token:
            ids, admit, request = await off_loop(connection, self._group, columns, priorities, state, token)
            await wait_for_async(connection, self.name, timeout, admit, "room")
            await off_loop(connection, connection.call, request)
        return ids

    def _group(
        self, columns: Columns, priorities: ArrayLike | None, state: Fields, token: str
    ) -> tuple[Array, Attempt, p.Request[None]]:
        self._check_writable()
        values = None if state is None else encoded_state(state)
        if not len(rows := self._rows(columns, _learn_group)):
            raise InvalidInput("A group needs at least one row, and columns has none.")
        given = None if priorities is None else checked_priorities(priorities, len(rows)).tobytes()
        packed, has_room = rows.pack(), self._reserves_room
        request = m.AddGroup(self.name, packed, given, token if has_room else None)
        admit = self._admission(packed, token if has_room else None)
        return rows.ids, admit, request if values is None else p.WithState(request, values)

    def _rows(
        self, columns: Columns, learn: Callable[[packing.Values], Iterable[Spec]] = packing.learn_columns
    ) -> Rows:
        encoder = self._encoder.current()
        given = packing.values_of("columns", with_gaps(columns), encoder.json_paths)
        values, count = packing.columns_of(encoder.chosen(given))
        if not count:
            return Rows.blank(encoder.packer.layout, np.zeros(0, np.int64))
        if (key := encoder.settings.group_by) is not None and packing.has_gaps(values.get((key,))):
            raise missing_key(encoder.settings)
        rows = encoder.columns(values, count, learn)
        first = self._connection.take_ids(count)
        rows.ids = np.arange(first, first + count)
        return rows

    @property
    def _reserves_room(self) -> bool:
        settings = self._encoder.settings
        return settings.evict == "none" and bool(settings.budget or settings.capacity)

    def _admission(self, rows: Packed, token: str | None) -> Attempt:
        """For room, which is kept under the token, and then for the rate limit, where they apply."""
        call, is_limited = self._connection.call, self._encoder.settings.samples_per_insert
        nbytes = int(Rows.unpack(rows).variable_bytes().sum()) if token else 0

        def attempt(left: float) -> p.Held | None:
            held = call(m.LeaseRoom(self.name, token, len(rows), nbytes, left)) if token else None
            return held or (call(p.Admit(self.name, len(rows), left)) if is_limited else None)

        return attempt

    @contextmanager
    def _leasing(self) -> Iterator[str]:
        """A token, whose lease ends if the block fails."""
        token = new_token()
        try:
            yield token
        except BaseException:
            end_lease(self._connection, self.name, token)
            raise

    def take(
        self, n: int = 1, *, require: Iterable[str] = (), where: str | None = None, having: str | None = None,
        params: Params = None, drop: bool | Collection = False, fields: Mapping[str, Any] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Lease:  # fmt: skip
        """Lease the `n` oldest complete groups that nobody else holds, waiting until there are that many.

        A row that was added in no group is one by itself. If this process dies, the groups are served again.

        >>> queue = db.buffer("rollouts")
        >>> for rewards in ([1.0, 1.0], [0.0, None], [0.0, 1.0]):
        ...     ids = queue.add_group({"reward": rewards})
        >>> with queue.take(1, require=["reward"], having="min(reward) < max(reward)", drop=True) as lease:
        ...     print(lease.batch["reward"], lease.dropped)
        ...     lease.done(state={"step": 1})
        [0. 1.] 1

        Args:
            require: Fields that every row of a group must have, such as a reward that `update` gives later.
            where: A SQL condition that every row of a group must meet.
            having: A SQL condition on aggregates of a group's rows.
            params: The values of the `?` in `where` and then in `having`.
            drop: Whether to delete the groups that have what is required and fail `where` or `having`, which would
                otherwise stay. Given a buffer, they move there, with the condition that failed in the field "reason".
            fields: More fields for the rows that `drop` moves, each with one value for all.
            timeout: The seconds to wait.

        Raises:
            Timeout: If there are fewer than `n` such groups after `timeout` seconds. None is taken.
        """
        with self._leasing() as token:
            return wait_for(self.name, timeout, self._taking(token, n, require, where, having, params, drop, fields))

    async def take_async(
        self, n: int = 1, *, require: Iterable[str] = (), where: str | None = None, having: str | None = None,
        params: Params = None, drop: bool | Collection = False, fields: Mapping[str, Any] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Lease:  # fmt: skip
        """`take` for an asyncio task, which holds no thread while it waits, and no rows once it has been cancelled.

        `n`, `require`, `where`, `having`, `params`, `drop`, `fields` and `timeout` are the same.
        """
        import asyncio

        connection = self._connection
        try:
            with self._leasing() as token:
                options = (n, require, where, having, params, drop, fields)
                attempt = await off_loop(connection, self._taking, token, *options)
                return await wait_for_async(connection, self.name, timeout, attempt, repr(options))
        except asyncio.CancelledError:
            with suppress(Error):
                await off_loop(connection, connection.push)  # so that other processes can take the rows at once
            raise

    def _taking(
        self, token: str, n: int, require: Iterable[str], where: str | None, having: str | None, params: Params,
        drop: bool | Collection, fields: Mapping[str, Any] | None,
    ) -> Callable[[float], Lease | p.Held]:  # fmt: skip
        count, filter = arguments.whole("n", n, 1, p.MAX_DRAWS), filter_of(where, params, having)
        names = list(arguments.field_names("require", require))
        into = destination(self, None if isinstance(drop, bool) else drop, fields, None, "drop")
        if drop and filter is None:
            raise InvalidInput("drop= drops the groups that fail where= or having=, so it needs one of them.")
        dropped = 0

        def attempt(left: float) -> Lease | p.Held:
            nonlocal dropped
            request = m.LeaseRows(self.name, token, count, names, filter, left, m.Dropping(into) if drop else None)
            while isinstance(answer := self._connection.call(request), m.Dropped):
                dropped += answer.groups
                request.wait, request.drop = 0, None  # or a stream of failing groups could keep it from ever taking
            if isinstance(answer, p.Held):
                return p.Held(answer.reason + f". It has dropped {dropped:,} that failed" * bool(dropped))
            return Lease(self, token, self._batch(answer), dropped)

        return attempt

    def delete(
        self, ids: ArrayLike | None = None, *, where: str | None = None, having: str | None = None,
        params: Params = None, into: Collection | None = None, fields: Mapping[str, Any] | None = None,
        state: Fields = None, timeout: float | None = DEFAULT_TIMEOUT,
    ) -> int:  # fmt: skip
        """Remove rows for good or move them to another buffer, and return how many. A row takes its group with it.

        >>> queue, archive = db.buffer("rollouts"), db.buffer("archive")
        >>> ids = queue.extend({"version": [1, 2, 3]})
        >>> queue.delete(where="version < ?", params=[3], into=archive, fields={"reason": "stale"})
        2

        Args:
            ids: Rows' ids. Those that are not held are skipped.
            where: Instead of `ids`, a SQL condition. It is evaluated once, before anything is removed.
            having: A SQL condition on aggregates, which a group must meet too. Unfinished groups never do.
            params: The values of the `?` in `where` and then in `having`.
            into: Another buffer of this store, to which the rows move in the same commit. Groups that are leased
                then stay, unless they are named by `ids`.
            fields: Fields to add or replace on the way, each with one value for all, or with one for each of `ids`.
            state: Entries of `db.state` to set in the same commit.
            timeout: The seconds to wait for room, if `into` never evicts.

        Raises:
            InvalidInput: Unless either `ids` or a condition is given, or if a value does not fit `into`.
            Timeout: If there is no room in time. Nothing is changed.
        """
        if having is None and into is None and fields is None:
            return super().delete(ids, where=where, params=params, state=state)
        self._check_writable()
        if (ids is None) == ((filter := filter_of(where, params, having)) is None):
            raise InvalidInput("delete takes either ids, or where= or having= with their params.")
        named = None if ids is None else np.atleast_1d(arguments.id_array(ids, any_shape=True))
        target, values = destination(self, into, fields, named), encoded_state(state)
        doomed = self._connection.call(p.ListIds(self.name, filter)) if named is None else named.tobytes()
        if target is None:
            return super().delete(from_bytes(doomed, "int64"), state=state)
        call = self._connection.call
        return wait_for(
            self.name, timeout, lambda left: call(m.MoveRows(target, values, left, self.name, doomed, named is None))
        )


def _learn_group(columns: packing.Values) -> Iterable[Spec]:
    """Answers differ in length, so a new field whose arrays do is one of varying length."""
    rows = ({path: [value]} for path, values in columns.items() if isinstance(values, list | tuple) for value in values)
    return stretched(tuple(packing.learn_columns(columns)), (s for row in rows for s in packing.learn_columns(row)))

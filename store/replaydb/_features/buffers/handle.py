"""Buffer: rows of named fields under a budget."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from replaydb._client.batch import Batch, with_gaps
from replaydb._client.params import Params, filter_of
from replaydb._client.waiting import DEFAULT_TIMEOUT, wait_for
from replaydb._core import arguments
from replaydb._core.arguments import Rng
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.priorities import checked_priorities
from replaydb._core.rows import packing
from replaydb._core.rows.layout import Packed
from replaydb._core.settings import missing_key
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._features.buffers import messages as m
from replaydb._features.embeddings.handle import Similar
from replaydb._features.queues import messages as queue_messages
from replaydb._features.queues.handle import Columns, Consumable
from replaydb._features.queues.lease import end_lease
from replaydb._kernel import protocol as p
from replaydb._kernel.protocol.base import new_token


class Buffer(Similar, Consumable):
    """Rows of named fields, held within a budget in bytes or a capacity in rows. Get one from `Store.buffer`.

    `len` counts its rows, and iterating gives each as a dict. Threads may share it, and it may be pickled.

    >>> steps = db.buffer("steps", capacity=100, evict="fifo")
    >>> ids = steps.extend({"obs": np.zeros((150, 4), "float32"), "reward": np.ones(150)})
    >>> len(steps), steps.sample(32)["obs"].shape
    (100, (32, 4))
    """

    def add(
        self, row: Mapping[str, Any], *, priority: float | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> int:
        """Add one row and return its id. It commits within a second, or at the next `flush`.

        >>> steps = db.buffer("steps")
        >>> row_id = steps.add({"obs": np.zeros(4), "reward": 1.0, "messages": [{"role": "user"}]})

        Args:
            row: A dict of numbers, arrays, text, bytes, JSON values and dicts of these. None means absent.
                The values are copied.
            priority: The row's priority, by default the highest so far.
            timeout: The seconds to wait for a rate limit, or for room under evict="none".

        Raises:
            InvalidInput: If a value does not fit its field, the row alone is over the budget, or the buffer is
                full and would rank its rows by a field that none has had.
            Timeout: If the wait takes too long. The row is not added.
        """
        priorities = None if priority is None else checked_priorities(priority, 1).tobytes()
        connection, encoder = self._connection, self._encoder.current()
        packer, settings = encoder.packer, encoder.settings
        layout = packer.layout
        blobs: list[list[bytes]] = []
        plain = settings.embedding is None and (settings.budget is None or layout.most_bytes <= settings.budget)
        if not plain or (record := packer.pack_plain(row)) is None:
            if not (values := encoder.chosen(packing.values_of("row", row, layout.json_paths))):
                raise InvalidInput(f"The row has no value for any field that {self.name!r} keeps.")
            if settings.group_by is not None and (settings.group_by,) not in values:
                raise missing_key(settings)
            layout, record, blobs = encoder.row(values)
        row_id = connection.take_ids(1)
        if settings.samples_per_insert or settings.evict == "none" or encoder.may_refuse:
            self._write(Packed(layout.key, row_id.to_bytes(8, "little"), record, blobs), priorities, timeout)
        else:
            connection.stage(self.name, layout.key, row_id.to_bytes(8, "little"), record, blobs, None, priorities)
        return row_id

    def extend(
        self, columns: Columns, *, priorities: ArrayLike | None = None, timeout: float | None = DEFAULT_TIMEOUT,
        state: Fields = None,
    ) -> Array:  # fmt: skip
        """Add many rows, all of them or none, and return their ids. Its errors are those of `add`.

        >>> steps = db.buffer("steps")
        >>> len(steps.extend({"obs": np.zeros((3, 4)), "reward": [1.0, None, 0.5]}))
        3

        Args:
            columns: A Batch, or a dict of arrays or lists of equal length. A None in a list, or a masked row of a
                masked array, is absent.
            priorities: A priority for each row, or one for all. By default, the highest so far.
            timeout: The seconds to wait for a rate limit, or for room under evict="none".
            state: Entries of `db.state` to set in the same commit, which the call then waits for.
        """
        values = None if state is None else encoded_state(state)
        rows = self._rows(columns)
        given = None if priorities is None else checked_priorities(priorities, len(rows)).tobytes()
        if len(rows):
            self._write(rows.pack(), given, timeout, values)
        elif values:
            self._connection.call(p.SetState(p.USER_STATE, values))
        return rows.ids

    def _write(
        self,
        rows: Packed,
        priorities: bytes | None,
        timeout: float | None,
        state: dict[str, bytes | None] | None = None,
    ) -> None:
        """Wait for room and for the rate limit, where they apply. Others wait for these rows, so they go at once."""
        connection, settings = self._connection, self._encoder.settings
        token = new_token() if self._reserves_room else None
        try:
            if token or settings.samples_per_insert:
                wait_for(self.name, timeout, self._admission(rows, token))
            if state is None:
                connection.stage(self.name, rows.layout, rows.ids, rows.records, rows.blobs, None, priorities)
            else:
                connection.call(p.WithState(p.Append(self.name, rows, [len(rows)], priorities=priorities), state))
            if self._encoder.may_refuse:
                connection.flush()  # which raises now, and not in some later call
                self._encoder.refresh()
            if token:
                end_lease(connection, self.name, token)
        except BaseException:  # not `finally`, which Ctrl-C could cut short
            if token:
                end_lease(connection, self.name, token)
            raise
        if token or settings.samples_per_insert:
            connection.push()

    def sample(
        self, n: int, rng: Rng = None, prioritized: bool = False, beta: float = 0.4, *, replace: bool = True,
        where: str | None = None, params: Params = None, timeout: float | None = DEFAULT_TIMEOUT, groups: bool = False,
        weight: str | None = None, having: str | None = None,
    ) -> Batch:  # fmt: skip
        """Draw `n` rows at random, and return them with the chance of each draw.

        >>> steps = db.buffer("steps")
        >>> ids = steps.extend({"x": [1, 2, 3]})
        >>> steps.sample(4, where="x > ?", params=[2])["x"]
        array([3, 3, 3, 3])

        Args:
            rng: A seed or a numpy Generator.
            prioritized: Whether to draw in proportion to priority ** alpha. Otherwise draws are uniform.
            beta: The exponent of `batch.weights`, which correct the bias of a prioritized draw.
            replace: Whether a row may be drawn twice. If not, the batch has fewer rows when there are not enough.
            where: A SQL condition that the rows must meet.
            weight: A SQL expression in proportion to which rows are drawn. Where it is 0, NULL or NaN, none is.
            having: A SQL condition on aggregates of a group's rows. Only complete groups that meet it are drawn from.
            params: The values of the `?` in `weight`, then in `where`, and then in `having`.
            groups: Whether to draw `n` complete groups whose rows all meet `where`, each one's rows together.
            timeout: The seconds to wait for the setting `min_size` and for a rate limit.

        Raises:
            Empty: If there is no row to draw.
            Timeout: If the wait takes too long.
        """
        if having is None and (groups is False or not arguments.flag("groups", groups)):
            return super().sample(
                n, rng, prioritized, beta, replace=replace, where=where, params=params, timeout=timeout, weight=weight
            )
        if weight is not None:
            raise InvalidInput("weight= draws single rows, so it cannot be given with groups=True or having=.")
        request = self._sample_request(n, rng, prioritized, beta, replace, None, None)
        request.filter = filter_of(where, params, having)
        request.shape = queue_messages.Groups() if arguments.flag("groups", groups) else None
        return self._batch(self._draw(request, timeout))

    def __call__(self, columns: Columns | None = None, /, **named: Any) -> Array:
        """Call `extend` with a dict of `columns` and those that are `named`, as an after-step callback does."""
        return self.extend({**(with_gaps(columns) if columns is not None else {}), **named})

    def pin(self, ids: ArrayLike) -> int:
        """Keep the rows with these `ids` from eviction until `unpin`, and return how many were not pinned before.

        They count against the limits, and `delete` and `clear` still remove them. It returns after its commit.

        >>> steps = db.buffer("steps", capacity=2, evict="fifo")
        >>> steps.pin(steps.add({"x": 0}))
        1
        >>> ids = steps.extend({"x": [1, 2, 3]})
        >>> steps.to_dict()["x"]
        array([0, 3])

        Raises:
            NotFound: If a row is not held. None is pinned.
            InvalidInput: If the pins would not fit the limits, or the buffer has groups.
        """
        return self._connection.call(m.Pin(self.name, arguments.id_array(ids, any_shape=True).tobytes()))

    def unpin(self, ids: ArrayLike) -> int:
        """Let the rows with these `ids` be evicted again, and return how many were pinned.

        >>> steps = db.buffer("steps")
        >>> steps.unpin(steps.add({"x": 0}))
        0
        """
        return self._connection.call(m.Pin(self.name, arguments.id_array(ids, any_shape=True).tobytes(), pinned=False))

    def stage(self, columns: Columns, pool: str = "new", *, state: Fields = None) -> Array:
        """Add `columns` as `extend` does, but keep the rows unseen in the named `pool` until `refresh`.

        Staged rows are durable and count against the budget. None is dropped unless `pool_capacity` is set.
        `state` is as in `extend`.

        >>> memory = db.buffer("memory")
        >>> ids = memory.stage({"x": [1, 2]})
        >>> len(memory), memory.refresh(), len(memory)
        (0, 2, 2)
        """
        pool, rows = arguments.label("pool", pool), self._rows(columns)
        write = p.Append(self.name, rows.pack(), [len(rows)], pool)
        if state is not None:
            self._connection.call(p.WithState(write, encoded_state(state)))
        elif len(rows):
            self._connection.apply(write)
        return rows.ids

    def refresh(self, *, state: Fields = None) -> int:
        """Publish every row of `stage` in one transaction, and return how many.

        The pool "reinforce" goes first, and the pool "new" last. `state` is as in `extend`.
        """
        return self._connection.call(p.WithState.around(m.Refresh(self.name), state))

"""What Buffer, Search and Episodes have in common."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

from replaydb._client import display
from replaydb._client.batch import Batch
from replaydb._client.encoder import Encoder
from replaydb._client.params import Params, filter_of
from replaydb._client.waiting import DEFAULT_TIMEOUT, wait_for
from replaydb._core import arguments
from replaydb._core.arguments import Rng
from replaydb._core.arrays import Array, from_bytes
from replaydb._core.errors import InvalidInput
from replaydb._core.html_tables import html_table
from replaydb._core.priorities import priorities_for
from replaydb._core.rows.fields import Field, nest
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import unseen
from replaydb._core.sql_text import quote, view_name
from replaydb._kernel import protocol as p
from replaydb._kernel.selectors import Prioritized, Uniform
from replaydb._transport import process_hooks
from replaydb._transport.interface import Address, Connection

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_PREFETCH_ROWS = 2**14


class Collection:
    """A named set of rows in a store. Handles may be shared by threads, pickled, and inherited by a fork."""

    def __init__(self, connection: Connection, name: str, description: p.Description | None) -> None:
        self.name = name
        self._connection = connection
        self._encoder = Encoder(connection, name, description)

    def __reduce__(self) -> tuple[Any, ...]:
        self._connection.push()  # whoever receives the handle should see what was written through it
        return self._restore, (self._connection.address, self.name)

    @classmethod
    def _restore(cls, address: Address, name: str) -> Self:
        return cls(process_hooks.connection_for(address), name, None)

    def stats(self) -> p.Stats:
        """The collection's totals, as of now.

        >>> db.buffer("steps", capacity=10).stats().capacity
        10
        """
        return self._connection.call(p.GetStats(self.name))

    def __len__(self) -> int:
        return self.stats().rows

    def __bool__(self) -> bool:
        return True  # `if buffer:` asks whether there is one, not whether it has rows

    @property
    def fields(self) -> dict[str, Any]:
        """The fields so far, in the form that the setting `fields` takes.

        >>> db.buffer("steps", fields={"obs": ("float32", (4,))}).fields
        {'obs': Field(dtype='float32', shape=(4,), compress=False)}
        """
        self._encoder.refresh()
        python_types = {"text": str, "bytes": bytes}
        return nest(
            (spec.path, Field(python_types.get(spec.dtype, spec.dtype), spec.shape, spec.compress))
            for spec in self._encoder.shown_fields
        )

    @property
    def sql_name(self) -> str:
        """Its name in SQL, which has a suffix if another collection's name differs from it only in case."""
        return self._encoder.current().description.sql_name

    def flush(self) -> None:
        """Return once everything written through this store is committed. It is the same as `Store.flush`."""
        self._connection.flush()

    def clear(self) -> None:
        """Delete every row. Settings, fields, a search's history and the record of episodes and evictions stay.

        >>> steps = db.buffer("steps")
        >>> ids = steps.extend({"x": [1, 2]})
        >>> steps.clear()
        >>> len(steps)
        0
        """
        self._connection.call(p.Clear(self.name))

    def ids(self, where: str | None = None, params: Params = None) -> Array:
        """The ids of the rows held now, in order of arrival, or of those that meet the SQL condition `where`.

        `params` fills the condition's `?` or `$name`. A wrong condition raises QueryFailed, here as in every call.

        >>> steps = db.buffer("steps")
        >>> ids = steps.extend({"x": [1, 2, 3]})
        >>> len(steps.ids("x > ?", [1]))
        2
        """
        return from_bytes(self._connection.call(p.ListIds(self.name, filter_of(where, params))), "int64").copy()

    def get(self, ids: ArrayLike, *, skip_missing: bool = False) -> Batch:
        """The rows with these `ids`, in the order asked.

        >>> steps = db.buffer("steps")
        >>> ids = steps.extend({"x": [1, 2, 3]})
        >>> steps.get(ids[::-1])["x"]
        array([3, 2, 1])

        Raises:
            NotFound: If an id is not held, unless `skip_missing` is set.
        """
        request = p.Get(self.name, arguments.id_array(ids).tobytes(), bool(skip_missing))
        return self._batch(self._connection.call(request))

    def batches(self, n: int, rng: Rng = None, *, where: str | None = None, params: Params = None) -> Iterator[Batch]:
        """Make one shuffled pass over the rows held now. Rows that are evicted meanwhile are skipped.

        >>> steps = db.buffer("steps")
        >>> ids = steps.extend({"x": range(5)})
        >>> [len(batch) for batch in steps.batches(2, rng=0)]
        [2, 2, 1]

        Args:
            n: The number of rows in a batch.
            rng: A seed or a numpy Generator.
            where, params: A SQL condition that the rows must meet.
        """
        n = arguments.whole("n", n, 1)
        return self._in_batches(arguments.generator(rng).permutation(self.ids(where, params)), n)

    def _in_batches(self, ids: Array, n: int) -> Iterator[Batch]:
        stride = max(1, _PREFETCH_ROWS // n) * n
        for start in range(0, len(ids), n):
            if start % stride == 0 and stride > n:
                self._connection.call(p.Prefetch(self.name, ids[start : start + stride].tobytes()))
            drawn = self._connection.call(
                p.Get(self.name, ids[start : start + n].tobytes(), skip_missing=True, use=False)
            )
            if len(drawn.rows):
                yield self._batch(drawn)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Each row as a dict, in order of arrival. It does not count as use."""
        stats = self.stats()
        for batch in self._in_batches(self.ids(), max(1, 2**22 * stats.rows // max(stats.bytes, 1))):
            yield from batch.rows()

    def set_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Set the priorities by which `sample(prioritized=True)` draws, and return how many of the ids were held.

        >>> steps = db.buffer("steps")
        >>> ids = steps.extend({"x": [1, 2]})
        >>> steps.set_priorities(ids, [0.0, 5.0])
        2
        >>> steps.sample(3, prioritized=True)["x"]
        array([2, 2, 2])

        Args:
            ids: An array of any shape. Those that are not held are skipped, and a repeated one keeps its last value.
            priorities: A number from 0 to 1e30 for each id, or one for all. A row with 0 is drawn only if all have 0.
        """
        ids = arguments.id_array(ids, any_shape=True)
        write = p.SetPriorities(self.name, ids.tobytes(), priorities_for(ids, priorities).tobytes())
        while (applied := self._connection.apply(write)) is None:
            pass  # the owner died between committing it and saying how many, so ask again
        return int(applied)

    @property
    def ready(self) -> bool:
        """Whether there are rows and `sample` would not have to wait."""
        return len(self) > 0 and self._connection.call(p.AwaitRows(self.name, 0)) is None

    def wait(self, min_size: int | None = None, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Wait until there are `min_size` rows. By default that is the setting of the same name, and at least one.

        >>> steps = db.buffer("steps")
        >>> ids = steps.extend({"x": range(100)})
        >>> steps.wait(100, timeout=60)

        Raises:
            Timeout: If there are fewer after `timeout` seconds.
        """
        wanted = max(self._encoder.current().settings.min_size, 1) if min_size is None else min_size
        size = arguments.whole("min_size", wanted)
        wait_for(self.name, timeout, lambda left: self._connection.call(p.AwaitRows(self.name, left, size)))

    def _draw(self, request: p.Select, timeout: float | None) -> p.Drawn:
        call = self._connection.call
        if timeout is not DEFAULT_TIMEOUT:
            request.timeout = arguments.seconds("timeout", timeout)
        if isinstance(drawn := call(request), p.Drawn):
            return drawn
        return wait_for(self.name, timeout, lambda left: call(p.AwaitRows(self.name, left)) or call(request))

    def _sample_request(
        self, n: int, rng: Rng, prioritized: bool, beta: float, replace: bool, where: str | None, params: Params
    ) -> p.Select:
        count, filter = arguments.whole("n", n, 0, p.MAX_DRAWS), filter_of(where, params)
        prioritized, replace = arguments.flag("prioritized", prioritized), arguments.flag("replace", replace)
        selector = Prioritized(replace, arguments.number("beta", beta, 0, 1)) if prioritized else Uniform(replace)
        return p.Select(self.name, count, selector, filter, None, arguments.seed_from(rng))

    def _admit(self, count: int, timeout: float | None) -> None:
        """Under a rate limit, wait for the samplers to catch up."""
        if self._encoder.settings.samples_per_insert:
            wait_for(self.name, timeout, lambda left: self._connection.call(p.Admit(self.name, count, left)))

    def _batch(self, drawn: p.Drawn) -> Batch:
        rows = Rows.unpack(drawn.rows)
        return Batch(rows.columns(), rows.ids.copy(), rows.absent, drawn, rows.has_gaps)

    def _checked_for(self, batch: Batch, *settings: str) -> Batch:
        """A misspelt field in one of these settings would otherwise give empty answers for ever."""
        if not len(batch):
            self._encoder.refresh()
            if (fault := unseen(self._encoder.settings, self._encoder.packer.layout.specs, *settings)) and len(self):
                raise InvalidInput(f"{self.name!r} cannot answer. {fault}")
        return batch

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} in {self._connection.address.location}>"

    def _repr_html_(self) -> str | None:
        def totals() -> str:
            return html_table(self._connection.address.location, [display.summary(self.stats())])

        def fields() -> str:
            self._encoder.refresh()
            return html_table("Fields", [{"field": s.name, "type": s.describe()} for s in self._encoder.shown_fields])

        return display.page(totals, fields, self._some_rows)

    def _some_rows(self) -> str:
        settings, view = self._encoder.settings, view_name(self.sql_name)
        caption, order = "The newest rows", "_seq DESC"
        if any(spec.path == (settings.score,) for spec in self._encoder.shown_fields):
            best = f"{quote(settings.score or '')} {'DESC' if settings.goal == 'max' else 'ASC'}"
            caption, order = "The best rows held", f"{best} NULLS LAST, _seq"
        hidden = "_seq, _time, _bytes, _priority" + ", action" * (self._encoder.description.kind == "search")
        chosen = f"SELECT _id FROM {view} ORDER BY {order} LIMIT 5"  # so that only their large fields are read
        query = f"SELECT * EXCLUDE ({hidden}) FROM {view} WHERE _id IN ({chosen}) ORDER BY {order}"
        return display.queried(self._connection, caption, query)

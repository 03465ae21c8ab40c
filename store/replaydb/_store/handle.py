"""Store: one file's collections, state and SQL."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from types import EllipsisType as Omitted
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

from replaydb._client import display
from replaydb._client.params import Params
from replaydb._client.sql import run_query
from replaydb._client.state import State
from replaydb._core import arguments, settings
from replaydb._core.errors import FileMissing, InvalidInput, InvalidType
from replaydb._core.html_tables import html_table
from replaydb._core.rows.fields import declare
from replaydb._core.sizes import Size
from replaydb._features.buffers.handle import Buffer
from replaydb._features.episodes.handle import Episodes
from replaydb._features.searches.handle import Search
from replaydb._kernel import protocol as p
from replaydb._store.closed import kept_closed
from replaydb._store.transfer.imported import Imported, Progress
from replaydb._transport import process_hooks
from replaydb._transport.address import resolved
from replaydb._transport.interface import Address, Connection

if TYPE_CHECKING:
    import pyarrow as pa

Goal = Literal["max", "min"]
Niche = str | Sequence[str]
Policy = Literal["lru", "fifo", "worst"]

SQL_TIMEOUT = 60.0
_HANDLES: dict[str, type[Buffer | Search | Episodes]] = {"buffer": Buffer, "search": Search, "episodes": Episodes}
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Checkpoint:
    """A moment that a store can go back to, from `db.checkpoints()`.

    Attributes:
        name, time: What it is called, and when it was made, in UTC.
        bytes: What is kept for it alone, which dropping it gives back.
    """

    name: str
    time: datetime
    bytes: int


class Store:
    """One file of named collections, with a durable `state` and SQL over them all. Get one from `replaydb.open`.

    It is a context manager that closes on the way out, and it reads like a mapping from names to collections.
    Threads may share it, and it may be pickled or inherited by a fork.

    A collection's settings are stored with it. In `buffer`, `search` and `episodes`, a setting that is omitted
    keeps its stored value, and None removes a limit. A limit below what is held is refused unless `shrink=True`.

    >>> steps = db.buffer("steps", capacity=1000)
    >>> list(db), db["steps"].stats().capacity
    (['steps'], 1000)
    """

    def __init__(self, connection: Connection) -> None:
        if isinstance(connection, str | os.PathLike):
            raise InvalidType("A Store is not made directly. Call replaydb.open(path).")
        self._connection = connection
        self.state = State(connection)

    def buffer(
        self, name: str, *, budget: Size | Omitted | None = ..., capacity: int | Omitted | None = ...,
        evict: Policy | Literal["none"] | Omitted = ..., score: str | Omitted | None = ...,
        goal: Goal | Omitted = ..., keep_best: int | Omitted = ...,
        fields: Mapping[str, Any] | Sequence[str] | None = None,
        alpha: float | Omitted = ..., embedding: str | Omitted | None = ..., bits: int | Omitted = ...,
        keep_exact: bool | Omitted = ..., keep_codes: float | Omitted = ...,
        max_codes: int | Omitted | None = ..., quantize_prod: bool | Omitted = ...,
        only: Sequence[str] | Omitted | None = ..., min_size: int | Omitted = ...,
        samples_per_insert: float | Omitted | None = ..., tolerance: float | Omitted = ...,
        pool_capacity: int | Omitted | None = ..., group_by: str | Omitted = ..., group_size: int | Omitted = ...,
        niche: Niche | Omitted | None = ..., shrink: bool = False,
    ) -> Buffer:  # fmt: skip
        """Open or create the buffer `name`, which holds rows of named fields within its limits.

        >>> steps = db.buffer("steps", budget="100MB", evict="fifo", fields={"obs": ("float32", (4,))})

        Args:
            budget, capacity: The limit in bytes, or as text such as "2GiB", and the limit in rows. None at first.
            evict: Which rows go first at a limit: "lru" (at first), "fifo" or "worst". With "none", writers wait,
                and a buffer with `group_by` has that at first.
            score, goal: The field that ranks the rows, and whether "max" (at first) or "min" is best.
            keep_best: How many of the best rows are evicted last. It is 0 at first.
            niche: A field, or a list of fields, within each value of which `keep_best` holds.
            fields: A dtype, a (dtype, shape) pair, "json" or a `Field` for each name, or just a list of names.
                Without it, fields are learned from the rows.
            only: The names to keep from each row.
            alpha: The exponent of priorities in a prioritized sample. It is 0.6 at first.
            min_size: How many rows `sample` waits for.
            samples_per_insert, tolerance: A rate limit, under which samplers and writers wait for each other, and
                its slack in sampled rows.
            pool_capacity: The most rows that each pool of `stage` holds.
            group_by, group_size: The field that names a row's group, and the number of rows in a complete group.
            embedding: The field that `nearest` searches. Each of its vectors also gets a small code.
            bits, quantize_prod: The code's bits for each dimension (4 at first) and its kind, as in `Quantizer`.
            keep_exact: Whether the exact vector is stored beside its code. It is at first.
            keep_codes, max_codes: The share of the budget (0.25 at first), and the number, of evicted rows' codes.
            shrink: Whether to evict what no longer fits under a lower limit. It holds for this call alone.

        Raises:
            InvalidInput: If the name belongs to another kind of collection, a change of setting would change the
                meaning of the stored rows, or a limit is below what is held. Nothing is changed.
        """
        return Buffer(self._connection, name, self._open("buffer", locals()))

    def search(
        self, name: str, *, goal: Goal | Mapping[str, Goal] | Omitted = ...,
        reference: float | Omitted | None = ...,
        budget: Size | Omitted | None = ..., capacity: int | Omitted | None = ..., keep_best: int | Omitted = ...,
        evict: Policy | Omitted = ..., fields: Mapping[str, Any] | Sequence[str] | None = None,
        alpha: float | Omitted = ..., window: int | Omitted = ..., max_attempts: int | Omitted = ...,
        embedding: str | Omitted | None = ..., bits: int | Omitted = ..., keep_exact: bool | Omitted = ...,
        keep_codes: float | Omitted = ..., max_codes: int | Omitted | None = ..., quantize_prod: bool | Omitted = ...,
        history: Literal["brief", "standard", "full"] | Omitted = ..., niche: Niche | Omitted | None = ...,
        version: str | Omitted | None = ..., shrink: bool = False,
    ) -> Search:  # fmt: skip
        """Open or create the search `name`, which holds scored actions and pays for each only once.

        Its history has every result. Its pool has those that fit the limits, whole, and is what is sampled.

        >>> tuning = db.search("tuning", goal="min", capacity=1000)
        >>> models = db.search("models", goal={"loss": "min", "ms": "min"})

        Args:
            goal: Whether "max" (at first) or "min" is best, or a dict that says so for each of several objectives.
            reference: The best achievable score. It gives each result a rank, which is 1 at that score.
            keep_best: How many of the best results are evicted last. It is 10 at first.
            niche: A field, or a list of fields, within each value of which `keep_best` holds.
            history: What outlives eviction. "standard" (at first) keeps actions of up to 64 KiB and small fields,
                "full" keeps everything, and "brief" keeps scores and actions of up to 1 KiB.
            version: The name of this handle's evaluator. A result is known, and can be best, only under the version
                that made it. If omitted it is the one that was made last. None is that of results made without one.
            window: How many on-policy records are kept for `recent` and `baseline`. It is 200 at first.
            max_attempts: How many workers may die on one action before it is given up. In the queue, failures
                count too. It is 5 at first.
            budget, capacity, evict, fields, alpha, shrink: As in `buffer`, for the pool.
            embedding, bits, keep_exact, keep_codes, max_codes, quantize_prod: As in `buffer`.

        Raises:
            InvalidInput: If the name belongs to another kind of collection, a change of setting would change the
                meaning of the stored results, or a limit is below what is held. Nothing is changed.
        """
        given = dict(locals())
        if (own := given.pop("version")) is ...:
            return Search(self._connection, name, self._open("search", given))
        own = "" if own is None else arguments.label("version", own)
        return Search(self._connection, name, self._open("search", given | {"versions": [own]}), own)

    def episodes(
        self, name: str, *, budget: Size | Omitted | None = ..., capacity: int | Omitted | None = ...,
        alpha: float | Omitted = ..., frame_stack: int | Omitted = ..., stack_axis: Literal[0, -1] | Omitted = ...,
        min_size: int | Omitted = ..., samples_per_insert: float | Omitted | None = ...,
        tolerance: float | Omitted = ..., shrink: bool = False,
    ) -> Episodes:  # fmt: skip
        """Open or create the episode set `name`, which holds trajectories and stores each observation once.

        >>> atari = db.episodes("atari", capacity=1_000_000, frame_stack=4)

        Args:
            budget, capacity: The limits in bytes and in steps. The oldest steps are evicted first.
            frame_stack, stack_axis: How many frames each observation stacks, and along which axis. Each frame is
                then stored once. They are 1 and 0 at first.
            alpha, min_size, samples_per_insert, tolerance, shrink: As in `buffer`.

        Raises:
            InvalidInput: If the name belongs to another kind of collection, the stacking would change, or a limit
                is below what is held. Nothing is changed.
        """
        return Episodes(self._connection, name, self._open("episodes", locals()))

    def _open(self, kind: settings.KindName, given: dict[str, Any]) -> p.Description:
        changes = {name: value for name, value in given.items() if name not in ("self", "name", "fields", "shrink")}
        fields = given.get("fields")
        if fields is not None and not isinstance(fields, Mapping):
            changes["names"], fields = fields, None
        name = arguments.label("A collection's name", given["name"])
        declared = None if fields is None else declare(fields)
        shrink = arguments.flag("shrink", given["shrink"])
        return self._connection.call(p.Open(name, kind, settings.checked(changes), declared, shrink))

    def __getitem__(self, name: str) -> Buffer | Search | Episodes:
        """The existing collection of that name. Raises NotFound if there is none, and InvalidInput for a study."""
        description = self._connection.call(p.Open(arguments.label("A collection's name", name)))
        if description.kind == "study":
            raise InvalidInput(
                f"{name!r} is an Optuna study, which has no handle. Read it with db.sql, or with "
                f"optuna.load_study(study_name={name!r}, storage=replaydb.optuna.Storage(db))."
            )
        return _HANDLES[description.kind](self._connection, name, description)

    def __iter__(self) -> Iterator[str]:
        """The collections' names, oldest first."""
        return iter(self._connection.call(p.ListNames()).items)

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def stats(self) -> list[p.Stats]:
        """The totals of every collection, oldest first.

        >>> steps = db.buffer("steps")
        >>> [(stats.name, stats.rows) for stats in db.stats()]
        [('steps', 0)]
        """
        return self._connection.call(p.Summarize()).collections

    def _stats_of(self, name: str) -> p.Stats:
        """Of a collection of any kind, even a study, which has no handle."""
        return self._connection.call(p.GetStats(name))

    def drop(self, name: str) -> None:
        """Delete the collection `name` with all that is recorded of it, a search's history included.

        >>> steps = db.buffer("steps")
        >>> db.drop("steps")
        >>> "steps" in db
        False

        Raises:
            NotFound: If there is no such collection.
        """
        self._connection.call(p.Drop(name if name == "" else arguments.label("A collection's name", name)))

    def sql(
        self, query: str, params: Params = None, *, tables: Mapping[str, Any] | None = None,
        timeout: float | None = SQL_TIMEOUT, spill_limit: Size | None = None,
    ) -> pa.Table:  # fmt: skip
        """Run one read-only query and return an Arrow table. Every collection is a table by its name.

        The schema `history` has every result of each search, and `meta` describes the store.

        >>> ids = db.buffer("steps").extend({"reward": [1.0, 2.0, 6.0]})
        >>> db.sql("SELECT avg(reward) AS mean FROM steps WHERE reward > ?", [1]).to_pylist()
        [{'mean': 4.0}]

        Args:
            query: One statement in DuckDB's SQL.
            params: A list of values for each `?`, or a dict of values for each `$name`.
            tables: Data frames or Arrow tables of the caller's, by the names that the query gives them.
            timeout: The seconds after which it is stopped, or None.
            spill_limit: The most temporary files that it may need. By default, 256 MiB plus twice the store's size.

        Raises:
            QueryFailed: If the query is wrong or not allowed, outgrows its limits, or has to give way to a writer.
            Timeout: If it takes too long.
        """
        return run_query(self._connection, query, params, tables, timeout, spill_limit).read_all()

    def sql_batches(
        self, query: str, params: Params = None, *, tables: Mapping[str, Any] | None = None,
        timeout: float | None = SQL_TIMEOUT, spill_limit: Size | None = None,
    ) -> pa.RecordBatchReader:  # fmt: skip
        """Run a query whose result may be larger than memory, and return a reader of Arrow record batches.

        `query`, `params`, `tables`, `timeout`, `spill_limit` and the errors are those of `sql`. The result waits in
        a temporary file, so reading it slowly holds nobody up.

        >>> sum(len(batch) for batch in db.sql_batches("FROM range(100000)"))
        100000
        """
        return run_query(self._connection, query, params, tables, timeout, spill_limit)

    def import_file(
        self, path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], into: str | None = None, *,
        source: str | None = None, score: str | None = None,
        action: str | None = None, goal: Goal | Mapping[str, Goal] | Omitted = ..., budget: Size | Omitted | None = ...,
        capacity: int | Omitted | None = ..., evict: Policy | Omitted = ..., shrink: bool = False, again: bool = False,
        format: str | None = None, separator: str | None = None, decimal: str | None = None,
        encoding: str | None = None, header_line: int | None = None, keep_totals: bool = False,
        dates: str | None = None, text: str | None = None, skip: str | None = None, sheet: str | None = None,
        episodes: bool | None = None, ends: str | None = None, progress: Progress | None = None,
        study: str | None = None, repeats: bool = False, conflicts: str | None = None,
    ) -> Imported:  # fmt: skip
        """Load a file into a collection, all of it or nothing, and return an `Imported` that says what was done.

        It reads CSV, TSV, xlsx, JSON, JSON Lines, Parquet, npz, HDF5, Minari's datasets, and Optuna's own files.
        Where the file can be read in two ways, the error names the option that settles it. From another store, which
        may be live, it copies a collection whole: a search with its history, a study, a buffer or an episode set.

        >>> np.savetxt("trials.csv", [[2, 0.7], [4, 0.9]], "%g", ",", header="depth,acc", comments="")
        >>> db.import_file("trials.csv", "tuning", action="depth", score="acc", goal="max").kept
        2

        Args:
            path: The file, a Minari dataset's folder or id, or a glob or a list of stores.
            into: The collection to fill, which is created if need be. Only a study may omit it, to keep its name.
            source: The other store's collection, if its name is not `into`.
            score: The column that ranks the rows.
            goal: Which scores are best. It is needed with `score`, unless the file or the collection says.
            action: The columns that make up an action, such as "lr,depth" or "p_*". With it, a search is filled.
            repeats: Whether rows with the same action are draws to average, also with a stored result.
            conflicts: "keep" or "replace" a stored result that the file scores differently. For stores, also "mean".
            episodes: Whether the rows are transitions for an episode set, as by default in D4RL and Minari.
            ends: "terminated" or "truncated": how episodes ended, where the file does not say.
            study: The study to copy from an Optuna SQLite or journal file that has several.
            budget, capacity, evict, shrink: The collection's limits, as in `buffer`.
            again: Whether to load a file that the collection has had before. Otherwise it is skipped.
            format, separator, decimal, encoding, header_line, dates, sheet: How to read it, if the file does not tell.
            text, skip: Columns to keep as they are written, and columns or arrays to leave out, such as "a,b_*".
            keep_totals: Whether a last row that looks like the totals of the others is data.
            progress: A function that is called with the rows done and their total.

        Raises:
            FileMissing: If there is no such file.
            InvalidInput: If it cannot be read, or does not fit the collection. Nothing is changed.
        """
        from replaydb._store.transfer.routes import import_file

        return import_file(
            self._connection, path, into, study, source, progress, score=score, action=action, goal=goal,
            budget=budget, capacity=capacity, evict=evict, again=again, format=format, separator=separator,
            decimal=decimal, encoding=encoding, header_line=header_line, keep_totals=keep_totals, episodes=episodes,
            repeats=repeats, shrink=shrink, dates=dates, text=text, skip=skip, sheet=sheet, ends=ends,
            conflicts=conflicts,
        )  # fmt: skip

    def export(
        self, name: str, path: str | os.PathLike[str], where: str | None = None, params: Params = None, *,
        format: str | None = None, progress: Progress | None = None, history: bool = False,
    ) -> int:  # fmt: skip
        """Write the rows of the collection `name` to a file, in order of arrival, and return how many.

        It runs in bounded memory and does not count as use. The file appears, or is replaced, only once it is whole.
        A search gives all its results, evicted and failed ones included.

        >>> ids = db.buffer("steps").extend({"reward": [1.0, 2.0, 3.0]})
        >>> db.export("steps", "good.parquet", "reward > ?", [1])
        2

        Args:
            path: A file that ends in .parquet, .csv, .jsonl or .npz, or a Minari dataset's id or folder.
            where, params: A SQL condition that the rows must meet.
            format: "parquet", "csv", "jsonl", "npz" or, for an episode set, "minari". By default, the path says.
            progress: A function that is called with the rows done and their total.
            history: Whether a search's file also gets the columns `digest` and `params` of its history's view.

        Raises:
            NotFound: If there is no such collection.
            FileMissing: If the file's folder does not exist.
        """
        from replaydb._store.transfer.routes import export

        return export(self._connection, self.__getitem__, name, path, where, params, format, progress, history)

    def check(self) -> list[str]:
        """Recount every total from the file, and list what disagrees. The list is empty when the store is sound.

        >>> db.check()
        []
        """
        return self._connection.call(p.Check()).items

    def checkpoint(self, name: str, *, keep: int | None = None) -> None:
        """Mark the present moment of every buffer, episode set and `db.state`, under `name`. It copies no rows.

        It is durable on return. With `keep`, all but that many of the newest checkpoints are dropped.

        >>> db.checkpoint("step-1000", keep=3)

        Raises:
            InvalidInput: If the name is in use.
        """
        most = None if keep is None else arguments.whole("keep", keep, 1)
        self._connection.call(p.MakeCheckpoint(_checkpoint_name(name), most))

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints, oldest first.

        >>> db.checkpoint("step-1000")
        >>> [(checkpoint.name, checkpoint.bytes) for checkpoint in db.checkpoints()]
        [('step-1000', 0)]
        """
        listed = self._connection.call(p.ListCheckpoints()).items
        return [Checkpoint(name, _EPOCH + timedelta(microseconds=time), size) for name, time, size in listed]

    def rewind(self, name: str, *, names: Iterable[str] | None = None) -> None:
        """Go back to the checkpoint `name`, in one transaction. Later checkpoints go. Searches and studies stay.

        >>> steps = db.buffer("steps")
        >>> db.checkpoint("empty")
        >>> ids = steps.extend({"reward": [1.0, 2.0]})
        >>> db.rewind("empty")
        >>> len(steps)
        0

        Args:
            names: The collections to take back. Without them, all buffers, episode sets and `db.state` go back, and
                those that were made since are dropped.

        Raises:
            NotFound: If there is no such checkpoint, or it lacks one of the names. Nothing is changed.
        """
        self._connection.call(p.Rewind(_checkpoint_name(name), _collections(names)))

    def drop_checkpoint(self, name: str) -> None:
        """Forget the checkpoint `name`, and give back what was kept for it alone.

        >>> db.checkpoint("step-1000")
        >>> db.drop_checkpoint("step-1000")

        Raises:
            NotFound: If there is no such checkpoint.
        """
        self._connection.call(p.DropCheckpoint(_checkpoint_name(name)))

    def backup(self, path: str | os.PathLike[str], *, at: str | None = None) -> None:
        """Write a consistent copy of the store to a new file at `path`, while the run goes on.

        With `at`, the copy is rewound to that checkpoint, which branches the run.

        >>> db.backup("copy.duckdb")

        Raises:
            InvalidInput: If the file exists already.
            FileMissing: If its folder does not exist.
            NotFound: If there is no such checkpoint.
        """
        self._connection.call(p.Backup(str(resolved(path)), None if at is None else _checkpoint_name(at)))

    def restore(self, path: str | os.PathLike[str], *, names: Iterable[str] | None = None) -> None:
        """Go back to a backup, in one transaction, while other processes stay connected. No id is used again.

        >>> steps = db.buffer("steps")
        >>> db.backup("copy.duckdb")
        >>> ids = steps.extend({"reward": [1.0, 2.0]})
        >>> db.restore("copy.duckdb", names=["steps"])
        >>> len(steps)
        0

        Args:
            path: A file from `backup`, or any store that is closed. It is only read.
            names: The collections to take from it. Without them, all collections and `db.state` become the
                backup's, and collections that it lacks are dropped.

        Raises:
            NotFound: If the backup lacks one of the names. Like any other failure, that changes nothing.
            FileMissing, BadFile, Busy: If the backup does not exist, is not a store, or is open.
        """
        chosen = _collections(names)
        if (
            isinstance(path, str | os.PathLike)
            and "://" not in str(path)
            and not os.path.exists(os.path.expanduser(path))
        ):
            raise FileMissing(f"The backup {path} does not exist. Check the path.")
        source = resolved(path)
        if str(source) == self._connection.address.location:
            raise InvalidInput(f"{source} is the store itself. Give the path of a backup.")
        with kept_closed(source, "restoring from it"):
            self._connection.call(p.Restore(str(source), chosen))

    def compact(self) -> None:
        """Give the file's free space back to the disk. Other calls wait meanwhile, and a kill does no harm.

        >>> db.compact()

        Raises:
            StorageFailed: If there is no room for a second file. The store is unchanged.
        """
        self._connection.call(p.Compact())

    def flush(self) -> None:
        """Return once everything written through this store is committed, and so would survive a crash.

        >>> ids = db.buffer("steps").extend({"reward": [1.0]})
        >>> db.flush()

        Raises:
            StorageFailed: If the commit fails, as on a full disk.
        """
        self._connection.flush()

    def close(self) -> None:
        """Commit and disconnect. After the last process's `close`, any DuckDB 2 program can open the file.

        Leaving a `with` block and a normal exit both call it. It raises StorageFailed if the commit fails.
        """
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._connection.push()
        return _restore, (self._connection.address,)

    def __repr__(self) -> str:
        return f"<Store {self._connection.address.location}>"

    def _repr_html_(self) -> str | None:
        location = self._connection.address.location
        return display.page(lambda: html_table(location, [display.summary(stats) for stats in self.stats()]))


def _checkpoint_name(name: str) -> str:
    return arguments.label("A checkpoint's name", name)


def _collections(names: Iterable[str] | None) -> list[str] | None:
    if names is not None and (isinstance(names, str) or not isinstance(names, Iterable)):
        raise InvalidType(f"names must be a list of collections' names; got {arguments.brief(names)}.")
    return None if names is None else [arguments.text("A collection's name", name) for name in names]


def _restore(address: Address) -> Store:
    return Store(process_hooks.connection_for(address))

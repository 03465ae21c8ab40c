"""Store: one file's collections, state and SQL."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import EllipsisType as Omitted
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

from replaydb import _protocol as p
from replaydb._connection import process_hooks
from replaydb._connection.address import resolved
from replaydb._connection.election import Seat
from replaydb._connection.interface import Address, Connection
from replaydb._core import arguments, settings
from replaydb._core.rows.fields import declare
from replaydb._core.sizes import Size
from replaydb._errors import FileMissing, InvalidInput, InvalidType
from replaydb._handles import display
from replaydb._handles.buffer import Buffer
from replaydb._handles.episodes.episode_set import Episodes
from replaydb._handles.imported import Imported, Progress
from replaydb._handles.params import Params
from replaydb._handles.search import Search
from replaydb._handles.sql import run_query
from replaydb._handles.state import State
from replaydb._handles.studies.stored import StoredStudy

if TYPE_CHECKING:
    import pyarrow as pa

Goal = Literal["max", "min"]
Niche = str | Sequence[str]
Policy = Literal["lru", "fifo", "worst"]

SQL_TIMEOUT = 60.0
_HANDOVER_SECONDS = 3.0  # that the owner of a backup which was just closed may take to end
_HANDLES: dict[str, type[Buffer | Search | Episodes]] = {"buffer": Buffer, "search": Search, "episodes": Episodes}


class Store:
    """Get one from `replaydb.open`. It is a context manager, and a mapping from names to collections.

    In `buffer`, `search` and `episodes`, a setting that is omitted (`...`) keeps its stored value, and None
    removes a limit. docs/api.md lists the settings and the values that a new collection starts with.
    """

    def __init__(self, connection: Connection) -> None:
        if isinstance(connection, str | os.PathLike):
            raise InvalidType("A Store is not made directly. Call replaydb.open(path).")
        self._connection = connection
        self.state = State(connection)

    def buffer(
        self, name: str, budget: Size | Omitted | None = ..., capacity: int | Omitted | None = ...,
        evict: Policy | Literal["none"] | Omitted = ..., score: str | Omitted | None = ...,
        goal: Goal | Omitted = ..., keep_best: int | Omitted = ...,
        fields: Mapping[str, Any] | Sequence[str] | None = None,
        alpha: float | Omitted = ..., embedding: str | Omitted | None = ..., bits: int | Omitted = ...,
        keep_exact: bool | Omitted = ..., keep_codes: float | Omitted = ..., *,
        max_codes: int | Omitted | None = ..., quantize_prod: bool | Omitted = ...,
        only: Sequence[str] | Omitted | None = ..., min_size: int | Omitted = ...,
        samples_per_insert: float | Omitted | None = ..., tolerance: float | Omitted = ...,
        pool_capacity: int | Omitted | None = ..., group_by: str | Omitted = ..., group_size: int | Omitted = ...,
        niche: Niche | Omitted | None = ...,
    ) -> Buffer:  # fmt: skip
        """Open or create a buffer: rows of named fields, held within a budget in bytes or a capacity in rows."""
        return Buffer(self._connection, name, self._open("buffer", locals()))

    def search(
        self, name: str, goal: Goal | Mapping[str, Goal] | Omitted = ...,
        reference: float | Omitted | None = ...,
        budget: Size | Omitted | None = ..., capacity: int | Omitted | None = ..., keep_best: int | Omitted = ...,
        *, evict: Policy | Omitted = ..., fields: Mapping[str, Any] | Sequence[str] | None = None,
        alpha: float | Omitted = ..., window: int | Omitted = ..., max_attempts: int | Omitted = ...,
        embedding: str | Omitted | None = ..., bits: int | Omitted = ..., keep_exact: bool | Omitted = ...,
        keep_codes: float | Omitted = ..., max_codes: int | Omitted | None = ..., quantize_prod: bool | Omitted = ...,
        history: Literal["brief", "standard", "full"] | Omitted = ..., niche: Niche | Omitted | None = ...,
    ) -> Search:  # fmt: skip
        """Open or create a search: scored actions, with a ledger that outlives their eviction.

        A `goal` such as {"loss": "min", "ms": "min"} gives it several objectives. `history` says how much of each
        result outlives eviction. `niche` names the fields within each value of which `keep_best` holds.
        """
        return Search(self._connection, name, self._open("search", locals()))

    def episodes(
        self, name: str, budget: Size | Omitted | None = ..., capacity: int | Omitted | None = ..., *,
        alpha: float | Omitted = ..., frame_stack: int | Omitted = ..., stack_axis: Literal[0, -1] | Omitted = ...,
        min_size: int | Omitted = ..., samples_per_insert: float | Omitted | None = ...,
        tolerance: float | Omitted = ...,
    ) -> Episodes:  # fmt: skip
        """Open or create an episode set: trajectories in which each observation is stored once."""
        return Episodes(self._connection, name, self._open("episodes", locals()))

    def _open(self, kind: settings.Kind, given: dict[str, Any]) -> p.Description:
        changes = {name: value for name, value in given.items() if name not in ("self", "name", "fields")}
        fields = given.get("fields")
        if fields is not None and not isinstance(fields, Mapping):
            changes["names"], fields = fields, None
        name = arguments.label("A collection's name", given["name"])
        declared = None if fields is None else declare(fields)
        return self._connection.call(p.Open(name, kind, settings.checked(changes), declared))

    def __getitem__(self, name: str) -> Buffer | Search | Episodes:
        """The existing collection of that name, whatever its kind."""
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
        """The totals of every collection."""
        return self._connection.call(p.Summarize()).collections

    def _stats_of(self, name: str) -> p.Stats:
        """Of a collection of any kind, even a study, which has no handle."""
        return (StoredStudy.find(self._connection, name) or self[name]).stats()

    def drop(self, name: str) -> None:
        """Delete a collection with all that is recorded of it, a search's ledger included."""
        self._connection.call(p.Drop(name if name == "" else arguments.label("A collection's name", name)))

    def sql(
        self, query: str, params: Params = None, *, tables: Mapping[str, Any] | None = None,
        timeout: float | None = SQL_TIMEOUT, spill_limit: Size | None = None,
    ) -> pa.Table:  # fmt: skip
        """Run one read-only query, in which every collection is a table by its name.

        `params` fills `?` from a list or `$name` from a dict. `tables` names DataFrames or Arrow tables
        of the caller's to join. The query is stopped after `timeout` seconds, if it holds up a writer,
        or if it needs more temporary files than `spill_limit`, by default 256 MiB plus twice the store's size.
        """
        return run_query(self._connection, query, params, tables, timeout, spill_limit).read_all()

    def sql_batches(
        self, query: str, params: Params = None, *, tables: Mapping[str, Any] | None = None,
        timeout: float | None = SQL_TIMEOUT, spill_limit: Size | None = None,
    ) -> pa.RecordBatchReader:  # fmt: skip
        """Like `sql`, for results too large for memory. They are spooled, so reading slowly holds nobody up."""
        return run_query(self._connection, query, params, tables, timeout, spill_limit)

    def import_file(
        self, path: str | os.PathLike[str], into: str | None = None, *, score: str | None = None,
        action: str | None = None, goal: Goal | Omitted = ..., budget: Size | Omitted | None = ...,
        capacity: int | Omitted | None = ..., evict: Policy | Omitted = ..., again: bool = False,
        format: str | None = None, separator: str | None = None, decimal: str | None = None,
        encoding: str | None = None, header_line: int | None = None, keep_totals: bool = False,
        episodes: bool | None = None, progress: Progress | None = None, study: str | None = None,
        repeats: bool = False,
    ) -> Imported:  # fmt: skip
        """Load a CSV, TSV, JSON, JSON Lines, Parquet, npz or HDF5 file, or a Minari dataset, all of it or nothing.

        With `action`, which names columns, it fills a search, and otherwise a buffer. Of rows with the same
        action the best is kept or, with `repeats`, each is a draw of the action's mean. A file whose rows the
        collection already holds is skipped unless `again`.
        With `episodes`, a file of transitions fills an episode set, as D4RL's and Minari's do unless it is False.
        `progress` is called with the rows done and their total. docs/import-export.md has the rules.

        From Optuna's SQLite or journal file it copies a study, which `study` names if there are several. Only
        then may `into` be omitted, to keep the study's name.
        """
        from replaydb._handles.transfer.routes import import_file

        return import_file(
            self._connection, path, into, study, progress, score=score, action=action, goal=goal, budget=budget,
            capacity=capacity, evict=evict, again=again, format=format, separator=separator, decimal=decimal,
            encoding=encoding, header_line=header_line, keep_totals=keep_totals, episodes=episodes, repeats=repeats,
        )  # fmt: skip

    def export(
        self, name: str, path: str | os.PathLike[str], where: str | None = None, params: Params = None, *,
        format: str | None = None, progress: Progress | None = None, history: bool = False,
    ) -> int:  # fmt: skip
        """Write a collection's rows to a Parquet, CSV, JSON Lines or npz file, and return how many.

        They go in order of arrival, in bounded memory, and it does not count as use. The file appears, or
        is replaced, only once it is complete. With `format="minari"`, an episode set becomes the Minari
        dataset that has `path` for its id or folder. With `history`, it writes every result of a search, evicted
        and failed ones included, with the columns of `Search.history`.
        """
        from replaydb._handles.studies.exporting import export_study
        from replaydb._handles.transfer.exporting import export, export_history
        from replaydb._handles.transfer.routes import dataset_name, file_path

        format = None if format is None else arguments.text("format", format)
        if arguments.flag("history", history):
            return export_history(self[name], file_path(path), where, params, format, progress)
        if format and format.lower() == "minari":
            from replaydb._handles.transfer.export_minari import MinariExport

            return MinariExport(self[name], dataset_name(path)).run(where, params, progress)
        if study := StoredStudy.find(self._connection, name):
            return export_study(study, file_path(path), where, params, format, progress)
        return export(self[name], file_path(path), where, params, format, progress)

    def check(self) -> list[str]:
        """Recount every total from the file, and list what disagrees. It is empty when the store is sound."""
        return self._connection.call(p.Check()).items

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy of the store to a new file, while the run goes on."""
        self._connection.call(p.Backup(str(resolved(path))))

    def restore(self, path: str | os.PathLike[str], *, names: Iterable[str] | None = None) -> None:
        """Go back to a backup, in one transaction, while other processes stay connected. No id is used again.

            db.restore("copy.duckdb", names=["steps"])

        Args:
            path: A file from `backup`, or any store that is closed. It is only read.
            names: The collections to take from it. Without them, all collections and `db.state` become the
                backup's, and collections that it lacks are dropped.

        Raises:
            NotFound: If the backup lacks one of the names. Like any other failure, that changes nothing.
            Busy: If the backup is open.
        """
        if names is not None and (isinstance(names, str) or not isinstance(names, Iterable)):
            raise InvalidType(f"names must be a list of collections' names; got {arguments.brief(names)}.")
        chosen = None if names is None else [arguments.text("A collection's name", name) for name in names]
        if (
            isinstance(path, str | os.PathLike)
            and "://" not in str(path)
            and not os.path.exists(os.path.expanduser(path))
        ):
            raise FileMissing(f"The backup {path} does not exist. Check the path.")
        source = resolved(path)
        if str(source) == self._connection.address.location:
            raise InvalidInput(f"{source} is the store itself. Give the path of a backup.")
        seat = Seat(source)
        seat.take("restoring from it", _HANDOVER_SECONDS)
        try:
            self._connection.call(p.Restore(str(source), chosen, int.from_bytes(os.urandom(7))))
        finally:
            seat.leave()

    def compact(self) -> None:
        """Give the file's free space back to the disk. Other calls wait meanwhile, and a kill does no harm."""
        self._connection.call(p.Compact())

    def flush(self) -> None:
        """Return once everything written through this store is committed."""
        self._connection.flush()

    def close(self) -> None:
        """Commit and disconnect. After the last process's `close`, any DuckDB 2 program can open the file."""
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

    def _repr_html_(self) -> str:
        return display.html_table(self._connection.address.location, [display.summary(s) for s in self.stats()])


def _restore(address: Address) -> Store:
    return Store(process_hooks.connection_for(address))

"""A DuckDB in memory, for one query, to which closed stores are attached for a while."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

import duckdb
import pyarrow as pa

from replaydb._core import platform
from replaydb._core.arrays import NO_POSITIONS, to_npy
from replaydb._core.errors import Busy, Error
from replaydb._core.sql_text import literal
from replaydb._kernel.check import recounted
from replaydb._kernel.protocol import Description, Query, Stats
from replaydb._kernel.query.mentions import mentions_of
from replaydb._kernel.query.queries import Queries, failure_of
from replaydb._kernel.storage import catalog, schema, store_file, upgrade, views
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.database import Reader
from replaydb._kernel.storage.kept import kept_bytes

T = TypeVar("T")

_MiB = 2**20


class HeldElsewhere(Busy):
    """By another process, so this one has no lock on the file that copying it would drop."""


class Workbench:
    """One thread works on it, and any other may `cancel` that work. It can reach only `files` and its folder."""

    def __init__(self, folder: Path, scratch: Path, files: Iterable[Path], memory_limit: int) -> None:
        """`scratch` is for this workbench alone, and is inside the folder."""
        share = store_file.share_of(memory_limit)
        self.scratch, self.path, self.query_memory = scratch, Path(), store_file.query_memory_for(share)
        self.files_at_once = min(16, share // (16 * _MiB))
        self.spools: set[IO[bytes]] = set()
        self.input_bytes = 0  # of the files and results that it has been given
        self._readers: set[Reader] = set()
        self._lock = threading.Lock()
        threads = store_file.threads_for(share)
        self._root = store_file.instance(memory_limit=f"{share}B", temp_directory=f"{scratch}/spill", threads=threads)
        reachable = (str(each) for file in files for each in (file, *store_file.logs_of(file)))
        self._root.execute(
            f"ATTACH ':memory:' AS {store_file.ALIAS}; SET allowed_directories = [{literal(str(folder))}];"
            f"SET allowed_paths = [{', '.join(map(literal, reachable))}];"
            "SET allowed_configs = ['operator_memory_limit'];"
            "SET enable_external_access = false; SET lock_configuration = true"
        )

    def close(self) -> None:
        self._root.close()

    # What `Queries` needs

    @contextmanager
    def reading(self, *, yields: bool = True, reuse: bool = False) -> Iterator[Reader]:
        self._readers.add(reader := Reader(Cursor(self._root), 0, yields))
        try:
            yield reader
        finally:
            with self._lock:
                self._readers.discard(reader)
                reader.cursor.duck.close()

    def read(self, work: Callable[[Cursor], T]) -> T:
        with self.working() as cursor:
            return work(cursor)

    def note(self, error: BaseException) -> None: ...

    def spilled_bytes(self) -> int:
        return store_file.spilled_bytes(self.scratch)

    # Its own work

    @contextmanager
    def working(self) -> Iterator[Cursor]:
        with self.reading() as reader:
            try:
                yield reader.cursor
            except (duckdb.Error, pa.ArrowException) as error:
                raise reader.cancelled or failure_of(error) from None

    def cancel(self, reason: Error) -> None:
        """Only what is under way, so it must be repeated."""
        with self._lock:
            for reader in list(self._readers):
                reader.cancel(reason)

    @contextmanager
    def attached(self, path: Path, alias: str) -> Iterator[None]:
        """It holds no lock on the file, so the caller must find out whether anybody has written to it meanwhile."""
        if is_only := alias == store_file.ALIAS:
            self._root.execute(f"DETACH {alias}")
        try:
            try:
                store_file.attach(self._root, path, alias, "read")
            except duckdb.Error as error:
                failure = store_file.explained(path, error)
                if not isinstance(failure, Busy):
                    store_file.check_before_opening(path, readonly=True, create=False)
                elif not isinstance(error, duckdb.ResourceInUseException):
                    raise HeldElsewhere(str(failure)) from error
                raise failure from error
            platform.drop_locks(path)
            self.input_bytes += path.stat().st_size
            yield
        finally:
            with suppress(duckdb.Error):
                self._root.execute(f"DETACH DATABASE IF EXISTS {alias}")
                if is_only:
                    self._root.execute(f"ATTACH ':memory:' AS {alias}")

    def may_read_marks(self, sql: str) -> bool:
        return any(map(self.read(lambda cursor: mentions_of(cursor, sql)).may_read, views.MARK_COLUMNS))

    def is_up_to_date(self, path: Path, alias: str, *, marks: bool) -> bool:
        """Whether its views can be read as they are. With `marks`, their priorities and recency too."""
        try:
            if upgrade.is_older(path, self._root, alias):
                return False
            ahead = f"FROM {alias}.{name_of(schema.usage)} WHERE octet_length(seqs) > {len(to_npy(NO_POSITIONS))}"
            return not (marks and self._root.execute(f"SELECT 1 {ahead} LIMIT 1").fetchall())
        except duckdb.Error as error:
            raise store_file.explained(path, error) from error

    def contents(self, alias: str, *, live: bool) -> list[tuple[Stats, Description]]:
        with self.working() as cursor:
            cursor.execute(f"USE {alias}")
            entries = catalog.load(cursor).values()
            totals, held = recounted(cursor, entries), kept_bytes(cursor)
        for entry in entries:
            stats = totals[entry.name]
            stats.checkpoint_bytes, stats.running = held.get(entry.id, 0), stats.running if live else 0
        return [(totals[entry.name], entry.description) for entry in entries]

    def run(self, query: Query, *, live: bool) -> Iterator[bytes]:
        """The pages of the result. It has run to its end by the time of the first."""
        listed = f"SELECT view_name FROM duckdb_views() WHERE database_name = '{store_file.ALIAS}'"
        queries = Queries(self, lambda: [name for (name,) in self.read(lambda cursor: cursor.all(listed))], live=live)
        page = queries.run("", query, self._widest_row())
        try:
            yield page.arrow
            while page.more:
                yield (page := queries.next_page(query.token)).arrow
        finally:
            queries.cancel(query.token)

    def _widest_row(self) -> int:
        """A guess that keeps a batch of rows as large as images within some tens of megabytes."""
        return 2**13 if self.input_bytes > 64 * _MiB else 1

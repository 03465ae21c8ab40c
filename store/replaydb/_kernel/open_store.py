"""The parts of an open store, put together, and the watch that is kept over them."""

import logging
import threading
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

import duckdb

from replaydb._core.errors import Error, StorageFailed
from replaydb._core.sql_text import fold
from replaydb._kernel.commit import recovery
from replaydb._kernel.commit.bulk_transactions import BulkTransactions
from replaydb._kernel.commit.changes import Mark
from replaydb._kernel.commit.clients import Clients, Holder, Ids
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.copying import restore
from replaydb._kernel.copying.backup import write_backup
from replaydb._kernel.query.mentions import Mentions
from replaydb._kernel.query.queries import Queries
from replaydb._kernel.registry import Registry
from replaydb._kernel.rows.cache import CacheFiles, Memory
from replaydb._kernel.rows.context import Context
from replaydb._kernel.select.conditions import Conditions
from replaydb._kernel.storage import store_file, views
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.database import TRIES, Database
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.folding import Folding
from replaydb._kernel.storage.row_groups import RowGroups

_MiB = 2**20
_WATCH_SECONDS = 0.05
_WATCHES_PER_ROLL_CALL = 5


class OpenStore:
    def __init__(self, path: Path, memory_limit: int, silence_limit: float, *, readonly: bool, create: bool) -> None:
        # Half of the limit goes to indexes and caches, most of the rest to DuckDB, and a little to the backlog.
        share = store_file.share_of(memory_limit)
        self.database = Database(path, share, readonly=readonly, create=create, inspect=recovery.whole_log)
        with ExitStack() as on_failure:
            on_failure.callback(self.database.close)
            recovery.recover(self.database)
            if self.database.keeps_changes:
                restore.discard_waiting(self.database)
            entries: dict[str, Entry] = {}
            self.row_groups = RowGroups(self.database, entries)
            self._folding = Folding(self.database, self.row_groups)
            backlog_limit = min(max(memory_limit // 32, 4 * _MiB), 20 * _MiB)  # the log has room for two
            self.committer = Committer(self.database, self._folding, backlog_limit)
            on_failure.callback(self.committer.stop)
            self.lock = self.committer.lock
            self.context = Context(self.committer, Memory(memory_limit // 2), CacheFiles(self.database.scratch))
            with self.committer.writer.held(), self.lock:
                self.registry = Registry(self.context, entries)
                self.clients = Clients(self.committer, self.database.writer, silence_limit)
                self.ids = self.context.ids = Ids(self.committer, self.database.writer)
            self.queries = Queries(self.database, lambda: [entry.sql_name for entry in list(entries.values())])
            self.spools = BulkTransactions(self.database.scratch)
            self.conditions = Conditions(self)
            self.state_set_in = 0  # the last commit that changed the state
            self.roll_call()
            on_failure.pop_all()
        self._closing = threading.Event()
        threading.Thread(target=self._watch, name="replaydb-watch", daemon=True).start()

    def exclusive(self) -> AbstractContextManager[Cursor]:
        """Change the tables and the live state in one transaction. If it fails, both are as they were."""
        return self.committer.exclusive(self._read_again)

    def _read_again(self) -> None:
        self.registry.reset()
        self.committer.read(self.clients.read_answers)

    def widest_row(self) -> int:
        """As far as is known without reading the file."""
        means = [c.rows.nbytes // max(len(c.rows), 1) for c in list(self.registry.loaded.values())]
        return max([*means, *(entry.layout.fixed_bytes for entry in list(self.registry.entries.values()))], default=1)

    def _watch(self) -> None:
        ticks = 0
        while not self._closing.wait(_WATCH_SECONDS):
            ticks += 1
            try:
                self.queries.stop_overdue()
                self._tidy_caches()
                if ticks % _WATCHES_PER_ROLL_CALL == 0:
                    self.roll_call()
            except Exception:  # dead workers' claims would otherwise stay for ever
                logging.getLogger("replaydb").exception("Could not check on the clients; trying again")

    def _tidy_caches(self) -> None:
        def tidy() -> None:
            self.conditions.tidy()
            self.context.files.tidy(writers_are_stuck=bool(self.committer.fault))

        if self.context.files.caches or self.conditions:
            self.lock.if_free(tidy, _WATCH_SECONDS)

    def roll_call(self) -> None:
        """Free whatever is held by those who have died."""
        holders = {client.holder for client in list(self.clients.present.values())}
        for holdings in self.registry.holdings.values():
            holders.update(holdings.holders())
        for holder in holders:
            if not self.clients.is_alive(holder):
                why = "died" if holder.process else f"was silent for {self.clients.silence_limit:g} s"
                with self.lock:
                    self.release(holder, f"The worker {why}.")
                    self.clients.lose(holder)

    def release(self, holder: Holder, loss: str | None = None) -> bool:
        """Returns whether it held anything that is stored. It needs the lock."""
        self.queries.forget(holder.client)
        self.spools.forget(holder.client)
        return bool([holdings for holdings in self.registry.holdings.values() if holdings.release(holder, loss)])

    def select(self, client: str, sql: str, params: Any, tables: dict[str, bytes] | None = None) -> Any:
        """Run a query that holds a user's condition or expression on every write so far. Gives an Arrow table."""
        self.write_back(self.queries.mentions(sql))
        with self.committer.acknowledged(self.committer.latest, live=True) as missing:
            return self.queries.table(client, sql, params, missing, tables)

    def back_up(self, destination: Path, checkpoint: str | None = None) -> None:
        self.write_back()
        write_backup(self.database, self.committer, self.row_groups, destination, checkpoint)

    def write_back(self, mentions: Mentions | None = None) -> None:
        """Record the priorities and recency that a query may read, or all that are loaded, in the rows' own columns."""
        for column, mark in views.MARK_COLUMNS.items():
            if mentions is None:
                names = list(self.registry.loaded)
            elif mentions.may_read(column):
                with self.lock:
                    read = [e for e in self.registry.entries.values() if mentions.names(fold(e.sql_name), e.rows_table)]
                    self.registry.load_logged(read, mark)
                names = [entry.name for entry in read]
            else:
                continue
            for name in names:
                self._write_back(name, mark)

    def _write_back(self, name: str, mark: Mark) -> None:
        first_seq: int | None = 0
        while first_seq is not None:
            if first_seq and not self.committer.fault:
                with suppress(StorageFailed):  # the query then lays the changes over the tables
                    self.committer.update_tables()
            with self.lock:
                if (collection := self.registry.loaded.get(name)) is None:
                    return
                log = collection.rows.recency if mark == "tick" else collection.priorities.log
                first_seq = log.write_back(first_seq)

    def close(self) -> None:
        """It raises, after letting go of the file, if the last commit fails."""
        self._closing.set()
        database, committer = self.database, self.committer
        with ExitStack() as finally_:
            finally_.callback(self._close_file)
            finally_.callback(committer.close)
            with self.lock:
                self.context.files.close()
                self.ids.settle()
            if database.keeps_changes and (database.commits or committer.latest > committer.durable):
                with suppress(Error):  # the packed logs have it all
                    self.write_back()

    def _close_file(self) -> None:
        """A store that was only read is left exactly as it was."""
        database = self.database
        with self.committer.writer.held():
            if database.keeps_changes and (database.commits or database.placement.wal_bytes()):
                for attempt in range(TRIES):
                    try:
                        self._folding.run(repacks=1)
                        break
                    except (Error, duckdb.Error) as error:  # DuckDB's log has everything
                        if not database.relieve(error, attempt):
                            break
            database.close()

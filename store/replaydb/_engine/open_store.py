"""The parts of an open store, put together, and the watch that is kept over them."""

import logging
import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb

from replaydb._engine.commit.bulk_transactions import BulkTransactions
from replaydb._engine.commit.clients import Clients, Holder, Ids
from replaydb._engine.commit.committer import COMMIT_DELAY, Committer
from replaydb._engine.kinds.registry import Registry
from replaydb._engine.kinds.search.claim_notes import ClaimNotes
from replaydb._engine.query.queries import Queries
from replaydb._engine.rows.cache import Memory
from replaydb._engine.rows.context import Context
from replaydb._engine.storage import store_file
from replaydb._engine.storage.database import Database
from replaydb._engine.storage.row_groups import Shape
from replaydb._errors import Error

_MiB = 2**20
_WATCH_SECONDS = 0.05
_WATCHES_PER_ROLL_CALL = 5


class OpenStore:
    def __init__(self, path: Path, memory_limit: int, lease: float, *, readonly: bool, create: bool) -> None:
        # Half of the limit goes to indexes and caches, most of the rest to DuckDB, and a little to the backlog.
        self.database = Database(path, max(3 * memory_limit // 8, 48 * _MiB), readonly=readonly, create=create)
        self.committer = Committer(self.database, min(max(memory_limit // 32, 4 * _MiB), 32 * _MiB))
        self.lock = self.committer.lock
        self._claim_notes = ClaimNotes(store_file.claim_notes_of(path))
        try:
            self.context = Context(self.committer, Memory(memory_limit // 2))
            with self.lock:
                self.registry = Registry(self.context, self._claim_notes)
            self.clients = Clients(self.committer, self.database.writer, lease)
            self.ids = Ids(self.committer, self.database.writer)
            self.queries = Queries(self.database, lambda: [e.sql_name for e in list(self.registry.entries.values())])
            self.queries.widest_row = self._widest_row
            self.database.free_spools = self.queries.free_disk
            self.spools = BulkTransactions(self.database.scratch)
            self.filters: OrderedDict[bytes, Any] = OrderedDict()
            self.committer.before_quiet = lambda: self.registry.claims.store_noted()
            self.committer.on_rollback = self.registry.reset
            self.committer.checkpoints.live_bytes = lambda: sum(c.nbytes for c in list(self.registry.loaded.values()))
            self.committer.checkpoints.wide.shapes = self._shapes
            self.roll_call()
        except BaseException:
            self.committer.stop()
            self.database.close()
            raise
        self._closing = threading.Event()
        threading.Thread(target=self._watch, name="replaydb-watch", daemon=True).start()

    def _shapes(self) -> set[Shape]:
        entries = list(self.registry.entries.values())
        return {Shape(e.table_name, e.stored_layout.fixed_bytes, bool(e.stored_layout.variable)) for e in entries}

    def _widest_row(self) -> int:
        """As far as is known without reading the file."""
        means = [c.rows.nbytes // max(len(c.rows), 1) for c in list(self.registry.loaded.values())]
        return max([*means, *(entry.layout.fixed_bytes for entry in list(self.registry.entries.values()))], default=1)

    def _watch(self) -> None:
        ticks = 0
        while not self._closing.wait(_WATCH_SECONDS):
            ticks += 1
            try:
                self.queries.stop_overdue()
                if ticks % _WATCHES_PER_ROLL_CALL == 0:
                    self.roll_call()
                    if self.registry.claims.only_noted:
                        with self.lock:
                            self.registry.claims.store_noted(older_than=COMMIT_DELAY)
            except Exception:  # dead workers' claims would otherwise stay for ever
                logging.getLogger("replaydb").exception("Could not check on the clients; trying again")

    def roll_call(self) -> None:
        """Free whatever is held by those who have died."""
        registry = self.registry
        holders = {client.holder for client in list(self.clients.present.values())}
        holders.update(claim.holder for claim in list(registry.claims.by_token.values()))
        holders.update(episode.holder for episode in list(registry.episode_log.open.values()))
        for holder in holders:
            if not self.clients.is_alive(holder):
                why = "died" if holder.process else f"was silent for {self.clients.lease:g} s"
                with self.lock:
                    self.release(holder, "lost", f"The worker {why}.")
                    self.clients.lose(holder)

    def release(self, holder: Holder, status: str, reason: str | None = None) -> bool:
        """Returns whether any claim or episode was held. It needs the lock."""
        registry = self.registry
        claims = [claim for claim in registry.claims.by_token.values() if claim.holder.client == holder.client]
        episodes = [e.id for e in registry.episode_log.open.values() if e.holder.client == holder.client]
        for claim in claims:
            registry.search(registry.name_of(claim.collection)).abandon(claim, status, reason)
        for episode in episodes:
            registry.episode_log.interrupt(episode)
        self.queries.forget(holder.client)
        self.spools.forget(holder.client)
        return bool(claims or episodes)

    def update_tables(self, sql: str = "") -> None:
        """Commit everything, with the columns that only SQL reads brought up to date."""
        with self.lock:
            if "_priority" in sql.lower():
                self.registry.load_prioritized()  # after a kill, their logs are ahead of the column
            for collection in self.registry.loaded.values():
                collection.priorities.write_back()
            self.registry.claims.store_noted()
        self.committer.commit()

    def close(self) -> None:
        """It raises, after letting go of the file, if the last commit fails."""
        self._closing.set()
        try:
            with self.lock:
                self.ids.settle()
                if self.database.commits:  # a store that was only read is left exactly as it was
                    self.registry.claims.sweep()
                self.registry.claims.store_noted()
            if self.database.commits or self.committer.generation:
                self.update_tables()
            with self.lock:
                if not self.registry.claims.only_noted and self.committer.committed == self.committer.generation:
                    self._claim_notes.discard()
        finally:
            self.committer.stop()
            with self.committer.leading(), suppress(Error):
                if self.database.commits:
                    with suppress(Error, duckdb.Error):  # the log has everything
                        self.committer.checkpoints.run(repacks=1)
                self.database.close()

"""When to fold the write-ahead log into the file, which is also when deleted rows give their space back."""

import time
from collections.abc import Callable
from contextlib import suppress

import duckdb

from replaydb import _platform
from replaydb._engine.storage.database import Database, gave_way
from replaydb._engine.storage.row_groups import GROUP_BYTES, RowGroups
from replaydb._errors import Error

_EVERY_BYTES = GROUP_BYTES
_EVERY_COMMITS = 20_000  # many tiny commits make a log that is slow to replay
_GRACE_SECONDS = 0.05
_RETRY_SECONDS = 1.0


class Checkpoints:
    def __init__(self, database: Database) -> None:
        self.live_bytes: Callable[[], int] = lambda: 0
        self.wide = RowGroups(database)
        self._database = database
        self._written = 0
        self._commits = 0
        self._garbage = 0  # deleted since a checkpoint that no old reader hindered
        self._reclaimable = 0
        self._not_before = 0.0

    def note(self, written: int, freed: int) -> None:
        self._written += written
        self._garbage += freed
        self._reclaimable += freed
        self._commits += 1

    def due(self) -> bool:
        grown = max(self._written, self._reclaimable) > _EVERY_BYTES or self._commits > _EVERY_COMMITS
        return grown and self._database.writable

    def run_if_due(self) -> None:
        """Only the committer's leader calls this. A failure loses nothing, since the log still has it all."""
        if not self.due():
            return
        database = self._database
        pressed = max(self._garbage, self._written // 2) > _EVERY_BYTES + self.live_bytes() // 4
        if time.monotonic() < self._not_before and not (pressed and not database.broken):
            return
        unhindered = database.await_old_readers(_GRACE_SECONDS)
        if pressed and not unhindered:
            database.cancel(
                lambda reader: reader.yields and reader.snapshot < database.commits,
                gave_way("space in the file", "raise the budget"),
            )
            unhindered = database.await_old_readers(_GRACE_SECONDS)
        try:
            self.run(2 + 2 * self._garbage // GROUP_BYTES if unhindered else 0)
        except (duckdb.Error, Error) as error:
            database.note(error)
            self._not_before = time.monotonic() + _RETRY_SECONDS
            database.relieve(error)
            with suppress(Error):
                database.recover()
            return
        self._written = self._commits = self._reclaimable = 0
        if unhindered:
            self._garbage = 0

    def run(self, repacks: int) -> None:
        database = self._database
        database.recover()
        wide = self.wide.exist(database.writer)
        _platform.return_free_memory()
        database.checkpoint(merge=not wide)
        for _ in range(repacks if wide else 0):
            if not self.wide.repack():
                break
            unhindered = database.await_old_readers(_GRACE_SECONDS)
            database.checkpoint()
            if not unhindered:
                break

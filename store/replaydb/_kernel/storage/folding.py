"""When to have DuckDB checkpoint: fold its write-ahead log into the file, and give back deleted rows' space."""

import time
from contextlib import suppress

import duckdb

from replaydb._core import platform
from replaydb._core.errors import Error
from replaydb._kernel.storage.database import Database, gave_way
from replaydb._kernel.storage.row_groups import GROUP_BYTES, RowGroups

_EVERY_BYTES = GROUP_BYTES
_EVERY_COMMITS = 20_000  # many tiny commits make a log that is slow to replay
_GRACE_SECONDS = 0.05
_RETRY_SECONDS = 1.0


class Folding:
    """Any thread may ask whether one is due. The rest needs the committer's writer lock."""

    def __init__(self, database: Database, row_groups: RowGroups) -> None:
        self._database, self._row_groups = database, row_groups
        self._used = database.used_bytes()
        self._written = 0
        self._commits = 0
        self._garbage = 0  # deleted since a checkpoint that no old reader hindered
        self._reclaimable = 0
        self._unexamined = self._used  # written or deleted since the file was last found to hold little waste
        self._has_repacked = False  # at the last checkpoint, so the file is short of room
        self._not_before = 0.0

    def note(self, written: int, freed: int) -> None:
        self._written += written
        self._garbage += freed
        self._reclaimable += freed
        self._unexamined += max(written, freed)
        self._commits += 1

    def _grown(self) -> int:
        """DuckDB logs a list column's earlier rows again in each transaction, so its log can far outgrow the data."""
        return max(self._written, self._database.placement.wal_bytes())

    def due(self) -> bool:
        grown = max(self._grown(), self._reclaimable) > _EVERY_BYTES or self._commits > _EVERY_COMMITS
        return grown and self._database.keeps_changes

    def run_if_due(self) -> None:
        """A failure loses nothing, since DuckDB's log still has it all."""
        if not self.due():
            return
        database = self._database
        pressed = max(self._garbage, self._grown() // 2) > _EVERY_BYTES + self._used // 6
        if time.monotonic() < self._not_before and not (pressed and not database.broken):
            return
        unhindered = self._outlast_readers(cancel=pressed or self._has_repacked)
        try:
            self.run(2 + 2 * self._garbage // GROUP_BYTES if unhindered else 0)
        except (duckdb.Error, Error) as error:
            database.note(error)
            self._not_before = time.monotonic() + _RETRY_SECONDS
            with suppress(Error):
                database.relieve(error)
                database.recover()
            return
        self._written = self._commits = self._reclaimable = 0
        if unhindered:
            self._garbage = 0

    def _outlast_readers(self, *, cancel: bool) -> bool:
        """Whether no reader is left whose snapshot keeps deleted rows in the file."""
        database = self._database
        if cancel and not database.await_old_readers(_GRACE_SECONDS):
            database.cancel(
                lambda reader: reader.yields and reader.snapshot < database.commits,
                gave_way("space in the file", "raise the budget"),
            )
        return database.await_old_readers(_GRACE_SECONDS)

    def run(self, repacks: int) -> None:
        """`repacks` is how many groups' worth of rows may be moved out of wasteful groups."""
        database, row_groups = self._database, self._row_groups
        database.recover()
        wide = row_groups.are_wide(database.writer)
        if wide:
            row_groups.gather()
        platform.return_free_memory()
        database.checkpoint(merge=not wide)
        self._has_repacked = False
        for _ in range(repacks if self._unexamined > max(GROUP_BYTES // 2, self._used // 8) else 0):
            if not row_groups.repack():
                self._unexamined = 0
                break
            self._has_repacked = True
            unhindered = self._outlast_readers(cancel=True)
            database.checkpoint()
            if not unhindered:
                break
        self._used = database.used_bytes()

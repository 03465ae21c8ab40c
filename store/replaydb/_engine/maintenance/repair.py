"""Making a store with a damaged log open again."""

import os
import re
import shutil
from pathlib import Path

from replaydb import _platform
from replaydb._engine.commit import log, recovery
from replaydb._engine.storage import store_file, upgrade
from replaydb._engine.storage.cursor import Cursor
from replaydb._errors import BadFile


def repair(path: Path) -> tuple[Path | None, int, int]:
    """Cut the logs at their first damaged entry. The caller holds the store's lock.

    Returns the folder of the copy, and how many bytes of the logs were kept and dropped.
    """
    store_file.check_before_opening(path, readonly=False, create=False)
    damage = _damage(path)
    if damage is None and not _commit_log(path).damaged:
        return None, 0, 0
    if damage is not None and not store_file.wal_of(path).exists():
        raise damage
    copy = next(folder for n in range(1, 10**6) if not (folder := path.with_name(f"{path.name}.damaged-{n}")).exists())
    store_file.copy_with_logs(path, copy)
    kept, dropped = _cut_wal(path, damage, copy) if damage else (0, 0)
    contents = _commit_log(path)  # it may still hold commits that were cut from DuckDB's log
    if contents.damaged:
        _cut_commit_log(path, contents)
        kept += sum(record.end - record.start for record in contents.kept)
        dropped += max(1, sum(record.end - record.start for record in contents.lost))
    return copy, kept, dropped


def _cut_wal(path: Path, damage: BadFile | None, copy: Path) -> tuple[int, int]:
    wal = store_file.wal_of(path)
    kept = size = wal.stat().st_size
    while damage is not None and kept:
        named = re.search(r"byte position (\d+)", str(damage))
        kept = int(named[1]) if named and int(named[1]) < kept else kept // 2
        os.truncate(wal, kept)
        damage = _damage(path)
    if damage is not None:  # the fault is in the file itself, so the log goes back as it was
        shutil.copyfile(copy / wal.name, wal)
        shutil.rmtree(copy)
        raise damage
    return kept, size - kept


def _cut_commit_log(path: Path, contents: log.Contents) -> None:
    file = store_file.commit_log_of(path)
    data, draft = file.read_bytes(), file.with_name(f".{file.name}.repaired")
    draft.write_bytes(b"".join(data[record.start : record.end] for record in contents.kept))
    _platform.sync(draft)
    draft.replace(file)
    _platform.sync(path.parent)


def _commit_log(path: Path) -> log.Contents:
    if upgrade.needs_upgrade(path):
        return log.Contents([], [], [], damaged=False)
    with store_file.attached(path, "read") as duck:
        return recovery.read_log(path, Cursor(duck))


def _damage(path: Path) -> BadFile | None:
    try:
        with store_file.attached(path, "read"):
            return None
    except BadFile as error:
        return error

"""Making a store with a damaged or missing log open again."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from replaydb._core import platform
from replaydb._core.errors import BadFile
from replaydb._kernel.commit import log, recovery
from replaydb._kernel.storage import store_file, upgrade
from replaydb._kernel.storage.cursor import Cursor


def repair(path: Path) -> tuple[Path | None, int, int]:
    """Cut the logs at their first damaged entry. The caller holds the store's lock.

    Returns the folder of the copy, and how many bytes of the logs were kept and dropped.
    """
    store_file.check_before_opening(path, readonly=False, create=False)
    damage = _damage(path)
    if damage is None and (contents := _commit_log(path)) and not contents.damaged:
        return None, 0, 0
    if damage is not None and not store_file.wal_of(path).exists():
        raise damage
    copy = next(folder for n in range(1, 10**6) if not (folder := path.with_name(f"{path.name}.damaged-{n}")).exists())
    store_file.copy_with_logs(path, copy)
    if path.stat().st_nlink > 1:  # under its other name it may have its logs, which fit only the file as it is
        _replace(path, path, lambda draft: shutil.copyfile(path, draft))
    kept, dropped = _cut_wal(path, damage, copy) if damage else (0, 0)
    contents = _commit_log(path)  # it may still hold commits that were cut from DuckDB's log
    if contents is None:
        if (foreign := store_file.commit_log_of(path)).exists():
            store_file.set_aside(foreign)
        _replace(path, foreign, Path.touch)
    elif contents.damaged:
        _cut_commit_log(path, contents)
        kept += sum(record.end - record.start for record in contents.kept)
        dropped = max(1, dropped + sum(record.end - record.start for record in contents.lost))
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
    data = file.read_bytes()
    _replace(path, file, lambda draft: draft.write_bytes(b"".join(data[r.start : r.end] for r in contents.kept)))


def _replace(path: Path, file: Path, fill: Callable[[Path], object]) -> None:
    """One of the store's files gets new contents, whole or not at all."""
    (draft := file.with_name(f".{file.name}.repaired")).unlink(missing_ok=True)
    os.close(store_file.create_beside(path, draft))
    fill(draft)
    platform.sync(draft)
    draft.replace(file)
    platform.sync(path.parent)


def _commit_log(path: Path) -> log.Contents | None:
    upgrade.needs_upgrade(path)  # which refuses what is not a store
    with store_file.attached(path, "read") as duck:
        return recovery.read_log(path, Cursor(duck))


def _damage(path: Path) -> BadFile | None:
    try:
        with store_file.attached(path, "read"):
            return None
    except BadFile as error:
        return error

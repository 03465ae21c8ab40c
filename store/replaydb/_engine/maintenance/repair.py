"""Making a store with a damaged log open again."""

import os
import re
import shutil
from pathlib import Path

from replaydb import _platform
from replaydb._engine.storage import store_file
from replaydb._errors import BadFile, StorageFailed


def repair(path: Path) -> tuple[Path | None, int, int]:
    """Cut the write-ahead log at its first damaged entry. The caller holds the store's lock.

    Returns the folder of the copy, and how many bytes of the log were kept and dropped.
    """
    store_file.check_before_opening(path, readonly=False, create=False)
    log, damage = store_file.log_of(path), _damage(path)
    if damage is None:
        return None, 0, 0
    if not log.exists():
        raise damage
    copy = next(folder for n in range(1, 10**6) if not (folder := path.with_name(f"{path.name}.damaged-{n}")).exists())
    size = log.stat().st_size
    try:
        copy.mkdir()
        for file in (path, log):
            _platform.sync(Path(shutil.copy2(file, copy)))
    except OSError as error:
        shutil.rmtree(copy, ignore_errors=True)
        raise StorageFailed(f"Nothing was repaired: a copy must be kept first, and {error.strerror}.") from None
    kept = size
    while damage is not None and kept:
        named = re.search(r"byte position (\d+)", str(damage))
        kept = int(named[1]) if named and int(named[1]) < kept else kept // 2
        os.truncate(log, kept)
        damage = _damage(path)
    if damage is not None:  # the fault is in the file itself, so the log goes back as it was
        shutil.copy2(copy / log.name, log)
        shutil.rmtree(copy)
        raise damage
    return copy, kept, size - kept


def _damage(path: Path) -> BadFile | None:
    try:
        with store_file.attached(path, writable=False):
            return None
    except BadFile as error:
        return error

"""A private copy of a store that cannot be read where it is: it was killed, is of an older format, or is held."""

from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from replaydb._core import features
from replaydb._core.errors import AccessDenied, Error, StorageFailed
from replaydb._kernel.commit.clients import DEFAULT_SILENCE_LIMIT
from replaydb._kernel.open_store import OpenStore
from replaydb._kernel.storage import store_file, views

_PIECE_BYTES = 2**24


def copy(path: Path, folder: Path, proceed: Callable[[], None]) -> bool:
    """Returns whether the copy is the store as a kill at some moment would have left it. `proceed` may raise.

    Each file is copied before those that a writer brings up to date from it, so none is ahead of what it continues.
    """
    store_file.check_before_opening(path, readonly=True, create=False)
    try:
        header = store_file.header(path)
        for file in (*reversed(store_file.logs_of(path)), path):
            with suppress(FileNotFoundError), file.open("rb") as source, (folder / file.name).open("wb") as target:
                while piece := source.read(_PIECE_BYTES):
                    target.write(piece)
                    proceed()
        return header == store_file.header(path)
    except Error:
        raise
    except PermissionError as error:
        raise AccessDenied(f"{error.filename} cannot be read. Check its permissions, or who has it open.") from None
    except OSError as error:
        raise StorageFailed(
            f"{path} can be read only through a copy, and making one in {folder} failed: {error.strerror}. Set TMPDIR "
            "to a disk with room, or run `replaydb upgrade` on the store, after which it is read where it is."
        ) from None


def settle(copied: Path, original: Path, memory_limit: int) -> None:
    """Recover and upgrade the copy, so that its views show all that the store's owner would."""
    features.load("engine")
    try:
        with closing(OpenStore(copied, memory_limit, DEFAULT_SILENCE_LIMIT, readonly=False, create=False)) as store:
            with store.lock:
                for mark in views.MARK_COLUMNS.values():
                    store.registry.load_logged(list(store.registry.entries.values()), mark)
            store.write_back()
    except Error as error:
        raise type(error)(str(error).replace(str(copied), str(original))) from None

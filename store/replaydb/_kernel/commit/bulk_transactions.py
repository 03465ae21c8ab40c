"""Changes set aside on disk, to be applied as one transaction however large they are."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import msgspec

from replaydb._core import families
from replaydb._core.errors import Busy, ConnectionFailed, Error, StorageFailed
from replaydb._kernel.commit.committer import RoomMade
from replaydb._kernel.protocol import Spool

_PARTS = families.decoder(Spool)


@dataclass
class _Spooled:
    client: str
    file: IO[bytes]
    lock: str | None
    sizes: list[int] = field(default_factory=list)


class BulkTransactions:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._spools: dict[str, _Spooled] = {}
        self._starting = threading.Lock()

    def add(self, client: str, part: Spool) -> None:
        try:
            if not part.number and part.token not in self._spools:
                self._start(client, part)
            spool = self._spools.get(part.token)
            if spool is None or part.number > len(spool.sizes):
                raise _lost()
            if part.number == len(spool.sizes):
                spool.sizes.append(spool.file.write(msgspec.msgpack.encode(part)))
                spool.file.flush()
        except Error:  # some of ours are OSErrors too
            raise
        except OSError as error:
            self.cancel(part.token)
            raise StorageFailed(f"Nothing was changed: {error.strerror} in {self._scratch.parent}.") from None

    def _start(self, client: str, part: Spool) -> None:
        with self._starting:
            if part.lock is not None and any(spool.lock == part.lock for spool in list(self._spools.values())):
                raise Busy("Another transaction holds that lock.")
            file = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
            self._spools[part.token] = _Spooled(client, file, part.lock)

    @contextmanager
    def taken(self, token: str, count: int) -> Iterator[Iterator[Spool]]:
        """The parts of a transaction. They are used up, unless it fails in a way that is worth another try."""
        spool = self._spools.pop(token, None)
        if spool is None or len(spool.sizes) != count:
            raise _lost()
        try:
            yield _read(spool)
        except RoomMade:
            self._spools[token] = spool
            raise
        finally:
            if token not in self._spools:
                spool.file.close()

    def cancel(self, token: str) -> None:
        self._spools.pop(token, None)

    def forget(self, client: str) -> None:
        for token, spool in list(self._spools.items()):
            if spool.client == client:
                self.cancel(token)


def _read(spool: _Spooled) -> Iterator[Spool]:
    spool.file.seek(0)
    for size in spool.sizes:
        yield _PARTS.decode(spool.file.read(size))


def _lost() -> ConnectionFailed:
    return ConnectionFailed(
        "The store's owner changed in the middle of the transaction, which is whole or absent. Run it again."
    )

"""What handles need of this layer: an address, which is all that a pickled handle carries, and a connection."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

from replaydb._core.arrays import Array
from replaydb._kernel.protocol import Request, Write

T = TypeVar("T")
Streams = tuple[str, Array | None]  # a name and, for each row, what to add to the number that it ends with


@dataclass(frozen=True)
class Address:
    """Each kind of connection is a subclass."""

    exclusive: ClassVar[bool] = False  # one connection holds the file, so handles in its process must share it

    readonly: bool

    @property
    def location(self) -> str:
        raise NotImplementedError

    def connect(self, *, create: bool) -> Connection:
        """A connection that does nothing until it is first used."""
        raise NotImplementedError


class Connection(Protocol):
    """Safe to use from many threads. Every request sees the writes that were made before it."""

    address: Address
    client: str  # changes in a forked child
    settings_version: int  # changes when some collection's settings may have
    reopens: bool  # close() commits and disconnects, but a later call connects again

    def call(self, request: Request[T]) -> T: ...

    def submit(self, write: Write) -> None:
        """Return at once. The write commits within a second."""

    def post(self, write: Write) -> None:
        """Like `submit`, but the write has left this process on return. Its result or refusal is never known."""

    def apply(self, write: Write) -> Any:
        """Return the write's result once it is in the live state."""

    def stage(
        self, name: str, layout: bytes, ids: bytes, records: bytes, blobs: Sequence[list[bytes]],
        stream: str | None = None, priorities: bytes | None = None, placed_by: Streams | None = None,
    ) -> None:  # fmt: skip
        """Submit packed rows, which may be joined with their neighbours into one write.

        On shards, each row goes where its stream in `placed_by` lies. The rest is Append's.
        """

    def take_ids(self, count: int) -> int:
        """The first of `count` consecutive ids. It raises if an earlier write has failed."""

    def push(self) -> None:
        """Make the submitted writes visible to other clients."""

    def flush(self) -> None: ...

    def close(self) -> None: ...

    def abort(self) -> None:
        """Let go of everything after a failed open."""

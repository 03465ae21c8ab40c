"""What only buffers need."""

from replaydb._kernel.protocol.base import Command


class Refresh(Command[int]):
    once = True
    name: str


class Pin(Command[int]):
    once = True
    name: str
    ids: bytes
    pinned: bool = True

"""Sampling by a client that can map the owner's cache. `_core/rows/mapped.py` describes the files."""

from msgspec import Struct


class Mapping(Struct, frozen=True, array_like=True):
    """Goes with a sample whose rows may be sent as their places in the cache."""

    repeats: bool = False  # the last answer's rows had gone when the client looked, so they are wanted whole
    draws: bool = False  # it would make such draws by itself if it could
    adding: bool = False  # it draws between its own adds, and so needs to know what they will evict
    proposed: bytes = b""  # ids of uniform draws that it made itself, which stand if their rows are still held


class SharedFiles(Struct, array_like=True):
    token: int
    process: int
    lifeline: int  # this and the next three are descriptors in that process
    control: int
    records: int
    heap: int


class Marked(Struct, array_like=True):
    """The rows that meet the sample's filter have this bit in their slots' states, for as long as the version lasts."""

    bit: int
    population: int
    victims: bytes  # for each of the next victims in turn, 1 if it is such a row
    condition: bytes  # a Condition, with which the client tests the rows that it adds


class Places(Struct, array_like=True):
    files: SharedFiles
    slots: bytes  # int32
    version: int
    rewrites: int
    marked: Marked | None = None

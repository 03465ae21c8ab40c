"""What an import reports."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

Progress = Callable[[int, int], object]  # given the rows done and their total


@dataclass(frozen=True)
class Imported:
    """What `Store.import_file` did."""

    name: str
    kind: str  # "buffer", "search", "episodes" or "study"
    read: int  # the rows in the file
    kept: int = 0  # those of them that the collection holds now
    evicted: int = 0  # rows, old or new, that the collection's limits pushed out
    failed: int = 0  # trials with no score, which go to the ledger alone
    skipped: int = 0  # unfinished trials, rows without an action, and the worse of a repeated action's rows
    already: bool = False  # the file had been imported before, so nothing was changed
    notes: tuple[str, ...] = ()  # each choice that was made in reading the file
    _: KW_ONLY
    episodes: int = 0  # those that the rows make up, in an episode set

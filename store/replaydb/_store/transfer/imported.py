"""What an import reports."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

Progress = Callable[[int, int], object]  # given the rows done and their total


@dataclass(frozen=True)
class Imported:
    """What `Store.import_file` did.

    Attributes:
        name, kind: The collection that was filled: a "buffer", a "search", "episodes" or a "study".
        read: The number of rows in the file.
        kept: How many of them the collection holds now.
        evicted: How many rows, old or new, the collection's limits pushed out.
        failed: How many trials had no score or were infeasible, and so went to the history alone.
        skipped: How many rows were unfinished trials, trials that add nothing to the search, or steps that led nowhere.
        already: Whether the file had been imported before, so that nothing was changed.
        notes: Each choice that was made in reading the file.
        episodes: In an episode set, how many episodes the rows make up.
    """

    name: str
    kind: str
    read: int
    kept: int = 0
    evicted: int = 0
    failed: int = 0
    skipped: int = 0
    already: bool = False
    notes: tuple[str, ...] = ()
    _: KW_ONLY
    episodes: int = 0

"""What each worker has been told, kept where a kill cannot take it."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import replaydb

Note = Callable[..., None]
Notes = dict[str, list[tuple[Any, ...]]]  # by kind, each with its worker's number in front
Role = Callable[[replaydb.Store, int, Note], Iterator[None]]  # it yields wherever it may be told to stop


def notebook(folder: Path, worker: int) -> Note:
    """Notes go straight to the kernel."""
    file = os.open(folder / f"{worker}.notes", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(*event: Any) -> None:
        os.write(file, json.dumps(event).encode() + b"\n")

    return note


def read_notes(folder: Path) -> Notes:
    events = defaultdict(list)
    for file in folder.glob("*.notes"):
        for line in file.read_text().split("\n")[:-1]:
            kind, *details = json.loads(line)
            events[kind].append((int(file.stem), *details))
    return events

"""The services that every part of one engine shares."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from replaydb._kernel.commit.clients import Ids
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.rows.cache import CacheFiles, Memory
from replaydb._kernel.rows.sql_order import SqlOrder


@dataclass
class Context:
    committer: Committer
    memory: Memory
    files: CacheFiles
    sql_order: SqlOrder = field(default_factory=SqlOrder)
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    chores: dict[object, Callable[[], None]] = field(default_factory=dict)  # optional work, for when a reply has gone
    ids: Ids = field(init=False)

    def announce(self) -> None:
        self.committer.lock.announce()

"""A persistent replay store for reinforcement learning and long black-box searches.

`open` gives a `Store`, which is one file of named collections. A `Buffer` holds rows, a `Search` holds scored
actions, and `Episodes` holds trajectories. Reads return a `Batch` of numpy columns.

>>> with replaydb.open("run.duckdb") as store:
...     store.search("tuning").evaluate({"depth": 3}, lambda action: action["depth"] / 10)
0.3

Every error derives from `Error`. Any call raises InvalidInput for an argument that it refuses, AccessDenied for a
write to a read-only store, and Closed after `close`, so the docstrings list only their other errors. In their
examples, `db` is an open and empty store, and `np` is numpy.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from replaydb import _saved_names  # noqa: F401
from replaydb._client.batch import Batch
from replaydb._client.state import State
from replaydb._core.errors import (
    AccessDenied,
    BadFile,
    Busy,
    ClaimLost,
    Closed,
    ConnectionFailed,
    Empty,
    Error,
    FileMissing,
    GaveUp,
    InvalidInput,
    InvalidType,
    NotFound,
    QueryFailed,
    StorageFailed,
    Timeout,
)
from replaydb._core.rows.fields import Field
from replaydb._features.buffers.handle import Buffer
from replaydb._features.embeddings.quantizer import Quantizer
from replaydb._features.episodes.handle import Episodes
from replaydb._features.episodes.hindsight import Hindsight
from replaydb._features.episodes.vector import VectorWriter
from replaydb._features.episodes.writer import EpisodeWriter
from replaydb._features.queues.lease import Lease
from replaydb._features.searches.handle import Search
from replaydb._features.searches.job import Job
from replaydb._features.searches.result import Result
from replaydb._kernel.protocol import VERSION, Stats
from replaydb._store.closed import Repair, merge, repair, upgrade
from replaydb._store.handle import Checkpoint, Store
from replaydb._store.mixture import Mixture
from replaydb._store.opening import open
from replaydb._store.transfer.imported import Imported
from replaydb.dbapi import Connection, apilevel, connect, paramstyle, threadsafety

__version__ = VERSION
__all__ = [
    "AccessDenied",
    "BadFile",
    "Batch",
    "Buffer",
    "Busy",
    "Checkpoint",
    "ClaimLost",
    "Closed",
    "Connection",
    "ConnectionFailed",
    "Empty",
    "EpisodeWriter",
    "Episodes",
    "Error",
    "Field",
    "FileMissing",
    "GaveUp",
    "Hindsight",
    "Imported",
    "InvalidInput",
    "InvalidType",
    "Job",
    "Lease",
    "Mixture",
    "NotFound",
    "Quantizer",
    "QueryFailed",
    "Repair",
    "Result",
    "Search",
    "State",
    "Stats",
    "StorageFailed",
    "Store",
    "Timeout",
    "VectorWriter",
    "apilevel",
    "connect",
    "merge",
    "open",
    "paramstyle",
    "repair",
    "threadsafety",
    "upgrade",
]

_INTEGRATIONS = ("gym", "minari", "optuna", "ray", "sb3", "stages", "torch", "torchrl", "tracker")

if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists

    def __getattr__(name: str) -> ModuleType:
        """An integration is imported when it is first named, since its library is optional and slow to import."""
        if name not in _INTEGRATIONS:
            raise AttributeError(f"module 'replaydb' has no attribute {name!r}")
        return import_module(f"replaydb.{name}")

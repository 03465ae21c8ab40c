"""A search's record of every attempt, which outlives eviction."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.structures.digests import DigestMap
from replaydb._engine.commit.changes import AttemptEnded, now
from replaydb._engine.rows.context import Context
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor, name_of

LONGEST_ACTION = 1024
LONGEST_ERROR = 16_384
ATTEMPT_BYTES = 128  # counted for each attempt, beside its action string and its error
SIZE_SQL = f"{ATTEMPT_BYTES} + coalesce(strlen(action), 0) + coalesce(strlen(error), 0)"
BEST_SQL = "{}(score) FILTER (final AND source != 'lookup')"

_TABLE = name_of(schema.attempts)


@dataclass(frozen=True, slots=True)
class Attempt:
    """Who tried an action, and under which token."""

    worker: str
    token: str
    source: str  # "claim", "record" or "lookup"
    started: int | None = None
    error: str | None = None


def short(action: bytes) -> str | None:
    return action.decode() if len(action) <= LONGEST_ACTION else None


class Ledger:
    def __init__(self, context: Context, collection: int, goal: str) -> None:
        self.last_commit = 0  # the one that holds the latest result
        self._context, self._collection, self._goal = context, collection, goal

    def load(self, cursor: Cursor) -> None:
        mine = f"FROM {_TABLE} WHERE collection = {self._collection}"
        ((self.nbytes, self.best, setbacks),) = cursor.all(
            f"SELECT coalesce(sum({SIZE_SQL}), 0), {BEST_SQL.format(self._goal)}, count(*) FILTER (NOT final) {mine}"
        )
        digests: list[bytes] = []
        scores: list[Array] = [np.zeros(0)]
        ids, numbers = [NO_POSITIONS], [NO_POSITIONS]
        results = f"SELECT digest, coalesce(score, 'nan'), row_id, number {mine} AND final"
        for batch in cursor.batches(results) if self.nbytes else ():
            digests.append(batch.column(0).cast(pa.binary(16)).buffers()[1].to_pybytes()[: 16 * len(batch)])
            for into, column in zip((scores, ids, numbers), batch.columns[1:], strict=True):
                into.append(column.to_numpy())
        latest_first = np.concatenate(numbers).argsort()[::-1]
        self.results = DigestMap(
            np.frombuffer(b"".join(digests), "S16")[latest_first].tobytes(),
            np.concatenate(scores)[latest_first],
            np.concatenate(ids)[latest_first],
        )
        self.setbacks: Counter[tuple[bytes, str]] = Counter()  # lost and failed attempts at unfinished actions
        unfinished = f"SELECT digest, status, count(*) {mine} AND NOT final AND status != 'released' GROUP BY ALL"
        for digest, status, count in cursor.all(unfinished) if setbacks else ():
            self.setbacks[digest, status] = count
        self._context.memory.need(self, self.results.nbytes)

    def close(self) -> None:
        self._context.memory.need(self, 0)

    def finish(self, digest: bytes, action: bytes, score: float, row_id: int, attempt: Attempt) -> None:
        self.results.set(digest, score, row_id)
        self._context.memory.need(self, self.results.nbytes)
        failed = math.isnan(score)
        if not failed and attempt.source != "lookup":
            better = max if self._goal == "max" else min
            self.best = score if self.best is None else better(self.best, score)
        self._log(digest, short(action), "failed" if failed else "done", attempt, None if failed else score, row_id)
        self.last_commit = self._context.committer.latest

    def abandon(self, digest: bytes, action: str | None, status: str, attempt: Attempt) -> None:
        """An attempt that ended with no result, so the action may be tried again."""
        if status != "released":
            self.setbacks[digest, status] += 1
        self._log(digest, action, status, attempt, None, None)

    def _log(
        self, digest: bytes, action: str | None, status: str, attempt: Attempt, score: float | None, row_id: int | None
    ) -> None:
        committer = self._context.committer
        error = attempt.error and attempt.error[-LONGEST_ERROR:]
        text_bytes = sum(len(text.encode()) for text in (action, error) if text)
        ended = AttemptEnded(
            committer.next_number(), self._collection, digest, action, status, attempt.source,
            row_id is not None, score, row_id, attempt.worker, attempt.token, attempt.started, now(), error,
        )  # fmt: skip
        committer.record(ended, text_bytes)
        self.nbytes += ATTEMPT_BYTES + text_bytes
        self._context.announce()


def has_result(cursor: Cursor, token: str) -> bool:
    return cursor.one(f"SELECT 1 FROM {_TABLE} WHERE token = ? AND final LIMIT 1", [token]) is not None

"""A search's live state: the replay pool, the ledger, the on-policy window, claims and the queue."""

from collections.abc import Iterator

import msgspec
import numpy as np

from replaydb._core import actions
from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Rows
from replaydb._engine.commit.clients import Holder
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.search.claims import Claims, Running
from replaydb._engine.kinds.search.ledger import Attempt, Ledger
from replaydb._engine.kinds.search.queue import Queue
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.index import MERIT
from replaydb._engine.rows.rowset import RowSet
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.entry import Entry
from replaydb._errors import GaveUp, InvalidInput
from replaydb._protocol import Drawn, Granted, Held, Known, Stats

ACTION, SCORE, RANK, ON_POLICY = ("action_str",), ("score",), ("rank",), ("on_policy",)


class LiveSearch(LiveBuffer):
    def __init__(self, context: Context, entry: Entry, claims: Claims) -> None:
        super().__init__(context, entry)
        self.ledger = Ledger(context, entry.id, self.settings.goal)
        self._claims = claims
        self._window = RowSet(context, entry.table("recent"))
        self._queue = Queue(context.committer, entry.id)

    def _load_parts(self, cursor: Cursor) -> None:
        for part in (self.ledger, self._window, self._queue):
            part.load(cursor)

    def close(self) -> None:
        super().close()
        self.ledger.close()
        self._window.close()

    def rowsets(self) -> list[RowSet]:
        return [*super().rowsets(), self._window]

    def stats(self) -> Stats:
        ledger = self.ledger
        return msgspec.structs.replace(
            super().stats(), evaluated=len(ledger.results), ledger_bytes=ledger.nbytes, best=ledger.best,
            running=self._claims.counts[self.entry.id], queued=len(self._queue),
        )  # fmt: skip

    def enforce_limits(self) -> None:
        super().enforce_limits()
        if (excess := len(self._window) - self.settings.window) > 0:
            self._window.remove(self._window.index.nth(np.arange(excess)))

    # Results

    def record(self, rows: Rows, attempt: Attempt, replay: bool) -> None:
        rows = self.conformed(rows).take(np.arange(len(rows)))
        if rows.absent(ACTION).any() or rows.absent(SCORE).any():
            raise InvalidInput("A result needs an action and a score.")
        rows = self.encoded(rows)
        self._rank(rows)
        digests = [actions.digest(action) for action in rows.stored(ACTION)]
        for start, stop in _runs_without_repeats(digests):
            self._record_distinct(rows.between(start, stop), digests[start:stop], attempt, replay)

    def _rank(self, rows: Rows) -> None:
        ranks = actions.ranks(rows.stored(SCORE), self.settings.goal, self.settings.reference)
        rows.assign(RANK, np.where(np.isnan(ranks), 0, ranks), np.isnan(ranks))

    def _record_distinct(self, rows: Rows, digests: list[bytes], attempt: Attempt, replay: bool) -> None:
        on_policy, failed = np.flatnonzero(rows.stored(ON_POLICY)), np.isnan(rows.stored(SCORE))
        positions = self._adopt_known(rows, digests)
        if self.embeddings:
            self.embeddings.compressed.forget(rows.ids)
        for digest, action, score, row_id in zip(
            digests, rows.stored(ACTION), rows.stored(SCORE).tolist(), rows.ids.tolist(), strict=True
        ):
            self.ledger.finish(digest, action, score, row_id, attempt)
            self._queue.discard(digest)
        if len(on_policy):
            self._window.append(rows.take(on_policy))
        held = positions >= 0
        if len(withdrawn := positions[held & failed]):
            self.rows.remove(withdrawn)
        if len(changed := np.flatnonzero(held & ~failed)):
            self.rows.replace(positions[changed], rows.take(changed))
            self.evict_oversized(positions[changed])
        if replay and len(fresh := np.flatnonzero(~held & ~failed)):
            self.append(rows.take(fresh), [1] * len(fresh))
        else:
            self.enforce_limits()

    def _adopt_known(self, rows: Rows, digests: list[bytes]) -> Array:
        """Give known actions their old ids and the fields that were left out. Returns their positions, or -1."""
        known = {n: result[1] for n, digest in enumerate(digests) if (result := self.ledger.results.get(digest))}
        if not known:
            return np.full(len(rows), -1)
        rows.ids[list(known)] = list(known.values())
        positions = self.index.find_ids(rows.ids)
        if len(held := np.flatnonzero(positions >= 0)):
            old = self.rows.read(positions[held], unlock=False)
            merged = rows.take(held)
            for path in rows.layout.number.keys() - {RANK}:
                if (left_out := merged.absent(path)).any():
                    values = merged.stored(path).copy()
                    values[left_out] = old.stored(path)[left_out]
                    merged.assign(path, values, left_out & old.absent(path))
            rows.put(held, merged)
        return positions

    def revisit(self, action: bytes) -> None:
        if (result := self.ledger.results.get(digest := actions.digest(action))) is None:
            return
        rows = Rows.blank(self.rows.layout, np.zeros(1, np.int64))
        for path, value in ((ACTION, action), (SCORE, result[0]), (ON_POLICY, True)):
            rows.assign(path, value)
        self._rank(rows)
        self._adopt_known(rows, [digest])
        self._window.append(rows)
        self.enforce_limits()

    def lookup(self, digest: bytes) -> Known | None:
        result = self.ledger.results.get(digest)
        return None if result is None else Known(result[0])

    def contains(self, digest: bytes) -> bool:
        result = self.ledger.results.get(digest)
        return result is not None and bool(self.index.find_ids(np.array([result[1]]))[0] >= 0)

    def recent(self, count: int) -> Drawn:
        size = len(self._window)
        rows = self._window.read(self._window.index.nth(np.arange(max(0, size - count), size)))
        return Drawn(self.decoded(rows).pack())

    def ranked_at_least(self, positions: Array, min_rank: float | None) -> Array:
        if min_rank is None or self.settings.reference is None:
            return positions
        scores = self.scores(self.index[MERIT][positions])
        qualified: Array = positions[actions.ranks(scores, self.settings.goal, self.settings.reference) >= min_rank]
        return qualified

    # Claims

    def claim(self, token: str, action: bytes, holder: Holder) -> Known | Granted | Held:
        digest = actions.digest(action)
        running = self._claims.on(self.entry.id, digest)
        if running and running.token == token:
            return Granted(b"")
        if known := self.lookup(digest):
            return known
        if running:
            return Held(f"{running.holder.worker} to finish evaluating the same action")
        if (lost := self.ledger.setbacks[digest, "lost"]) >= self.settings.max_attempts:
            raise GaveUp(
                f"{lost} workers have died while evaluating {action[:200].decode(errors='replace')}. Record a "
                "score for it (NaN marks it failed), or raise the search's max_attempts to try again."
            )
        self._grant(token, digest, action, holder)
        return Granted(b"")

    def take(self, token: str, holder: Holder) -> Granted | Held | None:
        if running := self._claims.by_token.get(token):
            return Granted(self._queue.action(running.digest))
        setbacks, limit = self.ledger.setbacks, self.settings.max_attempts
        digest = self._queue.first_free(
            lambda digest: self._claims.on(self.entry.id, digest),
            lambda digest: setbacks[digest, "lost"] + setbacks[digest, "failed"] >= limit,
        )
        if digest is None:
            return None if self._queue.exhausted else Held("the queued actions that other workers are evaluating")
        self._grant(token, digest, self._queue.action(digest), holder)
        return Granted(self._queue.action(digest))

    def _grant(self, token: str, digest: bytes, action: bytes, holder: Holder) -> None:
        if self._claims.has_ended(token) or token in self._claims.by_token:
            raise InvalidInput("The claim's token has been used before.")
        self._claims.grant(token, self.entry.id, digest, action, holder)

    def abandon(self, claim: Running, status: str, error: str | None) -> None:
        self._claims.end(claim.token)
        self.ledger.abandon(claim.digest, claim.action, status, claim.attempt(error))

    def enqueue(self, encoded: list[bytes]) -> int:
        unknown = ((d, action) for action in encoded if self.ledger.results.get(d := actions.digest(action)) is None)
        added = sum(self._queue.add(digest, action) for digest, action in unknown)
        self.context.announce()
        return added


def _runs_without_repeats(digests: list[bytes]) -> Iterator[tuple[int, int]]:
    start, seen = 0, set[bytes]()
    for offset, digest in enumerate(digests):
        if digest in seen:
            yield start, offset
            start, seen = offset, set()
        seen.add(digest)
    if digests:
        yield start, len(digests)

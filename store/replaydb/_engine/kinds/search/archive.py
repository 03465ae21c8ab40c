"""All that a search knows of its results, evicted or not: the ledger, the history of their fields, and the front."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replaydb._core import score_keys
from replaydb._core.actions import split_digests
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._core.search.niches import leaders, niche_keys, niche_paths
from replaydb._core.settings import FORM
from replaydb._engine.kinds.search.front import Front
from replaydb._engine.kinds.search.history import LONGEST_VALUE, MOST_NUMBERS, History
from replaydb._engine.kinds.search.ledger import Attempt, Ledger, Outcome
from replaydb._engine.kinds.search.recording import ACTION, SCORE, Objectives, rank
from replaydb._engine.kinds.search.results import COUNTS, HAS_FIELDS, ONE_DRAW, REPLAYS, Draws, draws_with, mean_with
from replaydb._engine.rows.context import Context
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.entry import Entry


@dataclass(slots=True)
class Arrivals:
    """New results for distinct actions. The rows are in the layout that users see."""

    rows: Rows
    digests: list[bytes]
    parents: Sequence[bytes]  # of each, or empty if none has any
    attempt: Attempt
    replay: bool
    repeat: bool  # each is one more draw of its action's result


class Archive:
    """Every method needs the engine's lock."""

    def __init__(self, context: Context, entry: Entry) -> None:
        self.ledger = Ledger(context, entry)
        self.history = History(context.committer, entry)
        self.objectives = Objectives(entry.settings)
        self.front: Front | None = None
        self.left_out = ""  # what the history has had to leave out since this was last reset
        self._context, self._entry, self._settings = context, entry, entry.settings

    def load(self, cursor: Cursor) -> None:
        self.ledger.load(cursor)
        self.results = results = self.ledger.results
        paths = self.objectives.paths + niche_paths(self._settings.niche or (), self._entry.specs)
        if paths and results.ordinals.end:
            order = results["number"].argsort()
            for numbers, rows in self.history.scan(cursor, paths):
                found, ordinals = self.ledger.ordinals_of(numbers, order)
                rows = rows.take(found).conformed(self._entry.layout.only({SCORE, *paths}))
                rows.assign(SCORE, results["score"][ordinals])
                self._note_values(ordinals, rows)
        if self.objectives.paths:
            results["objectives"][:, 0] = results["score"]
            self.front = Front(results, self.objectives.goals)

    def _note_values(self, ordinals: Array | list[int], rows: Rows) -> None:
        if self.objectives.paths:
            self.results["objectives"][ordinals] = self.objectives.values(rows)
        if self._settings.niche:
            self.results["niche"][ordinals] = niche_keys(rows, self._settings.niche)

    # Writing

    def add(self, arrivals: Arrivals, ordinals: list[int | None], standing: list[int]) -> Array:
        """Enter the results, whose actions have these ordinals, and give the rows their means.

        `standing` lists the offsets of those that had a result already. Returns the ordinals of other results that
        have come onto the front, since one that hid them has changed.
        """
        rows, attempt, count = arrivals.rows, arrivals.attempt, len(ordinals)
        drawn = rows.stored(SCORE).tolist()
        own = [*map(self.objectives.as_json, self.objectives.values(rows).tolist())] if self.front else [None] * count
        draws = self._average(rows, ordinals, standing) if arrivals.repeat else {}
        scores, numbers = rows.stored(SCORE).tolist(), [self._context.committer.next_number() for _ in ordinals]
        sizes = self._keep_fields(arrivals, np.array(numbers), standing) if self.history.paths else [0] * count
        texts, ids = rows.stored(ACTION), rows.ids.tolist()
        forms = rows.stored(FORM) if FORM in rows.layout.number else [b""] * count
        filled, first_draw = [], ONE_DRAW if arrivals.repeat else None
        for n, ordinal in enumerate(ordinals):
            parents = arrivals.parents[n] if arrivals.parents else b""
            if ordinal is not None and (n in draws or not parents):
                parents = self.results.parents(ordinal) or parents
            outcome = Outcome(
                arrivals.digests[n], ordinal, texts[n], forms[n], ids[n], drawn[n], scores[n], draws.get(n, first_draw),
                own[n], parents, arrivals.replay, sizes[n],
            )  # fmt: skip
            filled.append(self.ledger.finish(numbers[n], outcome, attempt))
        self._note_long_actions(texts)
        self._note_values(filled, rows)
        self.ledger.account()
        return self.front.update(np.array(filled), all_new=not standing) if self.front else NO_POSITIONS

    def _average(self, rows: Rows, ordinals: list[int | None], standing: list[int]) -> dict[int, Draws]:
        """A draw adds to a result that has a score, and replaces a failure."""
        draws, scores = {}, rows.stored(SCORE)
        for n in standing:
            if (ordinal := ordinals[n]) is None or math.isnan(mean := self.results.get(ordinal).score):
                continue
            before, draw = self.results.draws(ordinal), scores.item(n)
            draws[n], scores[n] = draws_with(mean, before, draw), mean_with(mean, before.repeats, draw)
            for column, path in enumerate(self.objectives.paths):
                if path != SCORE:
                    values, mean = rows.stored(path), self.results["objectives"].item(ordinal, column)
                    values[n] = mean_with(mean, before.repeats, values.item(n))
                    scores[n] = math.nan if math.isnan(values[n]) else scores[n]
        return draws

    def _keep_fields(self, arrivals: Arrivals, numbers: Array, standing: list[int]) -> list[int]:
        """A result that may yet enter the pool, or that a failure takes out of it, has no other copy of its fields."""
        whole, is_lookup = None, arrivals.attempt.source == "lookup"
        if standing or is_lookup:
            whole = np.full(len(numbers), is_lookup)
            whole[standing] |= np.isnan(arrivals.rows.stored(SCORE)[standing])
        sizes, left_out = self.history.write(arrivals.rows, numbers, whole)
        if left_out:
            self._note_large_fields(left_out)
        kept: list[int] = sizes.tolist()
        return kept

    def _note_large_fields(self, paths: list[Path]) -> None:
        names = ", ".join(repr(".".join(path)) for path in paths[:5])
        self.left_out = (
            f"The history of {self._entry.name!r} leaves out large values of {names} (over {MOST_NUMBERS} numbers or "
            f"{LONGEST_VALUE:,} bytes), so they go when their sample is evicted. history='full' keeps everything."
        )

    def _note_long_actions(self, texts: Array) -> None:
        if max(map(len, texts)) > self.ledger.longest_action:
            self.left_out = (
                f"The history of {self._entry.name!r} leaves out actions of over {self.ledger.longest_action:,} bytes, "
                "so only their scores outlive eviction. history='full' keeps everything."
            )

    # Reading

    def read(self, ordinals: Array, *, unlock: bool) -> Rows:
        """The results as far as the history has them."""
        results = self.results
        scores, with_fields = results["score"][ordinals], results["flags"][ordinals] & HAS_FIELDS != 0
        rows = self.history.read(results["number"][ordinals], results["id"][ordinals], with_fields, unlock=unlock)
        rows.assign(SCORE, scores)
        rank(rows, self._settings)
        return rows

    def belongs_in_pool(self, ordinals: Array) -> Array:
        belongs: Array = self.results["flags"][ordinals] & (COUNTS | REPLAYS) == COUNTS | REPLAYS
        return belongs

    def elites(self, niches: Array) -> Array:
        """The ordinals of the `keep_best` best results of each of these niches."""
        keys = self.results["niche"]
        ordinals = np.flatnonzero(np.isin(keys, niches, kind="sort"))
        ordinals = ordinals[self.belongs_in_pool(ordinals)]
        merits = score_keys.merits(self.results["score"][ordinals], np.zeros(len(ordinals), bool), self._settings.goal)
        best: Array = ordinals[leaders(keys[ordinals], merits, self._settings.keep_best)]
        return best

    def ancestry(self, digests: list[bytes]) -> dict[bytes, bytes]:
        """The parents of these actions and of all their ancestors, for each that has had a result."""
        found: dict[bytes, bytes] = {}
        pending = list(digests)
        while pending:
            if (digest := pending.pop()) not in found and (ordinal := self.results.ordinals.get(digest)) is not None:
                parents = found[digest] = self.results.parents(ordinal)
                pending += split_digests(parents)
        return found

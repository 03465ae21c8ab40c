"""All that a search knows of its results, evicted or not: the ledger, the history of their fields, and the fronts."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from replaydb._core import score_keys
from replaydb._core.actions import split_digests
from replaydb._core.arrays import NO_POSITIONS, Array, objects
from replaydb._core.niches import leaders, niche_keys, niche_paths
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Layout, Rows
from replaydb._core.settings import FORM, VERSION
from replaydb._features.searches import versions
from replaydb._features.searches.engine.fronts import Fronts
from replaydb._features.searches.engine.history import History
from replaydb._features.searches.engine.history_view import LONGEST_VALUE, MOST_NUMBERS
from replaydb._features.searches.engine.ledger import Attempt, Ledger, Outcome
from replaydb._features.searches.engine.recording import ACTION, ON_POLICY, SCORE, Objectives, rank
from replaydb._features.searches.engine.results import (
    COUNTS,
    HAS_FIELDS,
    INFEASIBLE,
    ONE_DRAW,
    REPLAYS,
    Draws,
    draws_with,
    mean_with,
)
from replaydb._kernel.rows.context import Context
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry

T = TypeVar("T")

_REMEMBERED_BYTES = 4 * 2**20


class Details(NamedTuple):
    """What a result has beside its row."""

    parents: bytes = b""
    draws: Draws | None = None  # if its score is a mean already
    any_spelling: bool = False
    finished: int | None = None
    feasible: bool = True


@dataclass(slots=True)
class Arrivals:
    """New results. The rows are in the layout that users see."""

    rows: Rows
    digests: list[bytes]
    versions: list[str]
    details: list[Details]
    attempts: list[Attempt]
    replay: bool
    repeat: bool  # each is one more draw of its action's result
    are_plain: bool = False  # once they are in the archive: all are for the pool, and none for the window

    def only(self, some: Array) -> "Arrivals":
        def of(values: list[T]) -> list[T]:
            return [values[n] for n in some]

        lists = of(self.digests), of(self.versions), of(self.details), of(self.attempts)
        return Arrivals(self.rows.take(some), *lists, self.replay, self.repeat)


class Archive:
    """Every method needs the engine's lock."""

    def __init__(self, context: Context, entry: Entry) -> None:
        self.ledger = Ledger(context, entry)
        self.history = History(context.committer, entry)
        self.objectives = Objectives(entry.settings)
        self.fronts: Fronts | None = None  # if it has objectives
        self.left_out = ""  # what the history has had to leave out since this was last reset
        self._context, self._entry, self._settings = context, entry, entry.settings
        self._remembered: tuple[dict[int, int], Rows] = {}, Rows.blank(entry.layout, NO_POSITIONS)  # by attempt
        self._annotations = 0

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
            self.fronts = Fronts(results, self.objectives.goals)

    def _note_values(self, ordinals: Array | list[int], rows: Rows) -> None:
        if self.objectives.paths:
            self.results["objectives"][ordinals] = self.objectives.values(rows)
        if self._settings.niche:
            self._note_niches(ordinals, rows)

    def _note_niches(self, ordinals: Array | list[int], rows: Rows) -> None:
        keys = niche_keys(rows, self._settings.niche or ())
        if len(self._settings.versions) > 1:
            keys = versions.own_niches(keys, list(map(self.ledger.version_of, ordinals)))
        self.results["niche"][ordinals] = keys

    # Writing

    def add(self, arrivals: Arrivals, ordinals: list[int | None], standing: list[int]) -> Array:
        """Enter the results, whose actions are distinct and have these ordinals, and give the rows their means.

        `standing` lists the offsets of those that had a result already. Returns the ordinals of other results that
        have come onto the front, since one that hid them has changed.
        """
        rows, count = arrivals.rows, len(ordinals)
        drawn = rows.stored(SCORE).tolist()
        own = [*map(self.objectives.as_json, self.objectives.values(rows).tolist())] if self.fronts else [None] * count
        draws = self._average(arrivals, ordinals, standing) if arrivals.repeat else {}
        scores = rows.stored(SCORE).tolist() if draws else drawn
        numbers = [self._context.committer.next_number() for _ in ordinals]
        each = zip(scores, arrivals.details, strict=True)
        kept_out = [not (arrivals.replay and given.feasible) or math.isnan(score) for score, given in each]
        # A result that does not enter the pool has no other copy of its action and fields.
        whole = kept_out if self._settings.history == "standard" else [False] * count
        sizes = self._keep_fields(rows, np.array(numbers), whole) if self.history.paths else [0] * count
        on_policy = rows.stored(ON_POLICY).tolist()
        texts, ids = rows.stored(ACTION).tolist(), rows.ids.tolist()
        forms = rows.stored(FORM) if FORM in rows.layout.number else [b""] * count
        filled, first_draw = [], ONE_DRAW if arrivals.repeat else None
        for n, ordinal in enumerate(ordinals):
            parents, given_draws, any_spelling, finished, feasible = arrivals.details[n]
            if ordinal is not None and (n in draws or not parents):
                parents = self.results.parents(ordinal) or parents
            outcome = Outcome(
                arrivals.digests[n], ordinal, texts[n], forms[n], ids[n], drawn[n], scores[n],
                draws.get(n, given_draws or first_draw), own[n], parents, arrivals.replay, sizes[n], whole[n],
                on_policy[n], any_spelling, finished, arrivals.versions[n], feasible,
            )  # fmt: skip
            filled.append(self.ledger.finish(numbers[n], outcome, arrivals.attempts[n]))
        if max(map(len, texts)) > self.ledger.longest_action:
            self._note_long_actions([text for text, is_whole in zip(texts, whole, strict=True) if not is_whole])
        if self.fronts or self._settings.niche:
            self._note_values(filled, rows)
        arrivals.are_plain = not (any(on_policy) or any(kept_out))
        self.ledger.finished([text for text, ordinal in zip(texts, ordinals, strict=True) if ordinal is None])
        return self.fronts.update(np.array(filled), all_new=not standing) if self.fronts else NO_POSITIONS

    def _average(self, arrivals: Arrivals, ordinals: list[int | None], standing: list[int]) -> dict[int, Draws]:
        """A draw adds to a result that has a score, and replaces a failure. One infeasible draw makes it infeasible."""
        rows = arrivals.rows
        draws, scores = {}, rows.stored(SCORE)
        for n in standing:
            if (ordinal := ordinals[n]) is None or math.isnan(mean := self.results.get(ordinal).score):
                continue
            if self.results.get(ordinal).flags & INFEASIBLE:
                arrivals.details[n] = arrivals.details[n]._replace(feasible=False)
            before, draw, more = self.results.draws(ordinal), scores.item(n), arrivals.details[n].draws or ONE_DRAW
            draws[n] = draws_with(mean, before, draw, more)
            scores[n] = mean_with(mean, before.repeats, draw, more.repeats)
            for column, path in enumerate(self.objectives.paths):
                if path != SCORE:
                    values, mean = rows.stored(path), self.results["objectives"].item(ordinal, column)
                    values[n] = mean_with(mean, before.repeats, values.item(n), more.repeats)
                    scores[n] = math.nan if math.isnan(values[n]) else scores[n]
        return draws

    def annotate(self, ordinal: int, old: Rows, old_bytes: int, patch: Rows, *, is_held: bool) -> None:
        """`old` is the result as the history has it. Unless the pool holds it, the patch has no other copy."""
        new = old.copy()
        new.patch(slice(None), patch)
        trimmed = patch.layout.number.keys() if is_held else set()
        size, left_out = self.history.rewrite(new, self.results.get(ordinal).number, trimmed)
        self.ledger.annotate(ordinal, old_bytes, size)
        self._remembered, self._annotations = ({}, new.between(0, 0)), self._annotations + 1
        if left_out:
            self._note_large_fields(left_out)
        if self._settings.niche:
            self._note_niches([ordinal], new)
            self.ledger.leaders.changed([ordinal])

    def _keep_fields(self, rows: Rows, numbers: Array, whole: list[bool]) -> list[int]:
        sizes, left_out = self.history.write(rows, numbers, np.array(whole) if any(whole) else None)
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

    def _note_long_actions(self, texts: list[bytes]) -> None:
        if max(map(len, texts), default=0) > self.ledger.longest_action:
            self.left_out = (
                f"The history of {self._entry.name!r} leaves out actions of over {self.ledger.longest_action:,} bytes, "
                "so only their scores outlive eviction. history='full' keeps everything."
            )

    # Reading

    async def read(self, ordinals: Array, layout: Layout | None = None) -> Rows:
        """The results as far as the history has them. A layout of fewer fields must have the score and the rank."""
        results, layout = self.results, layout or self._entry.layout
        scores, with_fields = results["score"][ordinals], results["flags"][ordinals] & HAS_FIELDS != 0
        rows = await self.history.read(results["number"][ordinals], results["id"][ordinals], with_fields, layout)
        rows.assign(SCORE, scores)
        if VERSION in layout.number:
            names = objects([self.ledger.version_of(ordinal).encode() for ordinal in ordinals.tolist()])
            rows.assign(VERSION, names, names == b"")
        rank(rows, self._settings)
        return rows

    async def read_often(self, ordinals: Array) -> Rows:
        """The same for results that will be asked for again, as the best are."""
        numbers, (places, known) = self.results["number"][ordinals].tolist(), self._remembered
        rows = Rows.blank(known.layout, self.results["id"][ordinals])
        offsets = np.array([places.get(number, -1) for number in numbers])
        rows.put(found := np.flatnonzero(offsets >= 0), known.take(offsets[found]))
        if len(missing := np.flatnonzero(offsets < 0)):
            annotations = self._annotations
            rows.put(missing, await self.read(ordinals[missing]))
            if annotations == self._annotations and rows.nbytes + len(rows) * rows.layout.width <= _REMEMBERED_BYTES:
                self._remembered = {number: place for place, number in enumerate(numbers)}, rows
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

    def ancestry(self, digests: list[bytes], version: str) -> dict[bytes, tuple[bytes, bytes]]:
        """The key and the parents of these actions and of all their ancestors, for each that has had a result.

        One that has none under this version is found under the latest that has one.
        """
        found: dict[bytes, tuple[bytes, bytes]] = {}
        pending, order = list(digests), [version, *reversed(self._settings.versions)]
        while pending:
            digest = pending.pop()
            for key in () if digest in found else (versions.mixed(digest, each) for each in order):
                if (ordinal := self.results.named(key)) is not None:
                    found[digest] = key, self.results.parents(ordinal)
                    pending += split_digests(found[digest][1])
                    break
        return found

"""A search's live state: the replay pool and the on-policy window, kept in step with its archive."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

import msgspec
import numpy as np

from replaydb._core import actions
from replaydb._core.arrays import NO_POSITIONS, Array, objects
from replaydb._core.embedding import check_vectors
from replaydb._core.errors import Busy, InvalidInput
from replaydb._core.niches import NO_NICHE
from replaydb._core.rows.layout import Layout, Rows
from replaydb._core.settings import FORM, VERSION, unseen
from replaydb._features.embeddings.engine.field import Embedded
from replaydb._features.searches import versions
from replaydb._features.searches.engine import history_view, keeping, recording, tables
from replaydb._features.searches.engine.archive import Archive, Arrivals
from replaydb._features.searches.engine.claims import Claims
from replaydb._features.searches.engine.jobs import Jobs
from replaydb._features.searches.engine.recording import ACTION, ON_POLICY, RANK, SCORE, fill_left_out, rank
from replaydb._features.searches.engine.results import COUNTS, HAS_FIELDS, HAS_FORM, INFEASIBLE, STANDS
from replaydb._features.searches.messages import RankedAtLeast
from replaydb._features.searches.versions import key_of
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.index import MERIT
from replaydb._kernel.limits import Part
from replaydb._kernel.lock import in_one_hold, unlocked
from replaydb._kernel.protocol import MAX_BATCH_BYTES, Append, Drawn, Select, Stats
from replaydb._kernel.query.mentions import Mentions
from replaydb._kernel.rows.context import Context
from replaydb._kernel.rows.rowset import Derived, RowSet
from replaydb._kernel.select.candidates import Candidates
from replaydb._kernel.select.niches import NICHE, Niches
from replaydb._kernel.select.victims import Kept, KeptFront
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry


class _OnPolicy(Part):
    """The last few on-policy records, which are outside the budget."""

    def __init__(self, context: Context, entry: Entry) -> None:
        self.rows, self._size = RowSet(context, entry.table("recent")), entry.settings.window

    def load(self, cursor: Cursor) -> None:
        self.rows.load(cursor)

    def close(self) -> None:
        self.rows.close()

    def excess(self) -> str | None:
        count = len(self.rows)
        return f"{count:,} on-policy records, more than window={self._size}" if count > self._size else None

    def trim(self) -> None:
        if (excess := len(self.rows) - self._size) > 0:
            self.rows.remove(self.rows.index.nth(np.arange(excess)))


class LiveSearch(Embedded):
    def __init__(self, context: Context, entry: Entry, claims: Claims) -> None:
        super().__init__(context, entry)
        self.archive = Archive(context, entry)
        self.ledger = self.archive.ledger
        self.jobs = Jobs(context, entry, self.ledger, claims)
        self.parts.append(on_policy := _OnPolicy(context, entry))
        self._window = on_policy.rows
        self._has_forms = FORM in self.layout.number

    def _derived(self) -> list[Derived]:
        rules, names = super()._derived(), self.settings.versions
        self._has_rivals = len(names) > 1
        by_worst = self._has_rivals and self.settings.evict == "worst"
        self._marks = list(map(keeping.version_column, names)) if by_worst else []
        if self._has_rivals:
            rules = [*(rule for rule in rules if rule.column is not NICHE), keeping.niche_column(self.entry)]
            rules.append(keeping.number_column(names))
        return rules + self._marks

    def load(self, cursor: Cursor) -> None:
        super().load(cursor)
        if self._marks:
            self.victims = keeping.EarliestFirst(self, self._kept_back, self._marks)

    def _load_own(self, cursor: Cursor) -> None:
        for part in (self.archive, self.jobs):
            part.load(cursor)
        self.results = self.archive.results
        # The pool may have fields that the history left out before they named a niche.
        if self.settings.niche and not unseen(self.settings, self.entry.specs, "niche"):
            lacking = np.flatnonzero(self.results["niche"] == NO_NICHE)
            positions = self.index.find_ids(self.results["id"][lacking])
            self.results["niche"][lacking[positions >= 0]] = self.index[NICHE][positions[positions >= 0]]

    def _kept(self) -> Kept | None:
        count, fronts = self.settings.keep_best, self.archive.fronts
        best = (self.niches or Niches(self.rows, count)) if self._has_rivals and count else super()._kept()
        kept = KeptFront(self.rows, fronts.ids, best) if fronts else best
        self._kept_back: Kept | None = keeping.EvenShares(self.index, kept) if kept and self._has_rivals else kept
        return self._kept_back

    def close(self) -> None:
        super().close()
        self.ledger.close()

    def stats(self, version: str | None = None) -> Stats:
        version = versions.latest(self.settings) if version is None else version
        ledger, jobs, tally = self.ledger, self.jobs, self.ledger.tally(version)
        return msgspec.structs.replace(
            super().stats(), evaluated=tally.evaluated, ledger_bytes=ledger.nbytes, best=ledger.best(version),
            running=jobs.running, queued=len(jobs.queue(version)), failures=tally.failures,
            given_up=jobs.given_up(version),
        )  # fmt: skip

    def accept(self, write: Append, rows: Rows, calls: Sequence[int], holder: Holder) -> NoReturn:
        self.editor()

    def editor(self) -> NoReturn:
        raise InvalidInput(f"{self.entry.name!r} is a search, whose rows change only with its results.")

    # Recording

    def record(self, arrivals: Arrivals, *, fresh: bool) -> str:
        """Returns a note on what the history had to leave out, if anything. With `fresh`, none may replace a score."""
        rows, digests = arrivals.rows, arrivals.digests
        if rows.any_absent(ACTION) or rows.any_absent(SCORE):
            raise InvalidInput("A result needs an action and a score.")
        if self.archive.fronts:
            self.archive.objectives.check(rows)
        if self.embeddings:
            check_vectors(self.embeddings.vector.path[0], rows)
        if fresh and any(map(self._has_score, digests)):
            raise Busy(f"Another process has just recorded one of these actions in {self.entry.name!r}. Try again.")
        if self.pins:
            self._check_pinned_growth(arrivals)
        self.archive.left_out = ""
        if self.results.has_old:
            self._settle_spellings(arrivals)
        if len(set(digests)) == len(digests) > 0:
            self._record_distinct(arrivals)
        else:
            for some in (recording.rounds_of_draws if arrivals.repeat else recording.runs_without_repeats)(digests):
                self._record_distinct(arrivals.only(some))
        return self.left_out()

    def left_out(self) -> str:
        return self.archive.left_out if self.settings.budget or self.settings.capacity else ""

    def _check_pinned_growth(self, arrivals: Arrivals) -> None:
        latest = {
            ordinal: n for n, ordinal in enumerate(self.results.find_all(arrivals.digests)) if ordinal is not None
        }
        positions = self.index.find_ids(self.results["id"][list(latest)])
        if self.settings.budget and len(pinned := np.flatnonzero(self.pins.among(positions))):
            new, old = arrivals.rows.take(np.array([*latest.values()])[pinned]), self.rows.read(positions[pinned])
            fill_left_out(new := new.conformed(old.layout), np.arange(len(new)), old, old.layout.number)
            self.pins.check_room(0, new.nbytes - old.nbytes)

    def _has_score(self, digest: bytes) -> bool:
        return (ordinal := self.results.find(digest)) is not None and not math.isnan(self.results.get(ordinal).score)

    def _settle_spellings(self, arrivals: Arrivals) -> None:
        """A result of unknown spelling takes further draws in any. A new score replaces it, and says which it was."""
        results, texts, replaced = self.results, arrivals.rows.stored(ACTION), dict[bytes, int]()
        for n, (digest, details) in enumerate(zip(arrivals.digests, arrivals.details, strict=True)):
            parents = b"".join(map(results.answering, actions.split_digests(details.parents)))
            if (other := results.answering(digest)) != digest and arrivals.repeat:
                arrivals.digests[n], texts[n] = other, self._text_of(other, texts[n], arrivals.versions[n])
            elif other != digest and replaced.setdefault(other, n) == n:
                parents = parents or results.parents(results.standing(other) or 0)
            arrivals.details[n] = details._replace(parents=parents)
        if replaced:
            standing = results.standing_of(replaced)
            old = in_one_hold(self.read_results(np.array([*standing.values()])))
            fill_left_out(arrivals.rows, np.array([*replaced.values()]), old, self.layout.number.keys() - {RANK, FORM})
            self.withdraw(standing, arrivals.attempts[0].token)

    def _text_of(self, digest: bytes, action: bytes, version: str) -> bytes:
        """The action as the result that answers for it spells it."""
        for text in (action, actions.without_floats(action)):
            if key_of(text, version) == digest:
                return text
        kept: bytes = in_one_hold(self.read_results(np.array([self.results.standing(digest)]))).stored(ACTION)[0]
        return kept or action

    def _record_distinct(self, arrivals: Arrivals) -> None:
        rows, ordinals = arrivals.rows, self.results.ordinals.get_all(arrivals.digests)
        if ordinals.count(None) == len(ordinals) and not (self.embeddings or self.archive.fronts):
            self._record_new(arrivals, ordinals)
            return
        known = {n: self.results.get(ordinal) for n, ordinal in enumerate(ordinals) if ordinal is not None}
        standing = [n for n, result in known.items() if result.flags & STANDS]
        positions, before = np.full(len(rows), -1), NO_POSITIONS
        if known:
            rows.ids[list(known)] = [result.id for result in known.values()]
            positions, before = self.index.find_ids(rows.ids), np.array([ordinals[n] for n in standing], np.int64)
        stored = self._with_earlier_fields(rows, positions, np.array(standing, np.int64), before)
        niches = self.results["niche"][before] if self.niches else NO_POSITIONS
        uncovered = self.archive.add(arrivals, ordinals, standing)
        if stored is not rows:
            stored.patch(slice(None), rows.conformed(self.layout.only({SCORE, *self.archive.objectives.paths})))
        rank(stored, self.settings)
        self.jobs.finished(arrivals.digests)
        self._enter(stored, positions, arrivals)
        self.bring_back(uncovered, niches)

    def _record_new(self, arrivals: Arrivals, ordinals: list[int | None]) -> None:
        """The usual case, in which no earlier result is affected. A numpy call costs much beside one row."""
        rows = arrivals.rows
        self.archive.add(arrivals, ordinals, [])
        rank(rows, self.settings)
        self.jobs.finished(arrivals.digests)
        if arrivals.are_plain:
            self.append(rows, [1] * len(ordinals))
        else:
            self._enter(rows, np.full(len(ordinals), -1), arrivals)

    def _with_earlier_fields(self, rows: Rows, positions: Array, standing: Array, ordinals: Array) -> Rows:
        """Give the rows that had a result its form, and the fields that they leave out. Returns them as stored."""
        if not len(standing):
            return self.encoded(rows)
        evicted = positions[standing] < 0
        self._inherit_from_history(rows, standing[evicted], ordinals[evicted])
        stored = self.encoded(rows)
        self._inherit_from_pool(stored, positions)
        if stored is not rows:
            rows.patch(slice(None), stored.conformed(self.layout.only(stored.layout.number)))
        return stored

    def _inherit_from_history(self, rows: Rows, which: Array, ordinals: Array) -> None:
        paths = [path for path in self.archive.history.paths if rows.absent(path)[which].any()]
        if self._has_forms:
            paths.append(FORM)
            self._clear_forms(rows, which)
        worth_reading = self.results["flags"][ordinals] & (HAS_FORM | HAS_FIELDS * (paths != [FORM])) != 0
        if paths and worth_reading.any():
            fill_left_out(rows, which[worth_reading], in_one_hold(self.archive.read(ordinals[worth_reading])), paths)

    def _inherit_from_pool(self, stored: Rows, positions: Array) -> None:
        if len(held := np.flatnonzero(positions >= 0)):
            if self._has_forms:
                self._clear_forms(stored, held)
            old = self.rows.read(positions[held])
            fill_left_out(stored, held, old, stored.layout.number.keys() - {RANK})

    @staticmethod
    def _clear_forms(rows: Rows, which: Array) -> None:
        forms, absent = rows.stored(FORM), rows.absent(FORM)
        forms[which], absent[which] = objects([b""]), True
        rows.assign(FORM, forms, absent)

    def _enter(self, rows: Rows, positions: Array, arrivals: Arrivals) -> None:
        """Bring the pool and the window up to date with these results, which have these positions or -1."""
        on_policy, failed = np.flatnonzero(rows.stored(ON_POLICY)), np.isnan(rows.stored(SCORE))
        if self.embeddings:
            self.embeddings.compressed.forget(rows.ids)
        if len(on_policy):
            self._window.append(rows.take(on_policy))
        held, infeasible = positions >= 0, np.array([not details.feasible for details in arrivals.details])
        failed |= infeasible | (arrivals.attempts[0].source == "lookup")  # none of these belongs in the pool
        if len(withdrawn := positions[held & failed]):
            self.rows.remove(withdrawn)
        if len(changed := np.flatnonzero(held & ~failed)):
            self.rows.replace(positions[changed], rows.take(changed))
            self.evict_oversized(positions[changed])
        if arrivals.replay and len(fresh := np.flatnonzero(~held & ~failed)):
            self.append(rows.take(fresh), [1] * len(fresh))
        else:
            self.limits.enforce()

    def revisit(self, action: bytes, form: str, version: str) -> None:
        if (ordinal := self.results.find(key_of(action, version))) is None:
            return
        result = self.results.get(ordinal)
        rows = Rows.blank(self.rows.layout, np.array([result.id]))
        for path, value in ((ACTION, action), (SCORE, result.score), (ON_POLICY, True)):
            rows.assign(path, value)
        if form and self._has_forms:
            rows.assign(FORM, form.encode())
        if version:
            rows.assign(VERSION, version.encode())
        if self.archive.fronts:
            self.archive.objectives.assign(rows, self.results["objectives"][[ordinal]])
        rank(rows, self.settings)
        self._inherit_from_pool(rows, positions := self.index.find_ids(rows.ids))
        if positions[0] < 0 and result.flags & HAS_FIELDS:
            old = in_one_hold(self.archive.read(np.array([ordinal])))
            fill_left_out(rows, np.array([0]), old, self.archive.history.paths)
        self._window.append(rows)
        self.limits.enforce()

    # Correcting

    def admit(self, action: bytes, version: str) -> None:
        """If the action's result was recorded only to be looked up, make an ordinary one of it."""
        ordinal = self.results.standing(digest := self.results.answering(key_of(action, version)))
        if ordinal is None or (result := self.results.get(ordinal)).flags & (COUNTS | INFEASIBLE):
            return
        if math.isnan(result.score):
            return
        rows = in_one_hold(self.archive.read(ordinals := np.array([ordinal])))
        rows.assign(ACTION, self._text_of(digest, action, version))
        self.ledger.admit(ordinal)
        if self.archive.fronts:
            self.archive.fronts.update(ordinals, all_new=True)
        self._readmit(rows)

    def withdraw(self, standing: dict[bytes, int], token: str) -> None:
        """`standing` has the ordinal of each of these actions' results."""
        ordinals = np.array(list(standing.values()))
        ids, niches = self.results["id"][ordinals], self.results["niche"][ordinals] if self.niches else NO_POSITIONS
        self.ledger.withdraw(list(standing), ordinals, token)
        for rowset in (self.rows, self._window):
            live = rowset.index.live()
            if len(positions := live[np.isin(rowset.index.id[live], ids)]):
                rowset.remove(positions)
        if self.embeddings:
            self.embeddings.compressed.forget(ids)
        self.bring_back(self.archive.fronts.update(ordinals) if self.archive.fronts else NO_POSITIONS, niches)

    def bring_back(self, uncovered: Array, niches: Array) -> None:
        """After a correction, evicted results that are now on the front or lead their niche return to the pool."""
        if not (len(uncovered) or len(niches)) or not self.evictions.total:
            return
        ordinals = uncovered[self.archive.belongs_in_pool(uncovered)]
        if len(niches):
            ordinals = np.union1d(ordinals, self.archive.elites(niches))
        if len(ordinals := ordinals[self.index.find_ids(self.results["id"][ordinals]) < 0]):
            self._readmit(in_one_hold(self.archive.read(ordinals)))

    def _readmit(self, rows: Rows) -> None:
        rows = rows.take(np.flatnonzero(~rows.absent(ACTION) & (self.index.find_ids(rows.ids) < 0)))
        rows.assign(ON_POLICY, rows.stored(ON_POLICY))
        if self.embeddings:
            self.embeddings.compressed.forget(rows.ids)
        self.append(rows, [1] * len(rows))

    # Reading

    async def read_results(self, ordinals: Array) -> Rows:
        """Distinct results: whole from the pool if they are held, and otherwise from the history."""
        return await self._from_both(ordinals, self.archive.read)

    async def read_fields(self, ordinals: Array, layout: Layout) -> Rows:
        """The same for only some fields. The pool's rows are read whole, so it is asked for what the history lacks."""
        rows = await self.archive.read(ordinals, layout)
        paths = [path for path in layout.number if path not in (RANK, FORM, VERSION)]
        lacking = np.flatnonzero(np.any([rows.absent(path) for path in paths], axis=0))
        self.rows.still_current()
        for start in range(0, len(lacking), step := self.rows.chunk_rows()):
            positions = self.index.find_ids(rows.ids[some := lacking[start : start + step]])
            if len(held := some[positions >= 0]):
                whole = await self.rows.fetch(positions[positions >= 0], admit=False)
                self.rows.still_current()
                rows.put(held, self.decoded(whole).conformed(layout))
        return rows

    async def deliver_results(self, ordinals: Array, use: bool) -> Drawn:
        """The same for the best ones."""
        positions = self.index.find_ids(self.results["id"][ordinals])
        if positions.min(initial=0) >= 0:
            return Drawn((await self.deliver(positions, use)).pack())
        if use and self.settings.evict == "lru" and len(held := positions[positions >= 0]):
            self.rows.touch(held)
        return Drawn((await self._from_both(ordinals, self.archive.read_often)).pack())

    async def _from_both(self, ordinals: Array, read_evicted: Callable[[Array], Awaitable[Rows]]) -> Rows:
        if len(ordinals) * self.layout.width > MAX_BATCH_BYTES:
            raise InvalidInput(f"One call returns at most {MAX_BATCH_BYTES >> 30} GiB of rows. Query its history view.")
        rows = Rows.blank(self.layout, self.results["id"][ordinals])
        positions = self.index.find_ids(rows.ids)
        if len(held := np.flatnonzero(positions >= 0)):
            rows.put(held, self.decoded(self.rows.read(positions[held], admit=False)))
        if len(others := np.flatnonzero(positions < 0)):
            rows.put(others, await read_evicted(ordinals[others]))
        return rows

    async def complete_remains(self, rows: Rows, compressed: Array) -> None:
        """Their rank, and the action where the ledger has it."""

        def read(cursor: Cursor) -> dict[int, tuple[str, str | None]]:
            with cursor.among("row_id", np.unique(rows.ids[compressed])) as (condition, _):
                source = f"{name_of(tables.attempts)} WHERE collection = {self.entry.id} AND action IS NOT NULL"
                query = f"SELECT row_id, action, form FROM {source} AND final AND {condition} ORDER BY number"
                return {row_id: (action, form) for row_id, action, form in cursor.all(query)}

        texts = await unlocked(self.context.committer.read_acknowledged, read, self.ledger.last_commit)
        remains = rows.take(compressed)
        for column, path in enumerate([ACTION, FORM] if FORM in remains.layout.number else [ACTION]):
            found = objects([(texts.get(row_id, ("", ""))[column] or "").encode() for row_id in remains.ids.tolist()])
            remains.assign(path, found, found == b"")
        rank(remains, self.settings)
        rows.put(compressed, remains)

    def pools_all(self, version: str) -> bool:
        """Whether the pool holds every result that counts, and they are all of this version."""
        counted = sum(self.ledger.tally(each).counted for each in self.ledger.versions)
        return len(self) == counted == self.ledger.tally(version).counted

    def has_fields(self, ordinal: int) -> bool:
        """Whether there may be any to read."""
        if not (self.archive.history.paths or self.embeddings):
            return False
        result = self.results.get(ordinal)
        return bool(result.flags & HAS_FIELDS or self.index.find_ids(np.array([result.id]))[0] >= 0)

    def results_at_once(self, layout: Layout | None = None) -> int:
        """How many results make a piece of a large read, of all the fields or of some."""
        if layout and set(layout.variable) <= {layout.number.get(VERSION)}:
            return max(1, 2**24 // (64 + layout.width))
        each = max(self.ledger.nbytes // max(self.results.ordinals.end, 1), self.rows.nbytes // max(len(self), 1))
        return max(1, 2**24 // (each + self.layout.width))

    def contains(self, digest: bytes) -> bool:
        ordinal = self.results.find(digest)
        return ordinal is not None and bool(self.index.find_ids(self.results["id"][[ordinal]])[0] >= 0)

    def recent(self, count: int, version: str) -> tuple[Drawn, Array]:
        """The version's last records in the window, and their places in it."""
        size, is_mixed = len(self._window), bool(version) or VERSION in self.layout.number
        places = np.arange(0 if is_mixed else max(0, size - count), size)
        rows = self._window.read(self._window.index.nth(places))
        if is_mixed:
            places = places[[own == version for own in versions.versions_of(rows)]]
            rows = rows.take(places := places[max(0, len(places) - count) :])
        return Drawn(self.decoded(rows).pack()), places

    def source(self, mentions: Callable[[str], Mentions], *expressions: str) -> str:
        return history_view.pool_source(self.entry, mentions, *expressions)

    def check_shape(self, request: Select) -> None:
        if not isinstance(request.shape, RankedAtLeast):
            super().check_shape(request)

    def narrowed(self, request: Select, among: Candidates) -> Candidates:
        if not isinstance(request.shape, RankedAtLeast) or self.settings.reference is None:
            return among
        positions = among.listed()
        return Candidates(self, positions[self.reach(self.scores(self.index[MERIT][positions]), request.shape.rank)])

    def reach(self, scores: Array, min_rank: float) -> Array:
        """Which of the scores rank so high. With no reference, all do."""
        return ~(actions.ranks(scores, self.settings.goal, self.settings.reference) < min_rank)

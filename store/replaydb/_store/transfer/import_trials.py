"""Importing a file's trials into a search: repeated actions, results that are known, and our own exports."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import IntEnum
from itertools import groupby
from typing import Any

import numpy as np

from replaydb._core.actions import DIGEST_BYTES, canonical, spelled, without_floats
from replaydb._core.errors import Busy, InvalidInput
from replaydb._core.rows.fields import Path, Spec
from replaydb._core.settings import FORM, VERSION
from replaydb._core.structures.digests import DigestMap
from replaydb._features.searches import messages as search_messages
from replaydb._features.searches import versions
from replaydb._files.chunk import shown
from replaydb._files.source import Source
from replaydb._files.trials.records import TrialBatch, TrialRecords
from replaydb._kernel import protocol as p
from replaydb._kernel.protocol.base import new_token
from replaydb._store.transfer.exporting import RESULT_COLUMNS
from replaydb._store.transfer.import_fields import FieldPlan
from replaydb._store.transfer.imported import Progress
from replaydb._store.transfer.importing import Import, Receipt, SpooledPart

_POOL_COLUMNS = {("action_str",), ("score",), ("rank",), ("on_policy",)}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _Use(IntEnum):
    """What becomes of a trial. Those of one batch are sent in this order."""

    FRESH = 0
    REPLACE = 1
    DRAW = 2
    SAME = 3  # the search has that very score
    KEPT = 4  # the search keeps another
    OUTDONE = 5  # a failure, of an action that has a result


@dataclass(slots=True)
class _Details:
    """What an export says of a result beside its score and fields."""

    text: bytes
    form: str = ""
    any_spelling: bool = False
    draws: tuple[int, float] = (1, math.nan)
    parents: bytes = b""
    finished: int = 0
    lookup_only: bool = False
    program: str | None = None
    version: str = ""
    feasible: bool = True


def is_exported_search(source: Source) -> bool:
    return _POOL_COLUMNS.issubset(column.path for column in source.columns)


def _result_columns(source: Source) -> dict[str, str]:
    """What an export calls each of RESULT_COLUMNS that it has. They follow the fields, which keep their names."""
    names = list(dict.fromkeys(column.path[0] for column in source.columns))
    stems = [name.partition(".")[0].rstrip("0123456789").removesuffix("_") for name in names]
    starts = [n for n in range(len(names)) if tuple(stems[n : n + 3]) == RESULT_COLUMNS[:3]]
    pairs = zip(stems[starts[-1] :], names[starts[-1] :], strict=True) if starts else ()
    return {stem: name.partition(".")[0] for stem, name in pairs if stem in RESULT_COLUMNS}


class SearchImport(Import):
    """The trials are read twice, and only a digest and a few numbers for each action are held between."""

    kind = "search"

    def _prepare(self, score: str | None, action: str | None) -> None:
        source, origin = self._source, self._source.origin
        self._exported = is_exported_search(source) and action in (None, "action_str")
        objectives = self._changes.get("objectives") or (self._stored and self._stored.settings.objectives)
        if self._exported:
            self._trials = trials = TrialRecords(source, action="action_str", score=score or "score", json_action=True)
        else:
            self._trials = trials = TrialRecords(
                source, action=action, score=score or (objectives and objectives[0][0]) or None
            )
        self._reading = trials.score.name, trials.action_names
        self._refuse_doubts(but=[trials.score.path, *[("action_str",)] * self._exported])
        if origin and origin.score == trials.score.name and self._inherit_goal(origin) and not self._stored:
            self._changes = {"reference": origin.reference, "objectives": origin.objectives} | self._changes
        self._require_goal(trials.score.name)
        columns, self._own = trials.field_columns, _result_columns(source) if self._exported else {}
        self._has_forms = self._exported and any(column.path == ("action",) for column in columns)
        if self._exported:
            ours = {"rank", "action", *self._own.values()}
            columns = [c for c in columns if c.path != ("on_policy",) and _stem(c, self._own) not in ours]
        # An export says which version made each result, or that none did. Other files are taken to be of the latest.
        self._version = "" if self._exported or not self._stored else versions.latest(self._stored.settings)
        self._versions, self._has_versions = dict[str, None](), bool(self._version or "version" in self._own)
        self._more_fields = (Spec(FORM, "text"),) * self._has_forms + (Spec(VERSION, "text"),) * self._has_versions
        self._plan = FieldPlan(source, columns, "search", self._settings(), self._held())
        self._uses = np.zeros(len(_Use), np.int64)

    def _writes(self, receipt: Receipt, progress: Progress) -> Iterator[SpooledPart]:
        total, done = self._source.rows, 0
        self._means = DigestMap(b"", np.zeros(0), np.zeros(0, np.int64))  # with the number of scores
        self._next_use = DigestMap(b"", np.zeros(0), np.zeros(0, np.int64))
        self._before = bool(self._stored and self._connection.call(p.GetStats(self._name)).ledger_bytes)
        for batch in self._trials:
            self._survey(batch)
            progress((done := done + len(batch.actions)) // 2, total)
        if done and not len(self._means) and not (self._exported or self._trials.optuna):
            raise InvalidInput(
                f"{self._source.label} has no score under {self._trials.score.name!r}, so every action would be known "
                "as a failure. Choose another column, or give actions that are still to be tried to search.enqueue."
            )
        if new := [version for version in self._versions if version not in self._held_versions]:
            # The search's own latest version stays so. One that had no results takes the file's.
            order = [*new, *self._held_versions] if self._before else [*self._held_versions, *new]
            yield p.Open(self._name, self.kind, {"versions": order})
        for batch in self._trials:
            yield from self._records(batch, receipt)
            progress(min(total, (done := done + len(batch.actions)) // 2), total)
        self._notes += self._trials.notes
        if self._version:
            self._notes.append(f"the results are of the search's latest version, {self._version!r}")
        notes = {
            _Use.REPLACE: "{} of the search's results now have the file's scores",
            _Use.DRAW: "{} of the rows are further draws; each action has their mean, and the last one's fields",
            _Use.SAME: "skipped {} of the rows, whose scores the search has already",
            _Use.KEPT: "skipped {} of the rows, as --conflicts keep asks",
            _Use.OUTDONE: "skipped {} of the failures, since their actions have results",
        }
        self._notes += [note.format(f"{self._uses[use]:,}") for use, note in notes.items() if self._uses[use]]

    @property
    def _held_versions(self) -> tuple[str, ...]:
        return (self._stored and self._stored.settings.versions) or ("",)

    def _survey(self, batch: TrialBatch) -> None:
        for row, details, score in zip(batch.rows.tolist(), self._details(batch), batch.scores.tolist(), strict=True):
            self._versions[details.version] = None
            if math.isnan(score):
                continue
            mean, count = self._means.get(key := versions.key_of(details.text, details.version)) or (score, 0)
            # Each of Optuna's trials is an evaluation. Elsewhere a row may be an epoch, or a correction.
            if score != mean and not (self._options.repeats or self._trials.optuna):
                raise InvalidInput(
                    f"{self._source.label}: {self._source.locate(row)} repeats the action {_shown(details)} with "
                    f"another score, {score} after {mean}. If its rows are draws to average, pass --repeats "
                    "(repeats=True). Otherwise add the column that tells them apart to --action."
                )
            self._means.set(key, mean if score == mean else (mean * count + score) / (count + 1), count + 1)

    def _use_of(self, details: _Details, score: float, row: int) -> _Use:
        key = versions.key_of(details.text, details.version)
        scored = self._means.get(key)
        if scored and math.isnan(score):
            return _Use.OUTDONE
        if later := self._next_use.get(key):
            return _Use(later[1])
        known = self._connection.call(search_messages.Lookup(self._name, key)) if self._before else None
        conflicts = self._options.conflicts
        if known is None or (scored and math.isnan(known.score)):
            use = _Use.FRESH
        elif not scored:
            use = _Use.OUTDONE
        elif conflicts is None and self._options.repeats:
            use = _Use.DRAW
        elif conflicts == "replace":
            use = _Use.REPLACE
        elif math.isclose(known.score, scored[0], rel_tol=1e-12):
            use = _Use.SAME
        elif conflicts == "keep":
            use = _Use.KEPT
        else:
            raise InvalidInput(
                f"{self._source.label}: {self._source.locate(row)} gives {_shown(details)} the score {scored[0]}, but "
                f"{self._name!r} has {known.score} for it. Pass --conflicts keep or --conflicts replace to say which "
                "stands, or --repeats to average them."
            )
        self._next_use.set(key, 0, max(use, _Use.DRAW))
        return use

    def _records(self, batch: TrialBatch, receipt: Receipt) -> Iterator[search_messages.Record]:
        details = self._details(batch)
        uses = list(map(self._use_of, details, batch.scores.tolist(), batch.rows.tolist()))
        self._uses += np.bincount(uses, minlength=len(_Use))
        used = [n for n, use in enumerate(uses) if use <= _Use.DRAW]
        if not used:
            return
        fields, scores, flag = batch.fields.take(np.array(used)), batch.scores[used], ("on_policy",)
        own: dict[Path, Any] = {("action_str",): [details[n].text.decode() for n in used], ("score",): scores}
        own[flag] = fields.has(flag) & (fields.columns[flag] == 1) if self._exported else np.zeros(len(used), bool)
        if self._has_forms:
            own[FORM] = [details[n].form or None for n in used]
        if self._has_versions:
            own[VERSION] = [details[n].version or None for n in used]
        rows = self._plan.pack(fields, len(used), own)
        rows.ids = receipt.first + self._sent + np.arange(len(rows))
        self._sent += len(rows)
        self._failed += sum(math.isnan(batch.scores[n]) or not details[n].feasible for n in used)
        chosen = [(offset, uses[n], details[n]) for offset, n in enumerate(used)]
        for (lookup_only, program), run in groupby(chosen, lambda trial: (trial[2].lookup_only, trial[2].program)):
            for use, trials in groupby(sorted(run, key=lambda trial: trial[1]), lambda trial: trial[1]):
                offsets, _, some = zip(*trials, strict=True)
                yield search_messages.Record(
                    self._name, new_token(), rows.take(np.array(offsets)).pack(), lookup_only=lookup_only,
                    program=program, fresh=use == _Use.FRESH, repeat=use == _Use.DRAW,
                    parents=[d.parents for d in some], draws=[d.draws for d in some] if self._own else [],
                    any_spelling=[d.any_spelling for d in some], finished=[d.finished for d in some],
                    infeasible=[not d.feasible for d in some],
                )  # fmt: skip

    def _details(self, batch: TrialBatch) -> list[_Details]:
        try:
            trials = zip(batch.actions, batch.feasible.tolist(), strict=True)
            found = [_Details(canonical(action), version=self._version, feasible=ok) for action, ok in trials]
        except InvalidInput as error:
            raise InvalidInput(f"{self._source.label}: {error}") from None
        for details, is_blurred in zip(found, batch.blurred.tolist(), strict=True):
            details.any_spelling = is_blurred and without_floats(details.text) == details.text
        # Exports of earlier releases, which lack this column, say which numbers were floats only under `action`.
        is_older = self._exported and "finished" not in self._own
        for details in found if is_older and not self._has_forms else ():
            details.any_spelling = without_floats(details.text) == details.text
        for column, name in self._own.items() | {("action", "action")} if self._exported else ():
            if (name,) not in batch.fields.columns:
                continue
            values = batch.fields.columns[name,].tolist()
            for n in np.flatnonzero(batch.fields.has((name,))).tolist():
                try:
                    _note_detail(found[n], column, values[n])
                except (ValueError, TypeError, OverflowError):
                    place = self._source.locate(int(batch.rows[n]))
                    raise InvalidInput(
                        f"{self._source.label}: {place} has {shown(values[n])} under {name!r}, which no export has "
                        f"there. Correct it, or pass --skip {name!r}."
                    ) from None
        return found

    def _commit(self, spool: p.ApplySpool, receipt: Receipt) -> None:
        self._latest = self._value("SELECT epoch_us(max(_time)) FROM {}") if self._stored else None
        try:
            super()._commit(spool, receipt)
        except Busy:
            raise Busy(
                f"Nothing was imported: {self._name!r} got a result for one of the file's actions meanwhile. "
                "Import it again."
            ) from None

    def _count_kept(self, receipt: Receipt, evicted: int) -> int:
        scored = self._sent - self._failed
        if evicted and self._before:  # the row of an action that was known has its old id, and a new time
            newer = self._value("SELECT count(*) FROM {} WHERE epoch_us(_time) > ?", self._latest or 0)
            return min(scored, max(int(newer), self._count_held(receipt)))
        return self._count_held(receipt) if evicted else scored

    def _still_has(self, receipt: Receipt) -> bool:
        query = "SELECT count(*) FROM meta.ledger WHERE collection = ? AND (_id BETWEEN ? AND ? OR _id = ?)"
        return bool(self._value(query, self._name, receipt.first, receipt.last, receipt.best))


def _note_detail(details: _Details, column: str, value: Any) -> None:
    match column:
        case "action":  # as it was given, if that still agrees with the action string
            with suppress(ValueError, RecursionError):
                text, form = spelled(json.loads(value) if isinstance(value, str) else value)
                if details.text in (text, without_floats(text)):
                    details.text, details.form = text, form
        case "repeats":
            if not 1 <= value < 2**31 or value != int(value):
                raise ValueError(value)
            details.draws = int(value), details.draws[1]
        case "spread":
            details.draws = details.draws[0], float(value)
        case "parents":
            details.parents = bytes.fromhex(value)
            if len(details.parents) % DIGEST_BYTES or len(details.parents) > DIGEST_BYTES * search_messages.MAX_PARENTS:
                raise ValueError(value)
        case "finished":
            time = datetime.fromisoformat(value)
            details.finished = max(0, (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1))
        case "lookup_only" | "any_spelling" | "feasible":
            setattr(details, column, value == 1)
        case "program" | "version":
            setattr(details, column, str(value))


def _stem(column: Spec, own: dict[str, str]) -> str:
    """The column's first name, where CSV has joined those under `params` with dots."""
    group = column.path[0].partition(".")[0]
    return group if group == own.get("params") else column.path[0]


def _shown(details: _Details) -> str:
    return details.text[:200].decode(errors="ignore")

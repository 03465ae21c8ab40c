"""Importing a file. Its rows are set aside in the owner, and then applied as one transaction."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import numpy as np

from replaydb import _protocol as p
from replaydb._connection.interface import Connection
from replaydb._core import settings as settings_rules
from replaydb._core.rows.fields import Path, Spec, merge
from replaydb._core.rows.layout import Layout, Rows
from replaydb._core.settings import FORM, OWN_FIELDS, Kind
from replaydb._core.sql_text import view_name
from replaydb._errors import Busy, ConnectionFailed, Error, InvalidInput, NotFound
from replaydb._files import Source, Trials, optuna_state, score_column
from replaydb._handles.imported import Imported, Progress
from replaydb._handles.results import new_token
from replaydb._handles.sql import run_query
from replaydb._handles.transfer.import_fields import FieldPlan
from replaydb._handles.transfer.import_trials import BestTrials, forms_of, is_exported_search

_SCOPE = "imports"
_POLL_SECONDS = 0.05
_MOST_ROWS = 2**30
PART_ROWS = 2**16  # the owner holds a few parts at a time, with an index entry for each row

Change = p.Open | p.Define | p.Append | p.Record | p.SetState


class Receipt(msgspec.Struct):
    """The ids that an import's rows got. Ids are never reused, so it lapses once the rows have gone."""

    first: int
    last: int
    best: int = -1  # a search's best action keeps its old id if it was known before


class Import:
    """It fills a buffer or a search. A subclass for another kind replaces `_prepare` and `_writes`."""

    def __init__(
        self, connection: Connection, source: Source, name: str, score: str | None, action: str | None,
        changes: dict[str, Any],
    ) -> None:  # fmt: skip
        self._connection, self._source, self._name, self._changes = connection, source, name, dict(changes)
        self._notes: list[str] = []
        self._sent = self._failed = self._episodes = self._further_draws = 0
        self._most_ids = source.rows
        self._trials: Trials | None = None
        self._repeats = self._has_forms = False
        if not source.columns:
            raise InvalidInput(f"{source.label} holds no columns and no rows.")
        if source.rows > _MOST_ROWS:
            raise InvalidInput(f"{source.label} has more than the limit of {_MOST_ROWS:,} rows. Split it.")
        self._stored = self._describe()
        self._prepare(score, action)
        reading = () if self._trials is None else (self._trials.score.name, self._trials.action_names)
        self._key = msgspec.json.encode([name, source.fingerprint, *reading]).decode()

    def _prepare(self, score: str | None, action: str | None) -> None:
        """Decide the kind of collection, and which field each column becomes."""
        source, name = self._source, self._name
        if self._stored and self._stored.kind == "episodes":
            raise InvalidInput(f"{name!r} is an episode set, so the file cannot fill a buffer. Use another name.")
        if self._stored and self._stored.kind == "buffer" and action is not None:
            raise InvalidInput(f"{name!r} is a buffer, and --action fills a search. Use another name.")
        self._exported = is_exported_search(source) and action in (None, "action_str")
        self._trials = self._trials_of(score, action)
        self._kind: Kind = "buffer" if self._trials is None else "search"
        self._plan = self._plan_buffer(score) if self._trials is None else self._plan_search(self._trials)

    def _describe(self) -> p.Description | None:
        try:
            return self._connection.call(p.Open(self._name))
        except NotFound:
            return None

    def _trials_of(self, score: str | None, action: str | None) -> Trials | None:
        """The file as a search's trials, or None if it fills a buffer."""
        source, kind = self._source, self._stored and self._stored.kind
        if kind == "buffer" or (not kind and action is None and source.origin and source.origin.kind != "search"):
            return None
        if self._exported:
            return Trials(source, action="action_str", score=score or "score", json_action=True)
        if kind or action is not None or optuna_state(source):
            return Trials(source, action=action, score=score)
        return None

    def _plan_search(self, trials: Trials) -> FieldPlan:
        origin, columns = self._source.origin, trials.field_columns
        if self._exported:
            columns = [c for c in columns if c.path != ("rank",) and (c.path, c.dtype) != (("on_policy",), "bool")]
            self._has_forms = any(c.path == ("action",) for c in columns)
            columns = [c for c in columns if c.path != ("action",)]
        if not self._stored and origin and (origin.score, trials.score.name) == ("score", "score"):
            self._changes = {"goal": origin.goal, "reference": origin.reference} | self._changes
        if not self._stored and "goal" not in self._changes and trials.optuna:
            self._changes["goal"] = "min"
            self._notes.append(
                "the file does not say its study's direction, so the goal is min, which is Optuna's default; "
                "if the study maximized, drop the search and import with --goal max"
            )
        return FieldPlan(self._source, columns, "search", self._settings(), self._held())

    def _plan_buffer(self, score: str | None) -> FieldPlan:
        source, origin = self._source, self._source.origin
        inherited = origin.score if origin and not self._stored else None
        if origin and inherited and score in (None, inherited) and any(c.path == (inherited,) for c in source.columns):
            score, self._changes = inherited, {"goal": origin.goal} | self._changes
        if score is None and "goal" in self._changes and not (self._stored and self._stored.settings.score):
            raise InvalidInput("--goal needs --score to name the column that ranks the rows.")
        column = None if score is None else score_column(source, score)
        if column is None and self._stored and (ranking := self._stored.settings.score):
            with suppress(InvalidInput):  # the file need not have the column, and a misfit is refused later
                score_column(source, ranking)
        settings = self._stored.settings if self._stored else settings_rules.DEFAULTS["buffer"]
        settings = msgspec.structs.replace(settings, **self._changes)
        plan = FieldPlan(source, source.columns, "buffer", settings, self._held(), column)
        if column is not None and column.path in plan.specs:
            self._changes["score"] = plan.specs[column.path].name
        self._settings()  # a refused setting should not wait for the last row
        return plan

    def _settings(self) -> settings_rules.Settings:
        return settings_rules.changed(self._kind, self._stored.settings if self._stored else None, self._changes)

    def _held(self) -> tuple[Spec, ...]:
        held = Layout.named(self._stored.layout).specs if self._stored else OWN_FIELDS[self._kind]
        return merge(held, self._form_field())

    def _form_field(self) -> tuple[Spec, ...]:
        return (Spec(FORM, "text"),) * self._has_forms

    def run(self, again: bool, progress: Progress | None, repeats: bool = False) -> Imported:
        if repeats and not self._trials:
            raise InvalidInput("--repeats is for a search. Name the columns of the action with --action.")
        self._repeats = repeats
        call, source = self._connection.call, self._source
        already = Imported(self._name, self._kind, source.rows, already=True)
        earlier = None if again else call(p.GetState(_SCOPE, self._key))
        if earlier and self._describe() and self._is_in_force(msgspec.json.decode(earlier, type=Receipt)):
            return already
        first = self._connection.take_ids(max(self._most_ids, 1))
        receipt, token = Receipt(first, first + self._most_ids - 1), new_token()
        try:
            count = 0
            for change in self._changes_for(receipt, progress or _ignore):
                call(p.Spool(token, count, change))
                count += 1
            with self._alone():
                if not again and call(p.GetState(_SCOPE, self._key)) != earlier:  # another import was quicker
                    call(p.Cancel(token))
                    return already
                before = call(p.GetStats(self._name)) if self._stored else None
                latest = self._value("SELECT epoch_us(max(_time)) FROM {}") if self._stored and self._trials else None
                self._apply(token, count, receipt)
        except BaseException:
            with suppress(Error):
                call(p.Cancel(token))
            raise
        return self._report(receipt, before, latest)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Wait until no other import of this file is between its last look at the receipt and its commit."""
        token = new_token()
        try:
            while True:
                with suppress(Busy):
                    self._connection.call(p.Spool(token, 0, p.SetState(_SCOPE, {}), lock=self._key))
                    break
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            with suppress(Error):
                self._connection.call(p.Cancel(token))

    def _changes_for(self, receipt: Receipt, progress: Progress) -> Iterator[Change]:
        yield p.Open(self._name, self._kind, self._changes)
        yield p.Define(self._name, (*self._plan.specs.values(), *self._form_field()))
        progress(0, self._source.rows)
        yield from self._writes(receipt, progress)
        progress(self._source.rows, self._source.rows)
        yield p.SetState(_SCOPE, {self._key: msgspec.json.encode(receipt)})

    def _writes(self, receipt: Receipt, progress: Progress) -> Iterator[Change]:
        for rows in self._trial_rows(self._trials, receipt, progress) if self._trials else self._plain_rows(progress):
            rows.ids = receipt.first + self._sent + np.arange(len(rows))
            self._sent += len(rows)
            for start in range(0, len(rows), PART_ROWS):
                part = rows.between(start, start + PART_ROWS).pack()
                if self._trials:
                    yield p.Record(self._name, new_token(), part, repeat=self._repeats)
                else:
                    yield p.Append(self._name, part, [len(part)])

    def _plain_rows(self, progress: Progress) -> Iterator[Rows]:
        for chunk in self._source.chunks():
            yield self._plan.pack(chunk, len(chunk), {})
            progress(self._sent, self._source.rows)

    def _trial_rows(self, trials: Trials, receipt: Receipt, progress: Progress) -> Iterator[Rows]:
        def is_known(digest: bytes) -> bool:
            return self._stored is not None and self._connection.call(p.Lookup(self._name, digest)) is not None

        total = self._source.rows
        chosen = BestTrials(self._source, trials, self._settings().goal, is_known, self._repeats)
        for seen in chosen.choose():
            progress(seen // 2, total)
        for actions, scores, fields in chosen:
            flags = fields.columns.get(("on_policy",)) if ("on_policy",) not in self._plan.specs else None
            own: dict[Path, Any] = {("action_str",): [action.decode() for action in actions], ("score",): scores}
            own["on_policy",] = np.zeros(len(actions), bool) if flags is None else flags
            if self._has_forms:
                own[FORM] = forms_of(actions, fields.columns["action",])
            self._failed += int(np.isnan(scores).sum())
            yield self._plan.pack(fields, len(actions), own)
            progress((total + self._sent) // 2, total)
        if self._stored and chosen.best:
            known = "SELECT max(_id) FROM meta.ledger WHERE collection = ? AND digest = ?"
            old_id = self._value(known, self._name, chosen.best.hex())
            receipt.best = -1 if old_id is None else old_id
        self._notes += trials.notes
        if chosen.repeats and not self._repeats:
            self._notes.append(
                f"left out {chosen.repeats:,} of the rows for repeating an action; each action keeps its best row, "
                "whereas --repeats would rank it by the mean of all"
            )
        if self._repeats and chosen.further_draws:
            self._further_draws = chosen.further_draws
            self._notes.append(f"{chosen.further_draws:,} of the rows are further draws; each action has their mean")
        if chosen.known_failures:
            self._notes.append(f"left out {chosen.known_failures:,} of the failures: the search has their results")

    def _apply(self, token: str, count: int, receipt: Receipt) -> None:
        try:
            self._connection.call(p.ApplySpool(token, count))
        except ConnectionFailed:  # the owner died, and the receipt tells whether it had committed
            if self._connection.call(p.GetState(_SCOPE, self._key)) != msgspec.json.encode(receipt):
                raise

    def _report(self, receipt: Receipt, before: p.Stats | None, latest: int | None) -> Imported:
        after, scored = self._connection.call(p.GetStats(self._name)), self._sent - self._failed
        evicted = after.evicted - (before.evicted if before else 0)
        replaced = (
            self._sent - self._further_draws - (after.evaluated - before.evaluated) if before and self._trials else 0
        )
        if replaced > 0:
            scores = "the file's scores" + " as further draws" * self._repeats
            self._notes.append(f"the search knew {replaced:,} of the actions already; they now have {scores}")
        if not evicted:
            kept = scored
        elif replaced > 0:  # those rows have their old ids, and a new time
            kept = min(scored, self._value("SELECT count(*) FROM {} WHERE epoch_us(_time) > ?", latest or 0))
        else:
            kept = self._count_held(receipt)
        notes, read = (*self._source.notes, *self._plan.notes, *self._notes), self._source.rows
        counts = read, kept, evicted, self._failed, read - self._sent
        return Imported(self._name, self._kind, *counts, notes=notes, episodes=self._episodes)

    def _is_in_force(self, receipt: Receipt) -> bool:
        """Draws would count twice if they were imported again, so for them eviction does not end a receipt."""
        if not self._repeats:
            return bool(self._count_held(receipt))
        query = "SELECT count(*) FROM meta.ledger WHERE collection = ? AND (_id BETWEEN ? AND ? OR _id = ?)"
        return bool(self._value(query, self._name, receipt.first, receipt.last, receipt.best))

    def _count_held(self, receipt: Receipt) -> int:
        query = "SELECT count(*) FROM {} WHERE _id BETWEEN ? AND ? OR _id = ?"
        return int(self._value(query, receipt.first, receipt.last, receipt.best))

    def _value(self, query: str, *params: int | str) -> Any:
        """The one value of a query, in which {} stands for the collection."""
        view = view_name(self._connection.call(p.Open(self._name)).sql_name)
        return run_query(self._connection, query.format(view), params, None, None).read_all()[0][0].as_py()


def _ignore(done: int, total: int) -> None:
    pass

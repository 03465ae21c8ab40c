"""Importing a file. Its rows are set aside in the owner, and then applied as one transaction."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from replaydb._client.sql import run_query
from replaydb._core import settings as settings_rules
from replaydb._core.errors import Busy, ConnectionFailed, Error, InvalidInput, NotFound
from replaydb._core.rows.fields import Path, Spec, merge
from replaydb._core.rows.layout import Layout, Rows
from replaydb._core.settings import OWN_FIELDS, KindName
from replaydb._core.sql_text import view_name
from replaydb._features.queues.messages import AppendGroups
from replaydb._features.searches import messages as search_messages
from replaydb._files.chunk import Chunk
from replaydb._files.origin import Origin
from replaydb._files.source import Source
from replaydb._files.trials.scores import score_column
from replaydb._kernel import protocol as p
from replaydb._kernel.protocol.base import new_token
from replaydb._store.transfer.import_fields import FieldPlan
from replaydb._store.transfer.imported import Imported, Progress
from replaydb._transport.interface import Connection

_POLL_SECONDS = 0.05
_MOST_ROWS = 2**30
PART_ROWS = 2**16  # the owner holds a few parts at a time, with an index entry for each row

SpooledPart = p.Open | p.Define | p.Append | AppendGroups | search_messages.Record | p.SetState


@dataclass(frozen=True, slots=True)
class Options:
    """What the user has said of the rows' meaning. Each is as in `Store.import_file`."""

    shrink: bool = False
    repeats: bool = False
    conflicts: str | None = None
    ends: str | None = None


class Receipt(msgspec.Struct):
    """That a collection has had a file, and the ids that its rows got. The owner deletes it with the rows."""

    first: int
    last: int
    best: int = -1  # in earlier formats, the id of a search's best action if it was known before
    tracked: bool = False  # earlier formats left it in place when the collection was cleared or dropped


class Import:
    """It fills a buffer. A subclass for another kind replaces `_prepare` and `_writes`."""

    kind: KindName = "buffer"

    def __init__(
        self, connection: Connection, source: Source, name: str, score: str | None, action: str | None,
        changes: dict[str, Any], options: Options,
    ) -> None:  # fmt: skip
        self._connection, self._source, self._name, self._changes = connection, source, name, dict(changes)
        self._options = options
        self._notes: list[str] = []
        self._sent = self._failed = self._episodes = 0
        self._most_ids = source.rows
        self._more_fields: tuple[Spec, ...] = ()
        self._reading: tuple[object, ...] = ()  # whatever makes another import of the same file
        if not source.columns:
            raise InvalidInput(f"{source.label} holds no columns and no rows.")
        if source.rows > _MOST_ROWS:
            raise InvalidInput(f"{source.label} has more than the limit of {_MOST_ROWS:,} rows. Split it.")
        if self.kind != "search" and (self._options.repeats or self._options.conflicts):
            option = "--repeats" if self._options.repeats else "--conflicts"
            raise InvalidInput(f"{option} is for a search. Name the columns of the action with --action.")
        if self.kind != "episodes" and self._options.ends:
            raise InvalidInput("--ends is for an episode set. Pass --episodes too.")
        self._stored = describe(connection, name)
        self._prepare(score, action)
        self._key = msgspec.json.encode([name, source.fingerprint, *self._reading]).decode()

    def _prepare(self, score: str | None, action: str | None) -> None:
        """Decide the settings, and which field each column becomes."""
        source, origin, stored = self._source, self._source.origin, self._stored
        if stored and stored.kind != "buffer":
            raise InvalidInput(f"{self._name!r} is not a buffer, so the file cannot fill it. Use another name.")
        if action is not None:
            raise InvalidInput(f"{self._name!r} is a buffer, and --action fills a search. Use another name.")
        if origin and not stored and any(column.path == (origin.group_by,) for column in source.columns):
            self._changes |= {"group_by": origin.group_by, "group_size": origin.group_size}
        ranking = stored.settings.score if stored else None
        if origin and origin.score and any(column.path == (origin.score,) for column in source.columns):
            score = score or (None if stored else origin.score)
            if origin.score == (score or ranking):
                self._inherit_goal(origin)
        if score is None and "goal" in self._changes and not ranking:
            raise InvalidInput("--goal needs --score to name the column that ranks the rows.")
        column = None if score is None else score_column(source, score)
        if column is None and ranking:
            with suppress(InvalidInput):  # the file need not have the column, and a misfit is refused later
                score_column(source, ranking)
        self._refuse_doubts(but=[column.path] if column else [])
        settings = stored.settings if stored else settings_rules.DEFAULTS["buffer"]
        settings = msgspec.structs.replace(settings, **self._changes)
        self._plan = FieldPlan(source, source.columns, "buffer", settings, self._held(), column)
        if column is not None and column.path in self._plan.specs:
            self._require_goal(column.name)
            self._changes["score"] = self._plan.specs[column.path].name
        self._settings()  # a refused setting should not wait for the last row

    def _inherit_goal(self, origin: Origin) -> bool:
        """Take the goal that an export states, unless the user has given one."""
        if "goal" in self._changes:
            return False
        if self._stored and self._stored.settings.score and self._stored.settings.goal != origin.goal:
            raise InvalidInput(
                f"{self._source.label} has the goal {origin.goal}, but {self._name!r} has the other. "
                f"Use another name, or pass --goal {self._stored.settings.goal} to rank its rows that way."
            )
        self._changes["goal"] = origin.goal
        return True

    def _require_goal(self, score: str) -> None:
        if "goal" not in self._changes and not (self._stored and self._stored.settings.score):
            raise InvalidInput(
                f"{self._source.label} does not say whether the lowest or the highest {score!r} is best. "
                "Pass --goal min or --goal max (goal= in Python)."
            )

    def _refuse_doubts(self, but: Iterable[Path]) -> None:
        """A column is surely of numbers if it is one of these, or goes into a field of numbers."""
        numbers = {*but, *(spec.path for spec in self._held() if spec.numeric)}
        for path, doubt in self._source.doubts.items():
            if path not in numbers:
                raise InvalidInput(f"{self._source.label}: {doubt}")

    def _settings(self) -> settings_rules.Settings:
        return settings_rules.changed(self.kind, self._stored.settings if self._stored else None, self._changes)

    def _held(self) -> tuple[Spec, ...]:
        held = Layout.named(self._stored.layout).specs if self._stored else OWN_FIELDS[self.kind]
        return merge(held, self._more_fields)

    def run(self, again: bool, progress: Progress | None) -> Imported:
        call, source = self._connection.call, self._source
        already = Imported(self._name, self.kind, source.rows, already=True)
        earlier = None if again else call(p.GetState(p.IMPORT_STATE, self._key))
        if earlier and describe(self._connection, self._name):
            receipt = msgspec.json.decode(earlier, type=Receipt)
            if receipt.tracked or self._still_has(receipt):
                return already
        first = self._connection.take_ids(max(self._most_ids, 1))
        receipt = Receipt(first, first + self._most_ids - 1, tracked=True)
        parts = self._changes_for(receipt, progress or (lambda done, total: None))
        with spooled(self._connection, parts) as spool, self._alone():
            if not again and call(p.GetState(p.IMPORT_STATE, self._key)) != earlier:  # another was quicker
                call(p.Cancel(spool.token))
                return already
            before = call(p.GetStats(self._name)).evicted if self._stored else 0
            self._commit(spool, receipt)
        evicted = call(p.GetStats(self._name)).evicted - before
        counts = source.rows, self._count_kept(receipt, evicted), evicted, self._failed, source.rows - self._sent
        notes = (*source.notes, *self._plan.notes, *self._notes)
        return Imported(self._name, self.kind, *counts, notes=notes, episodes=self._episodes)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Wait until no other import of this file is between its last look at the receipt and its commit."""
        token = new_token()
        try:
            while True:
                with suppress(Busy):
                    self._connection.call(p.Spool(token, 0, p.SetState(p.IMPORT_STATE, {}), lock=self._key))
                    break
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            with suppress(Error):
                self._connection.call(p.Cancel(token))

    def _changes_for(self, receipt: Receipt, progress: Progress) -> Iterator[SpooledPart]:
        yield p.Open(self._name, self.kind, self._changes, shrink=self._options.shrink)
        yield p.Define(self._name, (*self._plan.specs.values(), *self._more_fields))
        progress(0, self._source.rows)
        yield from self._writes(receipt, progress)
        progress(self._source.rows, self._source.rows)
        yield p.SetState(p.IMPORT_STATE, {self._key: msgspec.json.encode(receipt)})

    def _writes(self, receipt: Receipt, progress: Progress) -> Iterator[SpooledPart]:
        for chunk in self._source.chunks():
            rows = self._numbered(chunk, receipt)
            for start in range(0, len(rows), PART_ROWS):
                part = rows.between(start, start + PART_ROWS).pack()
                yield p.Append(self._name, part, [len(part)])
            progress(self._sent, self._source.rows)

    def _numbered(self, chunk: Chunk, receipt: Receipt) -> Rows:
        """The chunk's rows, with the next ids."""
        rows = self._plan.pack(chunk, len(chunk), {})
        rows.ids = receipt.first + self._sent + np.arange(len(rows))
        self._sent += len(rows)
        return rows

    def _commit(self, spool: p.ApplySpool, receipt: Receipt) -> None:
        try:
            self._connection.call(spool)
        except ConnectionFailed:  # the owner died, and the receipt tells whether it had committed
            if self._connection.call(p.GetState(p.IMPORT_STATE, self._key)) != msgspec.json.encode(receipt):
                raise

    def _count_kept(self, receipt: Receipt, evicted: int) -> int:
        return self._count_held(receipt) if evicted else self._sent

    def _still_has(self, receipt: Receipt) -> bool:
        """Whether the rows of a receipt that was not tracked are held, or seem to have been evicted."""
        stats = self._connection.call(p.GetStats(self._name))
        return bool((stats.rows and stats.evicted) or self._count_held(receipt))

    def _count_held(self, receipt: Receipt) -> int:
        query = "SELECT count(*) FROM {} WHERE _id BETWEEN ? AND ?"
        return int(self._value(query, receipt.first, receipt.last))

    def _value(self, query: str, *params: int | str) -> Any:
        """The one value of a query, in which {} stands for the collection."""
        view = view_name(self._connection.call(p.Open(self._name)).sql_name)
        return run_query(self._connection, query.format(view), params, None, None).read_all()[0][0].as_py()


@contextmanager
def spooled(connection: Connection, parts: Iterable[Any]) -> Iterator[p.ApplySpool]:
    """Set the parts aside in the owner, and give the request that applies them. Any error takes them back."""
    token, count = new_token(), 0
    try:
        for part in parts:
            connection.call(p.Spool(token, count, part))
            count += 1
        yield p.ApplySpool(token, count)
    except BaseException:
        with suppress(Error):
            connection.call(p.Cancel(token))
        raise


def describe(connection: Connection, name: str) -> p.Description | None:
    try:
        return connection.call(p.Open(name))
    except NotFound:
        return None

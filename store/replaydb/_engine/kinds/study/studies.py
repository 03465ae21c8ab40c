"""The store's studies, each loaded on first use."""

from typing import cast

import sqlalchemy as sa

from replaydb._engine.commit.changes import StudyAttrSet, StudyCreated
from replaydb._engine.commit.clients import Holder
from replaydb._engine.commit.committer import Committer
from replaydb._engine.kinds.study.documents import Document, assignments
from replaydb._engine.kinds.study.trials import Trials
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.entry import Entry
from replaydb._errors import NotFound
from replaydb._protocol import AttrScope, CreateStudy, Direction, Stats, Study


class LiveStudy:
    """A study's directions and attributes. Every method needs the engine's lock."""

    def __init__(self, committer: Committer, entry: Entry, created: StudyCreated) -> None:
        self.entry, self.created = entry, created
        self.attrs = {"user": Document(), "system": Document()}
        self._committer = committer
        self._positions: dict[tuple[str, str], int] = {}

    @staticmethod
    def load(committer: Committer, cursor: Cursor, entry: Entry) -> "LiveStudy":
        (row,) = cursor.all(sa.select(schema.studies).where(schema.studies.c.collection == entry.id))
        study, attrs = LiveStudy(committer, entry, StudyCreated(*row)), schema.study_attrs.c
        stored = sa.select(attrs.scope, attrs.name, attrs.value, attrs.position).where(attrs.collection == entry.id)
        for scope, name, value, position in cursor.all(stored.order_by(attrs.position)):
            study.attrs[scope].members[name], study._positions[scope, name] = value, position
        return study

    def describe(self) -> Study:
        entry, user, system = self.entry, self.attrs["user"].text(), self.attrs["system"].text()
        directions = cast(list[Direction], self.created.directions.split())
        return Study(entry.id, entry.name, entry.sql_name, directions, user, system)

    def set_attr(self, scope: AttrScope, key: str, value: str, exact: str | None = None) -> None:
        for where, name, text in assignments(self.attrs["system"], scope, key, value, exact):
            self.attrs[where].members[name] = text
            position, study = self._positions.setdefault((where, name), len(self._positions)), self.entry.id
            self._committer.record(StudyAttrSet(f"{study}:{position}", study, position, where, name, text), len(text))


class Studies:
    """Every method needs the engine's lock, except `holders`. `entries` is the catalog, which its owner keeps."""

    def __init__(self, committer: Committer, entries: dict[str, Entry]) -> None:
        self._committer, self._entries = committer, entries
        self._loaded: dict[int, LiveStudy] = {}
        self._trials: dict[int, Trials] = {}  # loaded apart, so that studies are listed quickly
        if any(entry.kind == "study" for entry in entries.values()):
            held = sa.select(schema.trials.c.collection).where(schema.trials.c.client.is_not(None)).distinct()
            for (study,) in committer.read(lambda cursor: cursor.all(held)):
                self.trials(study)

    def ids(self) -> dict[str, int]:
        return {name: entry.id for name, entry in self._entries.items() if entry.kind == "study"}

    def get(self, study: int) -> LiveStudy:
        if (live := self._loaded.get(study)) is None:
            entry = next((e for e in self._entries.values() if e.id == study and e.kind == "study"), None)
            if entry is None:
                raise NotFound(
                    f"The store has no study with the id {study}. It was deleted, or restored and must be loaded again."
                )
            live = self._committer.read(lambda cursor: LiveStudy.load(self._committer, cursor, entry))
            self._loaded[study] = live
        return live

    def trials(self, study: int) -> Trials:
        if (trials := self._trials.get(study)) is None:
            entry = self.get(study).entry
            trials = self._trials[study] = self._committer.read(lambda cursor: Trials(self._committer, cursor, entry))
        return trials

    def create(self, entry: Entry, request: CreateStudy) -> None:
        """The catalog has just made the entry."""
        self._committer.record(created := StudyCreated(entry.id, " ".join(request.directions), request.token))
        study = self._loaded[entry.id] = LiveStudy(self._committer, entry, created)
        for name, value in Document(request.user_attrs).members.items():
            study.set_attr("user", name, value)
        for name, value in Document(request.system_attrs).members.items():
            study.set_attr("system", name, value)

    def forget(self, study: int) -> None:
        self._loaded.pop(study, None)
        self._trials.pop(study, None)

    def live_stats(self) -> dict[str, Stats]:
        return {stats.name: stats for stats in map(Trials.stats, self._trials.values())}

    def holders(self) -> set[Holder]:
        held = (trial.holder for trials in list(self._trials.values()) for trial in list(trials.held.values()))
        return set(filter(None, held))

    def release(self, holder: Holder, reason: str) -> bool:
        """Fail the trials that a client holds. Returns whether there were any."""
        found = [
            (trials, trial)
            for trials in self._trials.values()
            for trial in trials.held.values()
            if trial.holder and trial.holder.client == holder.client
        ]
        for trials, trial in found:
            trials.abandon(trial, reason)
        return bool(found)

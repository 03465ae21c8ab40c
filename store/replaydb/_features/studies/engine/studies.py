"""The store's studies, each loaded on first use."""

from typing import cast

import sqlalchemy as sa

from replaydb._core.errors import NotFound
from replaydb._features.studies.engine import tables
from replaydb._features.studies.engine.documents import Document, assignments
from replaydb._features.studies.engine.tables import StudyAttrSet, StudyCreated
from replaydb._features.studies.engine.trials import Trials
from replaydb._features.studies.messages import AttrScope, CreateStudy, Direction, Study
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.holds import Holdings, held_by_clients
from replaydb._kernel.protocol import Stats
from replaydb._kernel.registry import Registry
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry


class LiveStudy:
    """A study's directions and attributes. Every method needs the engine's lock."""

    def __init__(self, committer: Committer, entry: Entry, created: StudyCreated) -> None:
        self.entry, self.created = entry, created
        self.attrs = {"user": Document(), "system": Document()}
        self._committer = committer
        self._positions: dict[tuple[str, str], int] = {}

    @staticmethod
    def load(committer: Committer, cursor: Cursor, entry: Entry) -> "LiveStudy":
        (row,) = cursor.all(sa.select(tables.studies).where(tables.studies.c.collection == entry.id))
        study, attrs = LiveStudy(committer, entry, StudyCreated(*row)), tables.study_attrs.c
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


@held_by_clients
class Studies(Holdings):
    def __init__(self, registry: Registry, cursor: Cursor) -> None:
        self._committer, self._entries = registry.context.committer, registry.entries
        self._loaded: dict[int, LiveStudy] = {}
        self._trials: dict[int, Trials] = {}  # loaded apart, so that studies are listed quickly
        if any(entry.kind == "study" for entry in self._entries.values()):
            held = sa.select(tables.trials.c.collection).where(tables.trials.c.client.is_not(None)).distinct()
            for (study,) in cursor.all(held):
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

    def dropped(self, entry: Entry) -> None:
        if entry.kind == "study":
            self._committer.pending.freed_bytes += self.trials(entry.id).totals.nbytes
            del self._loaded[entry.id], self._trials[entry.id]

    def live_stats(self, entry: Entry) -> Stats | None:
        return self._trials[entry.id].stats() if entry.id in self._trials else None

    def holders(self) -> set[Holder]:
        held = (trial.holder for trials in list(self._trials.values()) for trial in list(trials.held.values()))
        return set(filter(None, held))

    def release(self, holder: Holder, loss: str | None) -> bool:
        found = [
            (trials, trial)
            for trials in self._trials.values()
            for trial in trials.held.values()
            if trial.holder and trial.holder.client == holder.client
        ]
        for trials, trial in found:
            trials.abandon(trial, loss or "The worker closed the store while the trial was running.")
        return bool(found)

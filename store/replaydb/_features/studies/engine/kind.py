"""Studies as a kind of collection, which has trials in place of rows."""

from replaydb._features.studies.engine import view
from replaydb._features.studies.engine.copying import StudyCopier
from replaydb._features.studies.engine.studies import Studies
from replaydb._features.studies.engine.totals import StudyRecount
from replaydb._kernel import protocol as p
from replaydb._kernel.kinds import Kind
from replaydb._kernel.registry import Registry
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry


class StudyKind(Kind):
    name, article, has_rows = "study", "an Optuna study", False
    recount, copier = StudyRecount, StudyCopier
    reuses_ids = False  # workers know a study by its id, and must not mix its trials with another's
    shared_table = "searches"  # where it leaves nothing, since its trials have tables of their own

    def opener(self, name: str) -> str:
        return "replaydb.optuna.Storage"

    def create_views(self, cursor: Cursor, entry: Entry) -> None:
        view.create(cursor, entry.id)

    def stats(self, registry: Registry, entry: Entry, *, load: bool) -> p.Stats | None:
        studies = registry.held(Studies)
        return studies.trials(entry.id).stats() if load else studies.live_stats(entry)

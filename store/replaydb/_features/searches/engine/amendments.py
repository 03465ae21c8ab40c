"""The changes that amend a search's ledger after the fact. They name attempts by number, so they can go last."""

from collections.abc import Sequence
from typing import get_args

from replaydb._features.searches.engine import history_view, ledger, tables
from replaydb._kernel.commit.tables import follows
from replaydb._kernel.storage import catalog
from replaydb._kernel.storage.cursor import GIVEN, Cursor, name_of

Amendment = (
    tables.AttemptsWithdrawn
    | tables.AttemptsExcused
    | tables.ResultAnnotated
    | tables.LookupAdmitted
    | tables.ActionTypesLearned
)

_ATTEMPTS = name_of(tables.attempts)


@follows(*get_args(Amendment))
def amend(cursor: Cursor, amendments: Sequence[Amendment]) -> None:
    if admitted := [change.number for change in amendments if isinstance(change, tables.LookupAdmitted)]:
        with cursor.among("number", admitted) as (condition, params):
            cursor.execute(f"UPDATE {_ATTEMPTS} SET source = 'record', replay = true WHERE {condition}", params)
    if excused := [n for change in amendments if isinstance(change, tables.AttemptsExcused) for n in change.numbers]:
        with cursor.among("number", excused) as (condition, params):
            cursor.execute(f"UPDATE {_ATTEMPTS} SET excused = true WHERE {condition}", params)
    if annotated := {change.number: change for change in amendments if isinstance(change, tables.ResultAnnotated)}:
        sizes, times = zip(*((change.field_bytes, change.time) for change in annotated.values()), strict=True)
        with cursor.given(key=list(annotated), size=list(sizes), time=list(times)):
            cursor.execute(
                f"""UPDATE {_ATTEMPTS} SET kept_bytes = size + {ledger.OWN_BYTES_SQL}, annotated = time
                FROM {GIVEN} WHERE number = key"""
            )
    for change in amendments:
        if isinstance(change, tables.AttemptsWithdrawn):
            with cursor.given(key=change.digests):
                cursor.execute(
                    f"""UPDATE {_ATTEMPTS} SET status = 'withdrawn', final = false, withdrawal = ?
                    WHERE collection = ? AND final AND number <= ? AND digest IN (FROM {GIVEN})""",
                    [change.token, change.collection, change.last],
                )
    for collection in {change.collection for change in amendments if isinstance(change, tables.ActionTypesLearned)}:
        for entry in catalog.load(cursor, collection).values():
            history_view.create(cursor, entry)

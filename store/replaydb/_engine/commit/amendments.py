"""The changes that amend a search's ledger after the fact. They name attempts by number, so they can go last."""

from collections.abc import Sequence

from replaydb._engine.commit import changes as c
from replaydb._engine.storage import catalog, schema
from replaydb._engine.storage.cursor import GIVEN, Cursor, name_of
from replaydb._engine.storage.views import history

Amendment = c.AttemptsWithdrawn | c.LookupAdmitted | c.ActionTypesLearned

_ATTEMPTS = name_of(schema.attempts)


def amend(cursor: Cursor, amendments: Sequence[Amendment]) -> None:
    if admitted := [change.number for change in amendments if isinstance(change, c.LookupAdmitted)]:
        with cursor.among("number", admitted) as (condition, params):
            cursor.execute(f"UPDATE {_ATTEMPTS} SET source = 'record', replay = true WHERE {condition}", params)
    for change in amendments:
        if isinstance(change, c.AttemptsWithdrawn):
            with cursor.given(key=change.digests):
                cursor.execute(
                    f"""UPDATE {_ATTEMPTS} SET status = 'withdrawn', final = false, withdrawal = ?
                    WHERE collection = ? AND final AND number <= ? AND digest IN (FROM {GIVEN})""",
                    [change.token, change.collection, change.last],
                )
    for collection in {change.collection for change in amendments if isinstance(change, c.ActionTypesLearned)}:
        for entry in catalog.load(cursor, collection).values():
            history.create(cursor, entry)

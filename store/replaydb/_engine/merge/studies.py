"""Copying a study. Where several stores have it, their trials follow one another and are numbered afresh."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from replaydb._engine.commit.changes import AnyChange, ParameterSaved, StudyAttrSet, StudyCreated
from replaydb._engine.commit.tables import write_changes
from replaydb._engine.kinds.study.parameters import Distribution, common_type, saved_parameter
from replaydb._engine.merge.plan import Part, conflict
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._engine.storage.entry import Entry
from replaydb._protocol import TRIAL_IDS_PER_STUDY


def copy_study(cursor: Cursor, entry: Entry, parts: Sequence[Part]) -> None:
    described: list[AnyChange] = [_created(cursor, entry, parts), *_attrs(cursor, entry, parts)]
    described += _parameters(cursor, entry, parts)
    cursor.execute("BEGIN")
    write_changes(cursor, described)
    numbers = versions = 0
    for part in parts:
        _copy_trials(cursor, entry, part, numbers, versions)
        ((count, version),) = cursor.all(f"SELECT count(*), coalesce(max(version), 0) {_of(part, schema.trials)}")
        numbers, versions = numbers + count, versions + version
    cursor.execute("COMMIT")


def _of(part: Part, table: sa.Table) -> str:
    return f"FROM {part.source.table(table)} WHERE collection = {part.entry.id}"


def _created(cursor: Cursor, entry: Entry, parts: Sequence[Part]) -> StudyCreated:
    directions = [cursor.one(f"SELECT directions {_of(part, schema.studies)}") for part in parts]
    for part, theirs in zip(parts, directions, strict=True):
        if theirs != directions[0]:
            raise conflict("the list of directions", parts[0], repr(directions[0]), part, repr(theirs))
    return StudyCreated(entry.id, directions[0], 0)


def _attrs(cursor: Cursor, entry: Entry, parts: Sequence[Part]) -> Iterator[StudyAttrSet]:
    """The first store's value holds."""
    values: dict[tuple[str, str], str] = {}
    for part in parts:
        stored = f"SELECT scope, name, value {_of(part, schema.study_attrs)} ORDER BY position"
        for scope, name, value in cursor.all(stored):
            values.setdefault((scope, name), value)
    for position, ((scope, name), value) in enumerate(values.items()):
        yield StudyAttrSet(f"{entry.id}:{position}", entry.id, position, scope, name, value)


def _parameters(cursor: Cursor, entry: Entry, parts: Sequence[Part]) -> list[ParameterSaved]:
    types: dict[str, str] = {}
    drawn: dict[str, tuple[Part, str]] = {}
    for part in parts:
        stored = f"SELECT name, sql_type, distribution {_of(part, schema.parameters)} ORDER BY position"
        for name, sql_type, text in cursor.all(stored):
            types[name] = common_type(types.get(name, sql_type), sql_type)
            if text is not None:
                first, theirs = drawn.setdefault(name, (part, text))
                if Distribution.of(theirs).family != Distribution.of(text).family:
                    raise conflict(f"parameter {name!r}", first, theirs[:200], part, text[:200])
    return [
        saved_parameter(entry.id, position, name, sql_type, drawn[name][1] if name in drawn else None)
        for position, (name, sql_type) in enumerate(types.items())
    ]


def _copy_trials(cursor: Cursor, entry: Entry, part: Part, numbers: int, versions: int) -> None:
    """A trial that a worker held when its store closed has failed."""
    number = f"(number + {numbers})"
    cursor.execute(
        f"""INSERT INTO {name_of(schema.trials)} SELECT * REPLACE (
            {entry.id * TRIAL_IDS_PER_STUDY} + {number} AS id, {entry.id} AS collection, {number} AS number,
            version + {versions} AS version, if(client IS NULL, state, 'FAIL') AS state,
            if(client IS NULL, finished, started) AS finished, NULL AS client, NULL AS process
        ) {_of(part, schema.trials)} ORDER BY number"""
    )
    cursor.execute(
        f"""INSERT INTO {name_of(schema.trial_steps)}
        SELECT concat_ws(':', {entry.id}, {number}, step), {entry.id}, {number}, step, value
        {_of(part, schema.trial_steps)}"""
    )

"""The view that carries a study's name in SQL, with a typed column for each parameter."""

import sqlalchemy as sa

from replaydb._core.sql_text import distinct_name, fold, literal, quote
from replaydb._features.studies.engine import tables
from replaydb._kernel.commit.tables import follows
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor, name_of

MOST_PARAMETERS = 1000  # that get a column; meta.trials has the others

_STATE = "if(t.client IS NOT NULL AND NOT _replaydb.is_live(), 'FAIL', t.state)"
_LAST_COLUMNS = {
    "feasible": "t.feasible",
    "started": "make_timestamp(t.started)",
    "finished": "make_timestamp(t.finished)",
    "seconds": "(t.finished - t.started) / 1e6",
    "worker": "t.worker",
    "user_attrs": "t.user_attrs::JSON",
    "system_attrs": "t.system_attrs::JSON",
}


def create(cursor: Cursor, collection: int) -> None:
    """It goes by the tables alone, and does nothing until they hold the study."""
    studies, parameters = tables.studies.c, tables.parameters.c
    directions = cursor.one(sa.select(studies.directions).where(studies.collection == collection))
    if directions is None:
        return
    sql_name = cursor.one(sa.select(schema.collections.c.sql_name).where(schema.collections.c.id == collection))
    mine = sa.select(parameters.name, parameters.sql_type).where(parameters.collection == collection)
    types = cursor.all(mine.order_by(parameters.position))[:MOST_PARAMETERS]
    columns = {"number": "t.number", "state": _STATE, **_value_columns(len(directions.split()))}
    taken = {*columns, *_LAST_COLUMNS}
    for place, (name, sql_type) in enumerate(types, 1):
        wanted = f"params_{name}" if not name or fold(name) in taken else name
        columns[distinct_name(wanted, taken)] = f"TRY_CAST(t.chosen[{place}] AS {sql_type})"
    selected = ", ".join(f"{value} AS {quote(name)}" for name, value in (columns | _LAST_COLUMNS).items())
    # One call parses a trial's parameters once, however many there are.
    pointers = ", ".join(literal("/" + name.replace("~", "~0").replace("/", "~1")) for name, _ in types)
    chosen = f", json_extract_string(params, [{pointers}]) AS chosen" * bool(types)
    source = f"(SELECT *{chosen} FROM {name_of(tables.trials)} WHERE collection = {collection}) t"
    cursor.duck.execute(
        f"CREATE OR REPLACE VIEW main.{quote(sql_name)} AS SELECT {selected} FROM {source} ORDER BY t.number"
    )


@follows(tables.StudyCreated, tables.ParameterSaved)
def _create_again(cursor: Cursor, changes: list[tables.StudyCreated | tables.ParameterSaved]) -> None:
    for study in {change.collection for change in changes}:
        create(cursor, study)


def _value_columns(objectives: int) -> dict[str, str]:
    if objectives == 1:
        return {"value": "t.value"}
    return {f"values_{n}": f"(t.objectives ->> {n})::DOUBLE" for n in range(objectives)}

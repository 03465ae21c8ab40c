"""A commit log lies in front of the tables, and holds young claims too. Optuna's studies get tables.

The earlier tables keep their columns. The new number makes a release that would ignore the log refuse the file.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_TYPES = {"int": sa.BigInteger, "text": sa.String, "real": sa.Double, "bool": sa.Boolean}

_STUDY_TABLES = {
    "studies": "collection:int directions:text token:int",
    "study_attrs": "key:text collection:int position:int scope:text name:text value:text",
    "parameters": "key:text collection:int position:int name:text sql_type:text distribution:text",
    "trials": "id:int collection:int number:int version:int state:text value:real objectives:text feasible:bool "
    "started:int finished:int params:text distributions:text user_attrs:text system_attrs:text bytes:int "
    "worker:text client:text process:text retries:int created_by:int changed_by:int",
    "trial_steps": "key:text collection:int number:int step:int value:real",
}

_STUDY = ("collection", "c.name", "Name of the study")
_TRIAL = ("number", "t.number", "Counts the study's trials from 0")
_JOIN = "t JOIN _replaydb.collections c ON c.id = t.collection"
_STUDY_ATTRS = """(SELECT json_group_object(a.name, a.value::JSON) FROM _replaydb.study_attrs a
    WHERE a.collection = t.collection AND a.scope = '{}')"""

# Each view: its comment, its columns as (name, expression, comment), and its FROM clause.
_STUDY_VIEWS = {
    "studies": (
        "Every Optuna study",
        [
            _STUDY,
            ("directions", "string_split(t.directions, ' ')", "min or max for each objective"),
            ("user_attrs", f"coalesce({_STUDY_ATTRS.format('user')}, '{{}}')::JSON", "The user's attributes"),
            ("system_attrs", f"coalesce({_STUDY_ATTRS.format('system')}, '{{}}')::JSON", "Optuna's own attributes"),
        ],
        f"_replaydb.studies {_JOIN}",
    ),
    "trials": (
        "Every trial of every study. A study's own view has a column for each parameter",
        [
            _STUDY,
            _TRIAL,
            (
                "state",
                "if(t.client IS NOT NULL AND NOT _replaydb.is_live(), 'FAIL', t.state)",
                "WAITING, RUNNING, COMPLETE, PRUNED or FAIL",
            ),
            ("value", "t.value", "The first objective; a pruned trial has its last intermediate value"),
            ("objectives", "t.objectives::JSON::DOUBLE[]", "The value of each objective"),
            ("feasible", "t.feasible", "Whether it violates no constraint"),
            ("started", "make_timestamp(t.started)", "When it began, UTC"),
            ("finished", "make_timestamp(t.finished)", "When it ended, UTC"),
            ("seconds", "(t.finished - t.started) / 1e6", "How long it took"),
            ("worker", "t.worker", "Host and process id of the worker that began it"),
            ("params", "t.params::JSON", "Its parameters by name"),
            ("distributions", "t.distributions::JSON", "What each parameter was drawn from"),
            ("user_attrs", "t.user_attrs::JSON", "The user's attributes"),
            ("system_attrs", "t.system_attrs::JSON", "Optuna's own attributes"),
        ],
        f"_replaydb.trials {_JOIN}",
    ),
    "intermediate_values": (
        "Every value that a trial has reported",
        [_STUDY, _TRIAL, ("step", "t.step", "The step that it gave"), ("value", "t.value", "NULL if it was NaN")],
        f"_replaydb.trial_steps {_JOIN}",
    ),
}


def _comment_on(target: str, text: str) -> None:
    escaped = text.replace("'", "''")
    op.get_bind().exec_driver_sql(f"COMMENT ON {target} IS '{escaped}'")


def _add_studies() -> None:
    for table, columns in _STUDY_TABLES.items():
        typed = (column.split(":") for column in columns.split())
        op.create_table(table, *(sa.Column(name, _TYPES[kind]) for name, kind in typed), schema="_replaydb")
    for view, (comment, selected, source) in _STUDY_VIEWS.items():
        select = ", ".join(f'{expression} AS "{name}"' for name, expression, _ in selected)
        op.get_bind().exec_driver_sql(f"CREATE VIEW meta.{view} AS SELECT {select} FROM {source}")
        _comment_on(f"VIEW meta.{view}", comment)
        for name, _, column_comment in selected:
            _comment_on(f'COLUMN meta.{view}."{name}"', column_comment)


def _remove_studies() -> None:
    for view in _STUDY_VIEWS:
        op.execute(f"DROP VIEW meta.{view}")
    for table in _STUDY_TABLES:
        op.drop_table(table, schema="_replaydb")
    op.execute("DELETE FROM _replaydb.counters WHERE name = 'dropped_study'")


def _add_leases() -> None:
    op.execute(
        "CREATE TABLE _replaydb.leases (token VARCHAR, collection BIGINT, ids BLOB, room_rows BIGINT, "
        "room_bytes BIGINT, started BIGINT, client VARCHAR, worker VARCHAR, process VARCHAR)"
    )
    columns = [
        ("collection", "c.name", "Name of the buffer"),
        ("rows", "octet_length(t.ids) // 8", "How many rows were taken"),
        ("worker", "t.worker", "Host and process id of the holder"),
        ("started", "make_timestamp(t.started)", "When they were taken, UTC"),
    ]
    select = ", ".join(f'{expression} AS "{name}"' for name, expression, _ in columns)
    op.execute(
        f"CREATE VIEW meta.leases AS SELECT {select} FROM _replaydb.leases {_JOIN} "
        "WHERE octet_length(t.ids) > 0 AND _replaydb.is_live()"
    )
    _comment_on("VIEW meta.leases", "Rows that have been taken and are not yet done")
    for name, _, comment in columns:
        _comment_on(f'COLUMN meta.leases."{name}"', comment)


def upgrade() -> None:
    # A claim's row used to stay for a while after its end.
    op.execute("DELETE FROM _replaydb.claims WHERE token IN (SELECT token FROM _replaydb.attempts)")
    _add_studies()
    _add_leases()


def downgrade() -> None:
    if op.get_bind().exec_driver_sql("SELECT count(*) FROM _replaydb.collections").scalar():
        raise RuntimeError("The earlier format cannot hold this store. Export its collections instead.")
    op.execute("DELETE FROM _replaydb.counters WHERE name IN ('last_commit', 'log_id')")
    _remove_studies()
    op.execute("DROP VIEW meta.leases")
    op.drop_table("leases", schema="_replaydb")

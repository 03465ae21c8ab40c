"""A commit log lies in front of the tables, and holds young claims too. Optuna's studies get tables.

A search's ledger keeps a history that can be corrected.
The new number makes a release that would ignore the log refuse the file.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_TYPES = {"int": sa.BigInteger, "text": sa.String, "real": sa.Double, "bool": sa.Boolean, "blob": sa.LargeBinary}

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


def _create_views(views: dict[str, Any]) -> None:
    for view, (comment, selected, source) in views.items():
        select = ", ".join(f'{expression} AS "{name}"' for name, expression, _ in selected)
        op.get_bind().exec_driver_sql(f"CREATE OR REPLACE VIEW meta.{view} AS SELECT {select} FROM {source}")
        _comment_on(f"VIEW meta.{view}", comment)
        for name, _, column_comment in selected:
            _comment_on(f'COLUMN meta.{view}."{name}"', column_comment)


def _add_studies() -> None:
    for table, columns in _STUDY_TABLES.items():
        typed = (column.split(":") for column in columns.split())
        op.create_table(table, *(sa.Column(name, _TYPES[kind]) for name, kind in typed), schema="_replaydb")
    _create_views(_STUDY_VIEWS)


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


_HISTORY_COLUMNS = {
    "attempts": "form:text parents:blob repeats:int mean:real spread:real objectives:text program:text replay:bool "
    "kept_bytes:int withdrawal:text",
    "queue": "form:text priority:real",
    "state": "readable:text",
}
_ROW_COLUMNS = (
    "collection BIGINT, part VARCHAR, seq BIGINT, id BIGINT, tick BIGINT, time BIGINT, priority DOUBLE, "
    "variable_bytes BIGINT"
)
_LATEST = """(collection, number) IN (
    SELECT collection, max(number) FROM _replaydb.attempts WHERE final GROUP BY collection, digest)"""

# What the public views are made of.
_PRIVATE_VIEWS = {
    # The actions that are too long for the ledger, while the pool has them. Every search's are in this column.
    "held_actions": """SELECT a.collection, a.digest, r.varchar__0 AS action
        FROM (SELECT DISTINCT collection, digest, row_id FROM _replaydb.attempts WHERE final AND action IS NULL) a
        JOIN _replaydb_rows.searches r ON r.collection = a.collection AND r.id = a.row_id AND r.part IS NULL""",
    "results": f"""SELECT t.* REPLACE (coalesce(t.action, h.action) AS action, if(repeats > 1, mean, score) AS score)
        FROM (FROM _replaydb.attempts WHERE {_LATEST}) t
        LEFT JOIN _replaydb.held_actions h USING (collection, digest)""",
    "children": f"""SELECT collection, unhex(parent) AS digest, count(*) AS children FROM (
            SELECT collection, unnest(regexp_extract_all(hex(parents), '.{{32}}')) AS parent
            FROM _replaydb.attempts WHERE parents IS NOT NULL AND {_LATEST}) GROUP BY collection, parent""",
}


def _first_views() -> dict[str, Any]:
    script = op.get_context().script
    assert script is not None
    views: dict[str, Any] = script.get_revision(down_revision).module._VIEWS
    return {name: views[name] for name in ("fields", "ledger", "attempts", "best_so_far", "queue")}


def _history_views() -> dict[str, Any]:
    first = _first_views()

    def columns(view: str, **changed: tuple[str, str]) -> list[tuple[str, str, str]]:
        old = {name: (expression, comment) for name, expression, comment in first[view][1]}
        return [(name, expression, comment) for name, (expression, comment) in (old | changed).items()]

    action = ("t.action", "The action as canonical JSON; NULL if it is too long for the history and has been evicted")
    program = ("t.program", "For replaydb run, a fingerprint of the command")
    tries = f"""(SELECT a.* REPLACE (coalesce(a.action, h.action) AS action) FROM _replaydb.attempts a
            LEFT JOIN _replaydb.held_actions h USING (collection, digest)
        UNION ALL BY NAME SELECT collection, digest, action, worker, started, false AS final,
            if(_replaydb.is_live(), 'running', 'lost') AS status FROM _replaydb.claims) {_JOIN}"""
    return {
        "fields": (
            first["fields"][0],
            columns("fields", dtype=("t.dtype", "A numpy dtype, text, bytes or json")),
            f"""{first["fields"][2]} WHERE NOT (c.kind = 'search' AND t.path = '["action","form"]')""",
        ),
        "ledger": (
            "The result that stands for each action, evicted or not",
            columns(
                "ledger",
                action_str=action,
                score=("t.score", "The mean of its draws; NULL if the evaluation failed"),
                repeats=("coalesce(t.repeats, 1)", "How many draws it has"),
                spread=("t.spread", "Their sample standard deviation; NULL for one draw"),
                program=program,
            ),
            f"_replaydb.results {_JOIN}",
        ),
        "attempts": (
            first["attempts"][0],
            columns(
                "attempts",
                action_str=action,
                status=("t.status", "running, done, failed, lost (its worker died), released or withdrawn"),
                score=("t.score", "What this attempt gave; NULL if it gave no score"),
                objectives=("t.objectives::JSON", "What it gave for each objective, if the search has them"),
                program=program,
            ),
            tries,
        ),
        "best_so_far": (
            "The results of a search that stand, in order, with the best score up to each",
            columns("best_so_far", action_str=action),
            f"""_replaydb.results {_JOIN} WHERE t.source != 'lookup'
                WINDOW so_far AS (PARTITION BY c.name ORDER BY t.number)""",
        ),
        "queue": (
            first["queue"][0],
            columns("queue", priority=("coalesce(t.priority, 0)", "Higher goes first")),
            first["queue"][2],
        ),
        "state": (
            "The entries of db.state",
            [
                ("key", "t.key[6:]", "Its key"),
                ("value", "t.readable::JSON", "Its value; NULL if it takes over 4 KiB or JSON cannot hold it"),
                ("bytes", "octet_length(t.value)", "Its size as stored"),
            ],
            "_replaydb.state t WHERE starts_with(t.key, 'user:')",
        ),
    }


def _add_history() -> None:
    run = op.get_bind().exec_driver_sql
    for table, columns in _HISTORY_COLUMNS.items():
        for name, kind in (column.split(":") for column in columns.split()):
            op.add_column(table, sa.Column(name, _TYPES[kind]), schema="_replaydb")
    op.create_table(
        "action_types", sa.Column("collection", sa.BigInteger), sa.Column("types", sa.String), schema="_replaydb"
    )
    run("CREATE SCHEMA history")
    run(f"CREATE TABLE _replaydb_rows.history ({_ROW_COLUMNS})")
    run(f"CREATE TABLE IF NOT EXISTS _replaydb_rows.searches ({_ROW_COLUMNS}, varchar__0 VARCHAR)")
    for view, query in _PRIVATE_VIEWS.items():
        run(f"CREATE VIEW _replaydb.{view} AS {query}")
    _create_views(_history_views())


def _remove_history() -> None:
    run = op.get_bind().exec_driver_sql
    run("DROP VIEW meta.state")
    _create_views(_first_views())
    for view in reversed(_PRIVATE_VIEWS):
        run(f"DROP VIEW _replaydb.{view}")
    run("DROP SCHEMA history")
    run("DROP TABLE _replaydb_rows.history")
    op.drop_table("action_types", schema="_replaydb")
    for table, columns in _HISTORY_COLUMNS.items():
        for column in columns.split():
            op.drop_column(table, column.partition(":")[0], schema="_replaydb")


def upgrade() -> None:
    # A claim's row used to stay for a while after its end.
    op.execute("DELETE FROM _replaydb.claims WHERE token IN (SELECT token FROM _replaydb.attempts)")
    _add_studies()
    _add_leases()
    _add_history()


def downgrade() -> None:
    if op.get_bind().exec_driver_sql("SELECT count(*) FROM _replaydb.collections").scalar():
        raise RuntimeError("The earlier format cannot hold this store. Export its collections instead.")
    op.execute("DELETE FROM _replaydb.counters WHERE name IN ('last_commit', 'log_id')")
    _remove_studies()
    op.execute("DROP VIEW meta.leases")
    op.drop_table("leases", schema="_replaydb")
    _remove_history()

"""Checkpoints, pins, stored groups, late fields, and the versions, constraints and exact actions of searches.

What rewrites data is left to `upgrade.finish`, since a commit log of the last format must be recovered first.
"""

import secrets
import time
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_COLUMNS = [
    ("attempts", "version", sa.String),
    ("attempts", "feasible", sa.Boolean),
    ("attempts", "excused", sa.Boolean),
    ("attempts", "annotated", sa.BigInteger),
    ("claims", "version", sa.String),
    ("queue", "version", sa.String),
    ("attempts", "on_policy", sa.Boolean),
    ("attempts", "old_spelling", sa.String),
    ("queue", "old_spelling", sa.String),
    ("claims", "doubts", sa.LargeBinary),
    ("fields", "late", sa.String),
    ("receipts", "answer", sa.BigInteger),
]
_CHECKPOINT_TABLES = {
    "checkpoints": "number BIGINT, name VARCHAR, time BIGINT",
    "lots": "lot BIGINT, source VARCHAR, how VARCHAR, owner BIGINT, since BIGINT, until BIGINT, row_count BIGINT, "
    "bytes BIGINT",
    "beginnings": "after BIGINT, source VARCHAR, owner BIGINT, part VARCHAR, first BIGINT",
}
_CHECKPOINTS_VIEW = """
    SELECT c.name, make_timestamp(c.time) AS time, coalesce(sum(l.bytes), 0)::BIGINT AS bytes
    FROM (
        SELECT *, lag(number, 1, 0) OVER in_order AS before, lead(number, 1, 9223372036854775807) OVER in_order AS after
        FROM _replaydb.checkpoints WINDOW in_order AS (ORDER BY number)
    ) c LEFT JOIN _replaydb.lots l ON l.since >= c.before AND l.until < c.after
    GROUP BY c.number, c.name, c.time ORDER BY c.number"""
_CHECKPOINTS_COMMENTS = {
    "VIEW meta.checkpoints": "Every checkpoint, oldest first",
    "COLUMN meta.checkpoints.name": "Its name",
    "COLUMN meta.checkpoints.time": "When it was made, UTC",
    "COLUMN meta.checkpoints.bytes": "What is kept for it alone, which dropping it gives back",
}
_GROUPED = "(settings ->> 'group_by') IS NOT NULL"
_UPGRADED_AT = "format:0003"
_JOIN = "t JOIN _replaydb.collections c ON c.id = t.collection"
_LATEST = """(collection, number) IN (
    SELECT collection, max(number) FROM _replaydb.attempts WHERE final GROUP BY collection, digest)"""


def _own_digest(table: str) -> str:
    """A stored digest is mixed with its version. Mixing it again gives the action's own."""
    salt = f"unhex('8' || sha256({table}.version)[2:16])"
    mixed = f"{table}.digest[:8] || xor({table}.digest[9:]::BIT, {salt}::BIT)::BLOB"
    return f"if({table}.version IS NULL, {table}.digest, {mixed})"


_PRIVATE_VIEWS = {
    "results": f"""SELECT t.* REPLACE (coalesce(t.action, h.action) AS action, if(repeats > 1, mean, score) AS score),
            {_own_digest("t")} AS own_digest
        FROM (FROM _replaydb.attempts WHERE {_LATEST}) t
        LEFT JOIN _replaydb.held_actions h USING (collection, digest)""",
    "children": f"""SELECT collection, unhex(parent) AS digest, count(DISTINCT child) AS children FROM (
            SELECT collection, {_own_digest("t")} AS child,
                unnest(regexp_extract_all(hex(parents), '.{{32}}')) AS parent
            FROM _replaydb.attempts t WHERE parents IS NOT NULL AND {_LATEST}) GROUP BY collection, parent""",
    # The attempts that went wrong since each action last had a result.
    "setbacks": """SELECT collection, digest, if(excused, 'excused', status) AS status, count(*) AS attempts
        FROM (FROM _replaydb.attempts WHERE row_id IS NULL AND status IN ('failed', 'lost'))
        LEFT JOIN (SELECT collection, digest, max(number) AS last FROM _replaydb.attempts WHERE row_id IS NOT NULL
            GROUP BY ALL) USING (collection, digest)
        WHERE number > coalesce(last, 0) GROUP BY ALL""",
}


def _revision(name: str) -> Any:
    script = op.get_context().script
    assert script is not None
    return script.get_revision(name).module


def _earlier_views() -> dict[str, Any]:
    views = _revision("0001")._VIEWS | _revision("0002")._history_views()
    return {name: views[name] for name in ("fields", "ledger", "attempts", "best_so_far", "queue", "codes")}


def _views() -> dict[str, Any]:
    earlier = _earlier_views()

    def changed(view: str, source: str, **columns: tuple[str, str]) -> tuple[str, list[Any], str]:
        old = {name: (expression, comment) for name, expression, comment in earlier[view][1]}
        return earlier[view][0], [(name, *column) for name, column in (old | columns).items()], source

    digest = (f"lower(hex({_own_digest('t')}))", "The digest of the action string, the same under every version")
    version = ("t.version", "The version of the evaluator; NULL if none was given")
    feasible = ("coalesce(t.feasible, true)", "False if it breaks a constraint, and so is never best")
    best = " ".join(
        f"WHEN '{goal}' THEN {goal}(t.score) FILTER (t.feasible IS NOT false) OVER so_far" for goal in ("min", "max")
    )
    failures = "coalesce(s.attempts, 0)::BIGINT"
    return {
        "fields": changed(
            "fields",
            f"""_replaydb.fields {_JOIN} WHERE NOT (c.kind = 'search' AND starts_with(t.path, '["action",'))""",
        ),
        "ledger": changed("ledger", f"_replaydb.results {_JOIN}", digest=digest, version=version, feasible=feasible),
        "attempts": changed(
            "attempts",
            f"""(SELECT a.* REPLACE (coalesce(a.action, h.action) AS action) FROM _replaydb.attempts a
                LEFT JOIN _replaydb.held_actions h USING (collection, digest)
            UNION ALL BY NAME SELECT collection, digest, action, worker, started, version, false AS final,
                if(_replaydb.is_live(), 'running', 'lost') AS status FROM _replaydb.claims) {_JOIN}""",
            digest=digest,
            version=version,
            feasible=feasible,
            excused=("coalesce(t.excused, false)", "It failed in an outage, and does not count against max_attempts"),
        ),
        "best_so_far": changed(
            "best_so_far",
            f"""_replaydb.results {_JOIN} WHERE t.source != 'lookup'
                WINDOW so_far AS (PARTITION BY c.name, t.version ORDER BY t.number)""",
            evaluation=("row_number() OVER so_far", "Counts the results of its version from 1"),
            best=(f"CASE c.settings ->> 'goal' {best} END", "The best feasible score of its version up to this result"),
            version=version,
            feasible=feasible,
            _id=("t.row_id", "The action's id in the search"),
        ),
        "queue": changed(
            "queue",
            f"""_replaydb.queue {_JOIN} LEFT JOIN (
                SELECT collection, digest, sum(attempts) AS attempts FROM _replaydb.setbacks WHERE status != 'excused'
                GROUP BY ALL) s ON (s.collection, s.digest) = (t.collection, t.digest)""",
            digest=digest,
            version=version,
            failures=(failures, "Its failed and lost attempts that count against max_attempts"),
            given_up=(f"{failures} >= (c.settings ->> 'max_attempts')::BIGINT", "Whether workers pass it over"),
        ),
        "codes": changed(
            "codes",
            f"""_replaydb.codes {_JOIN} LEFT JOIN (
                SELECT DISTINCT collection, row_id, {_own_digest("f")} AS digest FROM _replaydb.attempts f WHERE final
            ) a ON a.collection = t.collection AND a.row_id = t.id""",
        ),
        "pins": (
            "The rows that are never evicted",
            [
                ("collection", "c.name", "Name of the buffer or search"),
                ("_id", "t.row_id", "The row's id"),
                ("time", "make_timestamp(t.time)", "When it was pinned, UTC"),
            ],
            f"_replaydb.pins {_JOIN}",
        ),
    }


def upgrade() -> None:
    for table, name, kind in _COLUMNS:
        op.add_column(table, sa.Column(name, kind), schema="_replaydb")
    op.execute("DELETE FROM _replaydb.counters WHERE name = 'last_restore'")
    op.execute(f"INSERT INTO _replaydb.counters VALUES ('store_id', {secrets.randbits(63)})")
    op.execute("INSERT INTO _replaydb.counters SELECT DISTINCT 'unfinished_upgrade', 1 FROM _replaydb.collections")
    pins = (sa.Column(name, sa.BigInteger) for name in ("number", "collection", "row_id", "time"))
    op.create_table("pins", *pins, schema="_replaydb")
    for view, query in _PRIVATE_VIEWS.items():
        op.get_bind().exec_driver_sql(f"CREATE OR REPLACE VIEW _replaydb.{view} AS {query}")
    _revision("0002")._create_views(_views())
    _add_checkpoints()
    _store_groups()
    _note_time()


def _add_checkpoints() -> None:
    for table, columns in _CHECKPOINT_TABLES.items():
        op.execute(f"CREATE TABLE _replaydb.{table} ({columns})")
    op.execute(f"CREATE VIEW meta.checkpoints AS {_CHECKPOINTS_VIEW}")
    for target, comment in _CHECKPOINTS_COMMENTS.items():
        op.execute(f"COMMENT ON {target} IS '{comment}'")


def _store_groups() -> None:
    for (table,) in (
        op.get_bind().exec_driver_sql(f"SELECT rows_table FROM _replaydb.collections WHERE {_GROUPED}").all()
    ):
        op.add_column(table, sa.Column("group_id", sa.BigInteger), schema="_replaydb_rows")
    # "lru" was the default, so it says nothing of what the user wanted.
    op.execute(
        f"""UPDATE _replaydb.collections SET settings = json_merge_patch(settings, json_object('evict', 'none'))
        WHERE {_GROUPED} AND (settings ->> 'evict') = 'lru'"""
    )


def _note_time() -> None:
    """Earlier episodes may hold Stable-Baselines3's scaled actions, and only a buffer knows how to convert them."""
    now = b"\xd3" + (time.time_ns() // 1000).to_bytes(8)  # MessagePack's int64
    insert = sa.text(f"INSERT INTO _replaydb.state (key, value) VALUES (:key, unhex('{now.hex()}'))")
    op.execute(insert.bindparams(key=_UPGRADED_AT))


def downgrade() -> None:
    if op.get_bind().exec_driver_sql("SELECT count(*) FROM _replaydb.checkpoints").scalar():
        raise RuntimeError("The earlier format has no checkpoints. Drop them first.")
    op.execute("DROP VIEW meta.checkpoints")
    for table in _CHECKPOINT_TABLES:
        op.drop_table(table, schema="_replaydb")
    op.execute(sa.text("DELETE FROM _replaydb.state WHERE key = :key").bindparams(key=_UPGRADED_AT))
    op.execute("DELETE FROM _replaydb.counters WHERE name IN ('store_id', 'is_backup', 'is_merged')")
    run, earlier = op.get_bind().exec_driver_sql, _revision("0002")
    run("DROP VIEW meta.pins")
    for view, query in earlier._PRIVATE_VIEWS.items():
        run(f"CREATE OR REPLACE VIEW _replaydb.{view} AS {query}")
    earlier._create_views(_earlier_views())
    run("DROP VIEW _replaydb.setbacks")
    op.drop_table("pins", schema="_replaydb")
    for table, name, _ in _COLUMNS:
        op.drop_column(table, name, schema="_replaydb")

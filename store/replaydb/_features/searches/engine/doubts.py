"""Whether an `invalidate` that came while a job was running would have withdrawn the job's result.

The condition is tested before the result is recorded, on the row that the history's view would have for it, so that a
result which is not to stand is never seen.
"""

import math

import pyarrow as pa

from replaydb._core.actions import digest
from replaydb._core.rows.layout import Rows
from replaydb._core.sql_text import quote
from replaydb._features.searches import parameters
from replaydb._features.searches.engine import history_view
from replaydb._features.searches.engine.claims import Doubt, Running
from replaydb._features.searches.engine.collection import LiveSearch
from replaydb._features.searches.engine.recording import ACTION, ON_POLICY, SCORE
from replaydb._features.searches.messages import Record

_ATTEMPT, _FIELDS = "_replaydb_attempt", "_replaydb_fields"


def query(
    search: LiveSearch, rows: Rows, request: Record, claim: Running, doubt: Doubt
) -> tuple[str, dict[str, bytes]]:
    """SQL that gives a row if the condition holds, and the tables that it reads. It needs the lock."""
    assert doubt.filter is not None
    entry, rows = search.entry, rows.copy()
    if search.archive.fronts:
        search.archive.objectives.check(rows)
    action, score = rows.stored(ACTION)[0], rows.stored(SCORE).item()
    failed = math.isnan(score)
    attempt = {
        "row_id": pa.scalar(rows.ids.item()),
        "number": pa.scalar(2**62),
        "action": pa.scalar(action.decode()),
        "own_digest": pa.scalar(digest(action)),
        "version": pa.scalar(claim.version or None, pa.string()),
        "feasible": pa.scalar(not any(request.infeasible)),
        "score": pa.scalar(None if failed else score, pa.float64()),
        "status": pa.scalar("failed" if failed else "done"),
        "repeats": pa.scalar(1),
        "spread": pa.scalar(None, pa.float64()),
        "parents": pa.scalar(b"".join(request.parents)),
        "children": pa.scalar(0),
        "source": pa.scalar("claim"),
        "worker": pa.scalar(claim.holder.worker),
        "program": pa.scalar(request.program, pa.string()),
        "on_policy": pa.scalar(rows.stored(ON_POLICY).item()),
    }
    # A condition on the time holds if it does for the job's start, or for the moment of the call.
    attempts = {name: pa.repeat(value, 2) for name, value in attempt.items()} | {
        "finished": [claim.started, doubt.time]
    }
    fields = {column.name: column.to_arrow(rows) for column in entry.columns}
    fields |= {"variable_bytes": rows.variable_bytes(), "priority": [1.0]}
    row = f"""SELECT {history_view.selected(entry, parameters.learned(search.ledger.types, action))}
        FROM {_ATTEMPT} t JOIN {_ATTEMPT} c ON c.finished = t.finished, {_FIELDS} h, {_FIELDS} p"""
    sql = f"SELECT 1 FROM ({row}) AS {quote(entry.sql_name)} WHERE (\n{doubt.filter.where}\n)"
    return sql, {_ATTEMPT: _streamed(pa.table(attempts)), _FIELDS: _streamed(pa.table(fields))}


def _streamed(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())

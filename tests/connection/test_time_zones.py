"""Times in SQL mean the same wherever the client and the owner are."""

import pytest

import replaydb
from served import Served
from support import run_python

# The client's zone is ahead of UTC and the owner's behind it, so that a slip either way shows.
CLIENT = """
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

kind, where, *token = sys.argv[1:]
assert datetime.now().astimezone().utcoffset() == timedelta(hours=9)
with replaydb.open(where, in_process=kind == "in_process", token=Path(*token) if token else None) as db:
    if kind != "tcp":
        db.compact()  # which opens the file anew
    (buffer := db.buffer("b")).add({"x": 1})
    db.search("s").evaluate("a", lambda action: 1.0)
    db.episodes("e").add_episode([0, 1], [0], [0.0])
    db.flush()
    now, span = datetime.now(UTC), timedelta(minutes=5)
    recent = [
        ("{} BETWEEN now() - INTERVAL 5 MINUTE AND now()", None),
        ("{} BETWEEN localtimestamp - ? AND localtimestamp", [span]),
        ("{} BETWEEN to_timestamp(?) - INTERVAL 5 MINUTE AND to_timestamp(?)", [now.timestamp()] * 2),
        ("{} BETWEEN ? AND ?", [(now - span).astimezone(), now.astimezone(ZoneInfo("America/Lima"))]),
        ("{} BETWEEN ? AND ?", [(now - span).replace(tzinfo=None), now.replace(tzinfo=None)]),
        ("{} BETWEEN ?::TIMESTAMPTZ AND ?::TIMESTAMPTZ", [t.astimezone().isoformat() for t in (now - span, now)]),
    ]
    times = {"b": "_time", "meta.ledger": "time", "meta.attempts": "started", "meta.episodes": "ended"}
    for condition, params in recent:
        for view, column in times.items():
            assert len(db.sql(f"FROM {view} WHERE {condition.format(column)}", params)) == 1, (view, condition, params)
        assert len(buffer.ids(condition.format("_time"), params)) == 1, (condition, params)
        assert buffer.sample(1, where=condition.format("_time"), params=params)["x"] == 1
    assert now - span < db.sql("SELECT _time FROM b")[0][0].as_py().replace(tzinfo=UTC) <= now
    assert len(buffer.ids("_time > now()")) == len(buffer.ids("_time < now() - ?", [span])) == 0
"""


@pytest.fixture
def run_client(monkeypatch):
    """Until it is called, the processes that start are in New York."""
    monkeypatch.setenv("TZ", "America/New_York")

    def run(*arguments):
        monkeypatch.setenv("TZ", "Asia/Tokyo")
        run_python(CLIENT, *arguments)

    return run


@pytest.mark.slow
def test_a_new_row_is_recent_in_process(path, run_client):
    run_client("in_process", path)


@pytest.mark.slow
def test_a_new_row_is_recent_through_an_owner_in_another_zone(path, run_client):
    with replaydb.open(path):
        run_client("owner", path)


@pytest.mark.slow
def test_a_new_row_is_recent_through_a_server_in_another_zone(tmp_path, run_client):
    with Served(tmp_path, tls=False) as server:
        run_client("tcp", server.url, server.token)

"""Users' SQL can change nothing, reach nothing, and hold nobody up."""

import os
import shutil
import signal
import threading

import duckdb
import numpy as np
import psutil
import pytest

import replaydb
from support import eventually, kill, owner_pid

ENDLESS = "SELECT count(sleep_ms(10 + (n < range)::INT)) FROM b, range(10000)"

ESCAPES = """
DELETE FROM _replaydb.state
COMMIT; DELETE FROM _replaydb.state
SELECT 1; DELETE FROM _replaydb.state
WITH gone AS (DELETE FROM _replaydb.state RETURNING *) FROM gone
EXPLAIN ANALYZE DELETE FROM _replaydb.state
EXPLAIN (ANALYZE) DELETE FROM _replaydb.state
/* */ EXPLAIN ANALYZE DELETE FROM _replaydb.state
EXPLAIN ANALYZE FROM read_blob('{path}')
CREATE TEMP TABLE t AS SELECT 1
DROP VIEW b
ATTACH ':memory:' AS m
DETACH store
USE memory
CHECKPOINT
CALL checkpoint()
FROM checkpoint()
FROM system.main."Force_Checkpoint"()
FROM query('FROM checkpoint()')
FROM query_table('{path}')
FROM json_execute_serialized_sql(json_serialize_sql('FROM checkpoint()'))
SELECT json_serialize_plan('FROM read_csv(''{path}'')')
FROM enable_logging()
SET memory_limit = '1MB'
PRAGMA memory_limit = '1MB'
PRAGMA import_database('{folder}')
FROM read_blob('{path}')
FROM read_blob('{path}.wal')
SELECT (SELECT count(*) FROM read_text('{path}'))
FROM b, LATERAL (FROM read_blob('{path}'))
DESCRIBE FROM read_csv('{path}')
SUMMARIZE FROM read_csv('{path}')
FROM summary((FROM read_blob('{path}')))
FROM (PIVOT read_blob('{path}') ON size IN (1))
FROM '{path}'
DESCRIBE '{path}'
SUMMARIZE '{path}'
FROM '{folder}/outside.csv'
FROM pragma_table_info('{folder}/outside.csv')
FROM glob('{folder}/*')
COPY b TO '{folder}/out.csv'
EXPORT DATABASE '{folder}/out'
LOAD '{folder}/outside.csv'
""".strip().splitlines()


@pytest.fixture(scope="module")
def shared(tmp_path_factory, template):
    path = shutil.copy(template, tmp_path_factory.mktemp("queries") / "run.duckdb")
    path.with_name("outside.csv").write_text("secret\n1\n")
    with replaydb.open(path, memory_limit="256MiB") as db:
        db.buffer("b").extend({"n": range(100)})
        db.state["kept"] = 1
        yield db, path
        assert db.check() == []


@pytest.mark.parametrize("escape", ESCAPES)
def test_sql_cannot_write_reach_files_or_drop_the_lock(shared, escape):
    db, path = shared
    before = sorted(os.listdir(path.parent))
    with pytest.raises(replaydb.QueryFailed):
        db.sql(escape.format(path=path, folder=path.parent))
    assert (sorted(os.listdir(path.parent)), db.state["kept"]) == (before, 1)
    with pytest.raises(duckdb.Error, match="lock"):
        duckdb.connect(path, read_only=True)


def test_a_filter_is_guarded_like_a_query(shared):
    db, path = shared
    for where in ("true); DELETE FROM _replaydb.state; SELECT (1", f"EXISTS (FROM read_blob('{path}'))"):
        with pytest.raises(replaydb.QueryFailed):
            db["b"].ids(where)


def test_the_time_limit_is_adjustable(shared):
    with pytest.raises(replaydb.Timeout, match=r"0\.2 s"):
        shared[0].sql(ENDLESS, timeout=0.2)


def test_a_hungry_query_fails_no_write(shared):
    db, _ = shared
    buffer, errors = db.buffer("w", capacity=100), []

    def hog():
        for query in ("SELECT list(range::VARCHAR) FROM range(10000000000)", "FROM range(10000000000) ORDER BY -range"):
            try:
                db.sql(query, timeout=2)
            except (replaydb.QueryFailed, replaydb.Timeout) as error:
                errors.append(error)

    (analyst := threading.Thread(target=hog)).start()
    while analyst.is_alive():
        buffer.extend({"obs": np.ones((100, 10_000), np.uint8)})
        buffer.flush()
        buffer.sample(4)
    assert len(errors) == 2


def test_memory_does_not_grow_with_a_result_that_is_streamed(shared):
    db, path = shared
    owner = psutil.Process(owner_pid(path))

    def peak(rows):
        batches = db.sql_batches(f"SELECT repeat('x', 1000) || range FROM range({rows})", timeout=None)
        counts, sizes = zip(*((len(batch), owner.memory_info().rss) for batch in batches), strict=True)
        assert sum(counts) == rows
        return max(sizes)

    small = peak(200_000)
    assert peak(1_000_000) - small < 800e6 / 3


def test_a_long_or_idle_reader_does_not_hold_up_a_writer_that_restarts(shared, spawn):
    db, path = shared
    unread = db.sql_batches("FROM range(3000000)")
    reader = spawn(f"db = replaydb.open(sys.argv[1], True); print(flush=True); db.sql({ENDLESS!r}, timeout=None)", path)
    reader.stdout.readline()
    for n in range(3):
        with replaydb.open(path) as writer:
            writer.search("s").record(n, n)
            writer["s"].sample(1)
    assert reader.poll() is None
    kill(owner_pid(path))
    with pytest.raises(replaydb.Error, match="Run it again"):  # never a result that is silently short
        unread.read_all()


@pytest.mark.parametrize("in_process", [False, True])
def test_ctrl_c_cancels_the_query_itself(path, in_process):
    def busy():
        before = sum(owner.cpu_times()[:2])
        threading.Event().wait(0.5)
        return sum(owner.cpu_times()[:2]) - before > 0.03

    def interrupt():
        eventually(busy)
        os.kill(os.getpid(), signal.SIGINT)

    spin = "SELECT count(*) FROM range(1000000000000000) WHERE hash(range) = 1"
    with replaydb.open(path, in_process=in_process) as db:
        owner, buffer = psutil.Process(owner_pid(path)), db.buffer("b")
        buffer.add({"n": 1})
        for query in (lambda: db.sql(spin, timeout=None), lambda: buffer.ids(f"n > ({spin})")):
            eventually(lambda: not busy())
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                query()
            eventually(lambda: not busy())
        assert len(db.sql("FROM b")) == 1

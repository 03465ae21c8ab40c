"""SQL, state, permissions, and handles in other threads and processes."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import replaydb


@pytest.mark.also_on("ray")
def test_sql_sees_writes_that_are_not_yet_committed(db):
    db.buffer("b").extend({"x": np.arange(10), "kind": ["even", "odd"] * 5})
    table = db.sql("SELECT kind, sum(x)::INT AS total FROM b WHERE x > $least GROUP BY 1 ORDER BY 1", {"least": 1})
    assert isinstance(table, pa.Table) and table.to_pydict() == {"kind": ["even", "odd"], "total": [20, 24]}
    assert db.sql("SELECT x FROM b WHERE kind = ?", ["' OR 1=1 --"]).schema.names == ["x"]
    assert db.sql("FROM b WHERE x IN ?", [np.array([1, 2])]).num_rows == 2
    assert "x" in db.sql("DESCRIBE b")["column_name"].to_pylist()


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_sql_joins_the_callers_tables(db):
    db.buffer("b").extend({"x": [1, 2, 3]})
    names = pa.table({"x": [2, 3, 4], "name": ["two", "three", "four"]})
    found = db.sql("SELECT name FROM b JOIN names USING (x) ORDER BY x", tables={"names": names})
    assert found["name"].to_pylist() == ["two", "three"]
    with pytest.raises(replaydb.QueryFailed, match="names"):
        db.sql("FROM names")


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_a_large_result_is_read_in_batches_from_one_snapshot(db):
    buf = db.buffer("b")
    buf.extend({"x": np.arange(1500)})
    reader = db.sql_batches("SELECT a.x * 1500 + c.x AS n FROM b a, b c")
    buf.clear()
    batches = [batch["n"].to_numpy() for batch in reader]
    assert len(batches) > 2 and (np.sort(np.concatenate(batches)) == np.arange(1500**2)).all()


BAD_SQL = ["DELETE FROM b", "DROP VIEW b", "SELECT 1; SELECT 2", "SELEC 1", "", "FROM nothing", "FROM read_csv('x')"]


@pytest.mark.also_on("ray")
def test_sql_is_one_valid_read(db, subtests):
    db.buffer("b").add({"x": 1})
    for query in BAD_SQL:
        with subtests.test(query):
            with pytest.raises(replaydb.QueryFailed):
                db.sql(query)
            assert db.sql("FROM b").num_rows == 1


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_sql_stops_at_its_time_limit(db):
    with pytest.raises(TimeoutError, match="timeout"):
        db.sql("SELECT sum(hash(range)) FROM range(1000000000000)", timeout=0.1)


@pytest.mark.also_on("ray")
def test_state_keeps_values_and_their_types(site):
    value = {
        "plain": [None, True, 1.5, -(2**80), "é", b"\0", (1, (2,)), float("inf")],
        "moments": {0: np.arange(6, dtype="float16").reshape(2, 3)},
        "step": np.int32(4),
    }
    site.db.state.update(optimizer=value, gone=1)
    del site.db.state["gone"]
    state = site.reopen().state
    back = state["optimizer"]
    assert list(state) == ["optimizer"] and back["plain"] == value["plain"] and back["step"].dtype == np.int32
    assert back["moments"][0].dtype == np.float16 and (back["moments"][0] == value["moments"][0]).all()
    assert state.get("gone", 5) == 5 and "gone" not in state


def test_state_refuses_what_only_pickle_could_store(db):
    loop = []
    loop.append(loop)
    for value in (object(), {1, 2}, np.array([None]), np.ma.array([1, 2], mask=[0, 1]), loop):
        with pytest.raises(replaydb.InvalidInput):
            db.state.update(good=1, bad=value)
    assert len(db.state) == 0


def writes(db):
    buf, search, eps = db["b"], db["s"], db["e"]
    return [
        lambda: buf.add({"x": 2}), lambda: buf.extend({"y": [2]}), buf.clear, buf.refresh,
        lambda: buf.set_priorities(buf.ids(), 2), lambda: search.record("b", 1), lambda: search.claim("b"),
        lambda: search.enqueue(["b"]), lambda: eps.writer().reset(0), lambda: db.state.update(a=1),
        lambda: db.drop("b"), lambda: db.buffer("b", capacity=5),
    ]  # fmt: skip


def check_readonly(db):
    assert db.buffer("b").sample(2)["x"].tolist() == [1, 1] and db.search("s").lookup("a").score == 1
    for write in writes(db):
        with pytest.raises(PermissionError, match="read-only"):
            write()
    with pytest.raises(replaydb.NotFound, match="'new'"):
        db.buffer("new")
    assert db.check() == [] and db.sql("FROM b").num_rows == 1


def fill(db):
    db.buffer("b").add({"x": 1})
    db.search("s").record("a", 1)
    db.episodes("e")


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_a_readonly_store_reads_and_never_writes(site):
    fill(site.db)
    check_readonly(site.reopen(readonly=True))


@pytest.mark.also_on("tcp", "ray")
def test_a_readonly_handle_cannot_write_beside_a_writer(site):
    fill(site.db)
    with site.open(readonly=True) as reader:
        check_readonly(reader)


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_a_closed_store_says_so(site):
    db, buf = site.db, site.db.buffer("b")
    buf.add({"x": 1})
    site.reopen()
    db.close()
    for use in (lambda: buf.add({"x": 1}), buf.stats, lambda: db.sql("SELECT 1")):
        with pytest.raises(replaydb.Closed):
            use()
    assert len(site.db["b"]) == 1


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_threads_share_a_handle(db):
    buf = db.buffer("b")

    def work(thread):
        for n in range(100):
            row_id = buf.add({"x": thread * 100 + n, f"only{thread}": 1})
            if n % 10 == 0:
                assert buf.get([row_id])["x"] == [thread * 100 + n]
                assert buf.set_priorities(buf.sample(3).ids, 2) == 3

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert sorted(buf.to_dict()["x"]) == list(range(400))


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_a_pickled_handle_reaches_the_same_rows(db):
    buf = db.buffer("b")
    buf.add({"x": 1})
    copy = pickle.loads(pickle.dumps(buf))
    copy.add({"x": 2})
    copy.flush()
    assert len(copy) == len(buf) == 2
    if copy._connection is not db._connection:
        copy._connection.close()


def use_in_child(db, buf, search):
    assert len(buf) >= 1
    buf.add({"x": 2})
    search.record("child", db.state["score"])
    buf.add({"x": 3})  # never flushed


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.also_on("tcp")
def test_handles_work_in_other_processes(db, method):
    buf, search = db.buffer("b"), db.search("s")
    db.state["score"] = 5
    buf.add({"x": 1})
    child = multiprocessing.get_context(method).Process(target=use_in_child, args=(db, buf, search))
    child.start()
    child.join(120)
    assert child.exitcode == 0 and sorted(buf.to_dict()["x"]) == [1, 2, 3] and search.lookup("child").score == 5


def test_handles_summarise_themselves_and_escape_names(db):
    buf = db.buffer("<b>", budget="1MB")
    buf.add({"<i>": 1})
    for html in (db._repr_html_(), buf._repr_html_()):
        assert "&lt;b&gt;" in html and "40 B of 1 MB" in html and "<b>" not in html and "<i>" not in html
    assert [(stats.name, stats.rows) for stats in db.stats()] == [("<b>", 1)]

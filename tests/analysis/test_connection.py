"""`replaydb.connect` as a PEP 249 connection, and under the tools that take one."""

import datetime as dt

import pyarrow as pa
import pytest
import sqlalchemy as sa

import replaydb
from replaydb import dbapi
from served import Served


@pytest.fixture
def con(seeds):
    with replaydb.connect(seeds / "seed1.duckdb") as con:
        yield con


@pytest.fixture
def engine(seeds):
    yield (engine := sa.create_engine(f"replaydb:///{seeds}/seed1.duckdb"))
    engine.dispose()


def test_a_cursor_gives_rows_and_then_the_rest_as_arrow(con):
    assert (replaydb.apilevel, replaydb.paramstyle) == ("2.0", "qmark")
    cursor = con.cursor()
    with pytest.raises(dbapi.Error, match="execute first"):
        cursor.fetchone()
    cursor.execute("SELECT params.depth, score FROM history.tuning WHERE score > ? ORDER BY 1", [1.5])
    assert [column[:2] for column in cursor.description] == [("depth", dbapi.NUMBER), ("score", float)]
    assert (cursor.fetchone(), cursor.fetchmany()) == ((2, 2.1), [(3, 3.1)])
    assert cursor.fetch_arrow_table().to_pydict() == {"depth": [4, 5], "score": [4.1, 5.1]}
    assert (cursor.fetchone(), cursor.fetchall()) == (None, [])
    assert pa.table(cursor.execute("SELECT 1 AS one")).to_pylist() == [{"one": 1}]


def test_values_are_pythons_own(con):
    (row,) = con.execute("SELECT sum(step), INTERVAL 90 SECOND, [1], {'a': 1}, 'x'::BLOB, NULL FROM steps")
    assert row == (3, dt.timedelta(seconds=90), [1], {"a": 1}, b"x", None) and type(row[0]) is int


def test_a_result_of_many_pages_outlasts_the_next_query(con):
    first = con.execute("SELECT range, repeat('x', 100) FROM range(300000)")
    assert con.execute("SELECT 1").fetchall() == [(1,)]
    assert first.fetchmany(9000)[-1][0] == 8999 and first.fetch_arrow_table()["range"][-1].as_py() == 299_999


@pytest.mark.parametrize("name", ["seed1.duckdb", "*.duckdb"])
def test_the_guard_and_the_limits_hold(seeds, name):
    with replaydb.connect(seeds / name, timeout=0.5) as con:
        refused = [
            "DROP VIEW steps",
            "SELECT 1; SELECT 2",
            f"FROM read_blob('{seeds}/seed1.duckdb')",
            "SELEC",
            "FROM x",
        ]
        for query in [*refused, f"FROM '{seeds}/seed1.duckdb'", "FROM run_00.steps, steps"]:
            with pytest.raises(replaydb.QueryFailed):
                con.sql(query, timeout=60)
        with pytest.raises(replaydb.Timeout, match=r"0\.5 s"):
            con.execute("SELECT count(*) FROM range(100000000000) a, steps WHERE hash(range) = step")
    with replaydb.connect(seeds / name, memory_limit="64MiB", spill_limit="1MB") as con:
        with pytest.raises(replaydb.QueryFailed, match="spill_limit"):
            con.execute("SELECT * FROM range(300000000) ORDER BY hash(range)")
        assert con.execute("SELECT max(step) FROM steps").fetchall() == [(2,)]


def test_a_closed_connection_says_so(con):
    cursor = con.execute("SELECT 1")
    con.close()
    for use in (con.cursor, cursor.fetchall, lambda: con.sql("SELECT 1"), con.stats):
        with pytest.raises(dbapi.InterfaceError, match="closed"):
            use()


@pytest.mark.filterwarnings("ignore:pandas only supports")
@pytest.mark.parametrize("way", ["con", "engine"])
def test_pandas_and_polars_read_it(request, way):
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
    source, query = request.getfixturevalue(way), "SELECT params, action, score, _time, parents FROM history.tuning"
    frame = pd.read_sql(f"{query} WHERE score < ? ORDER BY score", source, params=(3,))
    assert frame["score"].tolist() == [1.1, 2.1] and frame["_time"].dtype.kind == "M"
    assert pl.read_database(f"{query} ORDER BY score", source)["params"][0] == {"depth": 1}
    assert pl.read_database("SELECT step FROM steps WHERE false", source).schema == {"step": pl.Int64}
    assert [len(part) for part in pd.read_sql("FROM steps", source, chunksize=2)] == [2, 1]


def test_sqlalchemy_reflects_every_view_and_nothing_else(engine, con):
    inspector = sa.inspect(engine)
    assert inspector.get_view_names() == ["steps", "tuning"] and inspector.get_table_names() == []
    for schema in inspector.get_schema_names():
        (metadata := sa.MetaData()).reflect(engine, schema, views=True)
        assert metadata.tables
        for table in list(metadata.tables.values())[:3]:
            assert table.columns.keys() == con.sql(f"FROM {table.fullname} LIMIT 0").column_names
    history = sa.Table("tuning", sa.MetaData(), schema="history", autoload_with=engine)
    best = sa.select(history.c.action, history.c.params, history.c.score / 2).where(history.c.score > 2)
    with engine.connect() as connection:
        assert connection.execute(best.order_by("score").limit(1).offset(1)).all() == [
            ({"depth": 3}, {"depth": 3}, 1.55)
        ]
        with pytest.raises(sa.exc.DBAPIError, match="read-only"):
            connection.execute(history.delete())
    with pytest.raises(sa.exc.NoSuchTableError):
        inspector.get_columns("attempts", "_replaydb")
    assert len(pytest.importorskip("pandas").read_sql_table("steps", engine)) == 3


def test_a_url_may_name_several_stores(seeds):
    for url, runs in ((f"{seeds}/*.duckdb?timeout=30", 3), (f"{seeds}/seed0.duckdb?store={seeds}/seed2.duckdb", 2)):
        steps = sa.Table("steps", sa.MetaData(), autoload_with=(engine := sa.create_engine(f"replaydb:///{url}")))
        with engine.connect() as connection:
            assert connection.scalar(sa.select(sa.func.count(steps.c._run.distinct()))) == runs
    for url in ("replaydb://", "replaydb://runs/a.duckdb", "replaydb:///a.duckdb?token=x", "replaydb:///a?timeout=x"):
        with pytest.raises(replaydb.InvalidInput):
            sa.create_engine(url)


def test_jupysql_runs_a_query(engine, monkeypatch):
    monkeypatch.setenv("PLOOMBER_STATS_ENABLED", "false")
    pytest.importorskip("sql")
    shell = pytest.importorskip("IPython").InteractiveShell(user_ns={"engine": engine})
    shell.run_line_magic("load_ext", "sql")
    shell.run_line_magic("sql", "engine")
    assert list(shell.run_line_magic("sql", "SELECT max(reward) FROM steps")) == [(2.0,)]
    shell.run_line_magic("sql", f"--close {engine.url}")


def test_an_address_works_alone_and_among_files(seeds, tmp_path):
    with Served(tmp_path, tls=False) as served, served.open() as db:
        db.buffer("steps").add({"reward": 7.0})
        db.flush()
        with replaydb.connect([served.url, seeds / "seed0.duckdb"], token=served.reader_token) as con:
            rows = con.execute("SELECT _run, max(reward) FROM steps GROUP BY _run ORDER BY 2").fetchall()
        assert rows == [("seed0", 1.0), (f"127.0.0.1:{served.port}", 7.0)]
        with (engine := sa.create_engine(f"{served.url}?token_file={served.reader_token}")).connect() as connection:
            assert connection.exec_driver_sql("SELECT reward FROM steps").all() == [(7.0,)]
        engine.dispose()

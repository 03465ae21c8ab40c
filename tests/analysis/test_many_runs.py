"""Many stores as one, in whatever state each is."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import psutil
import pytest

import replaydb
from frozen import format_0001, killed_0001
from replaydb._tools.cli import main
from support import contents, eventually, freeze, kill, owner_pid

ENDLESS = "SELECT count(*) FROM range(100000000000) a, steps WHERE hash(range) = step"


def state_of(folder):
    return contents(folder), {file: file.stat().st_mtime_ns for file in [folder, *folder.rglob("*")]}


def rows(stores, query, params=None, **options):
    with replaydb.connect(stores, **options) as con:
        return con.execute(query, params).fetchall()


def test_closed_killed_and_old_runs_are_read_whole_and_left_as_they_were(seeds, spawn):
    writer = spawn(
        """
        db = replaydb.open(sys.argv[1], in_process=True)
        db.search("tuning").record({"depth": 7}, -1.0)
        job = db.search("tuning").claim({"depth": 8})
        db["steps"].set_priorities(db["steps"].ids(), [4.0, 5.0, 6.0])
        db.flush()
        print(flush=True)
        input()
        """,
        seeds / "seed1.duckdb",
    )
    writer.stdout.readline()
    unfinished = "SELECT _run, status FROM meta.attempts WHERE action_str = '{\"depth\":8}'"
    assert rows(seeds / "*", unfinished) == [("seed1", "running")]
    kill(writer.pid)
    old = [
        module.copy_to(seeds / name)
        for name, module in [("a", format_0001), ("b", killed_0001)]
        if not (seeds / name).mkdir()
    ]
    before, children = state_of(seeds), psutil.Process().children()
    with replaydb.connect([seeds / "seed*", *old]) as con:
        best = con.execute("SELECT _run, min(score) FROM history.tuning WHERE _run ^@ 'seed' GROUP BY 1 ORDER BY 1")
        assert best.fetchall() == [("seed0", 1.0), ("seed1", -1.0), ("seed2", 1.2)]
        assert con.execute(unfinished).fetchall() == [("seed1", "lost")]
        assert con.execute("SELECT max(_priority) FROM steps WHERE _run = 'seed1'").fetchall() == [(6.0,)]
        assert con.execute("SELECT count(DISTINCT _run) FROM meta.collections").fetchall() == [(5,)]
        totals = con.stats()
        assert set(psutil.Process().children()) <= set(children) and not any(map(owner_pid, seeds.glob("*.duckdb")))
    assert state_of(seeds) == before
    for name, path in zip(list(totals)[2:4], [seeds / "seed2.duckdb", old[0]], strict=True):
        with replaydb.open(path, in_process=True) as db:
            assert totals[name] == db.stats()


@pytest.mark.parametrize("in_process", [False, True])
def test_a_live_run_shows_its_latest_writes_and_ends_when_it_likes(seeds, in_process):
    with replaydb.connect(seeds / "*.duckdb") as many, replaydb.connect(seeds / "seed1.duckdb") as one:
        with replaydb.open(seeds / "seed1.duckdb", in_process=in_process) as db:
            db["steps"].add({"reward": 9.0, "step": 3})
            job = db["tuning"].claim({"depth": 8})
            assert many.execute("SELECT _run FROM steps WHERE reward > ?", [5]).fetchall() == [("seed1",)]
            assert many.execute("SELECT _run FROM meta.attempts WHERE status = 'running'").fetchall() == [("seed1",)]
            assert one.execute("SELECT count(*) FROM steps").fetchall() == [(4,)]
            assert many.stats()["seed1"] == db.stats()
            job.release()
        assert owner_pid(seeds / "seed1.duckdb") is None
        duckdb.connect(seeds / "seed1.duckdb").close()
        assert one.execute("SELECT count(*) FROM steps").fetchall() == [(4,)]


@pytest.mark.parametrize("name", ["seed1.duckdb", "*.duckdb"])
def test_runs_start_and_end_while_a_query_runs(seeds, name):
    with replaydb.connect(seeds / name, timeout=4) as con, ThreadPoolExecutor() as pool:
        query = pool.submit(con.execute, ENDLESS)
        for in_process in (True, False, True):
            time.sleep(0.3)
            with replaydb.open(seeds / "seed1.duckdb", in_process=in_process) as db:
                db["steps"].add({"reward": 0.0, "step": 3})
                time.sleep(0.2)
        with pytest.raises(replaydb.Timeout):
            query.result()
        assert con.execute("SELECT count(*) FROM steps WHERE step = 3").fetchall() == [(3,)]


def test_a_stopped_reader_keeps_no_run_from_starting(seeds, spawn):
    reader = spawn("con = replaydb.connect(sys.argv[1]); print(flush=True); con.sql(sys.argv[2])", seeds / "*", ENDLESS)
    reader.stdout.readline()
    process, start = psutil.Process(reader.pid), psutil.Process(reader.pid).cpu_times().user
    eventually(lambda: process.cpu_times().user > start + 0.5)
    freeze(reader.pid)
    assert any(file.path.endswith("seed1.duckdb") for file in process.open_files())
    with replaydb.open(seeds / "seed1.duckdb", in_process=True) as db:
        db["steps"].add({"reward": 0.0, "step": 3})


def test_runs_may_differ_in_their_fields(tmp_path, template):
    fields = [
        {"n": np.float32(0.5), "v": np.ones(2), "mixed": 1, "obs": {"x": 1}, "_run": "mine"},
        {"n": 2**40 + 1, "v": np.ones(3, int), "mixed": "one", "obs": {"y": 2.5}, "extra": True},
    ]
    for number, row in enumerate(fields):
        with replaydb.open(shutil.copy(template, tmp_path / f"{number}.duckdb"), in_process=True) as db:
            db.buffer("b").add(row)
            db.search("s")
            if number:
                db["s"].record({"lr": 0.1}, 1.0)
    with replaydb.connect(tmp_path / "*.duckdb") as con:
        assert con.execute("SELECT _run_2, _run, n, v, mixed, obs, extra FROM b ORDER BY 1").fetchall() == [
            ("0", "mine", 0.5, [1, 1], "1", {"x": 1, "y": None}, None),
            ("1", None, 2**40 + 1, [1, 1, 1], "one", {"x": None, "y": 2.5}, True),
        ]
        assert con.execute("SELECT _run, params.lr FROM history.s").fetchall() == [("1", 0.1)]
        with replaydb.open(tmp_path / "0.duckdb", in_process=True), replaydb.open(tmp_path / "1.duckdb"):
            assert con.execute("SELECT count(*) FROM b WHERE mixed < '2'").fetchall() == [(1,)]
            assert con.execute("SELECT count(*) FROM b WHERE n::VARCHAR LIKE '%.0'").fetchall() == [(1,)]
            assert con.execute("SELECT count(*) FROM b WHERE _run = '1' OR extra IS NULL").fetchall() == [(1,)]
            assert con.execute("SELECT count(*) FROM b WHERE obs.y IS NULL").fetchall() == [(1,)]


NARROWED = [
    "SELECT _run, step FROM steps WHERE reward > ? AND step < 9 AND _run != 'seed0'",
    "SELECT a._run, a.step FROM steps a LEFT JOIN steps b ON a.step > b.step WHERE b.step IS NULL AND a.reward < ?",
    "SELECT _run, step FROM steps WHERE reward = (SELECT max(reward) FROM steps WHERE reward > ?)",
    "SELECT _run, reward FROM steps WHERE reward > ? ORDER BY reward DESC LIMIT 2",
    "SELECT -step AS reward FROM steps WHERE step > -? ORDER BY reward LIMIT 2",
    "SELECT count(*) FROM steps WHERE reward > ? LIMIT 1",
    "SELECT DISTINCT step FROM steps WHERE reward > ? ORDER BY step DESC LIMIT 2",
    "WITH steps AS (SELECT step + 1 AS step FROM main.steps) SELECT * FROM steps WHERE step > 2 + ?",
    "SELECT step + 1 AS later FROM steps WHERE later > 1 + ?",
    "SELECT _run, score FROM history.tuning t WHERE t.params.depth < 5 AND (action ->> 'depth')::INT > 2 + ?",
    "SELECT column_name, ? FROM (DESCRIBE steps)",
]


def test_what_is_pushed_down_to_each_run_changes_no_answer(seeds):
    """Closed, these few runs are read in place, where the query itself is all that narrows them."""
    with replaydb.connect(seeds / "*.duckdb") as con:
        expected = [sorted(con.execute(query, [0.15]).fetchall(), key=repr) for query in NARROWED]
        with replaydb.open(seeds / "seed1.duckdb"), replaydb.open(seeds / "seed2.duckdb", in_process=True):
            assert [sorted(con.execute(query, [0.15]).fetchall(), key=repr) for query in NARROWED] == expected
    assert all(expected)


def test_only_the_rows_and_columns_asked_for_are_fetched(path):
    with replaydb.open(path, in_process=True) as db:
        db.buffer("b").extend({"n": np.arange(8000), "image": np.zeros((8000, 10_000), np.uint8)})
        with replaydb.connect([db], memory_limit="64MiB", spill_limit="1MB") as con:
            assert con.execute("SELECT sum(n) FROM b").fetchall() == [(31_996_000,)]
            assert len(con.sql("FROM b WHERE n < ?", [5])) == len(con.sql("FROM b ORDER BY n LIMIT 5")) == 5
            with pytest.raises(replaydb.QueryFailed, match="spill_limit"):
                con.sql("SELECT max(octet_length(image)) FROM b")


def test_more_runs_than_are_attached_at_once(seeds):
    for seed in range(3, 12):
        shutil.copy(seeds / f"seed{seed % 3}.duckdb", seeds / f"seed{seed}.duckdb")
    query = "SELECT _run, min(score) FROM history.tuning WHERE params.depth > ? GROUP BY _run"
    found = dict(rows(seeds / "*.duckdb", query, [1], memory_limit="64MiB"))
    assert found == {f"seed{seed}": 2 + seed % 3 / 10 for seed in range(12)}


def test_a_run_is_named_by_as_much_of_its_path_as_it_needs(seeds):
    for name in ("a/x/run.duckdb", "b/x/run.duckdb", "b/y/run.duckdb", "b/it's [1].duckdb"):
        (seeds / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(seeds / "seed0.duckdb", seeds / name)
    with replaydb.connect([seeds / "*/**/*.duckdb", seeds / "b/it's [1].duckdb"]) as con:
        assert sorted(con.runs) == ["a/x/run", "b/x/run", "it's [1]", "y/run"]
        shutil.copy(seeds / "seed2.duckdb", seeds / "a/late.duckdb")
        assert con.execute("SELECT count(DISTINCT _run), max(reward) FROM steps").fetchall() == [(5, 3.0)]
        assert con.run("late").execute("SELECT count(*) FROM steps").fetchall() == [(3,)]


def test_what_is_no_store_is_named(seeds):
    (seeds / "notes.txt").write_text("not a store")
    duckdb.connect(seeds / "other.db").execute("CREATE TABLE t (n INT)").close()
    for name, error in [("notes.txt", replaydb.BadFile), ("other.db", replaydb.BadFile), ("x*", replaydb.FileMissing)]:
        with pytest.raises(error, match=name):
            replaydb.connect([seeds / "seed*", seeds / name])
    with pytest.raises(replaydb.FileMissing, match="gone"):
        replaydb.connect(seeds / "gone.duckdb")
    with pytest.raises(replaydb.InvalidInput):
        replaydb.connect([])


def test_studies_with_different_parameters_are_ranked_and_drawn_together(tmp_path, template, capsys):
    optuna = pytest.importorskip("optuna")
    for seed, name in enumerate("xy"):
        with replaydb.open(shutil.copy(template, tmp_path / f"{seed}.duckdb"), in_process=True) as db:
            study = optuna.create_study(study_name="s", storage=replaydb.optuna.Storage(db))
            study.optimize(lambda trial: trial.suggest_int(name, 5 - seed, 5 - seed) + trial.number, 2)  # noqa: B023
    for command in (["top", "--csv", "-k", "2"], ["report", "-o", "-"]):
        with pytest.raises(SystemExit, match="0"):
            main([*command, str(tmp_path / "*.duckdb")])
    shown = capsys.readouterr().out
    assert shown.splitlines()[:3] == ["_run,number,value,x,y", "1,0,4.0,,4", "0,0,5.0,5,"]
    assert "y against value" in shown and "median, 4.5 at 2" in shown

"""`replaydb report` and `replaydb watch`."""

import json
import math
import re
import shutil
import subprocess
import sys
from itertools import takewhile
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.console import Console

import replaydb
from replaydb._tools.cli import dashboard
from replaydb._tools.report.charts import Axis
from replaydb._tools.report.compare import median_and_spread
from replaydb._tools.report.monitor import Monitor
from replaydb._tools.report.page import Report
from support import run_cli

HOSTILE = "</h2><script>alert('$x \"?')</script>\x1b[31m[bold]\u202e"
AWKWARD_SCORES = {
    "constant": [2.5] * 3,
    "zero": [0.0],
    "not finite": [math.inf, -math.inf, math.nan],
    "mixed": [1.0, math.nan, math.inf, -math.inf, 3.0],
    "huge": [-sys.float_info.max, 0.0, sys.float_info.max],
    "largest": [sys.float_info.max],
    "tiny": [5e-324, 1e-323],
    "close": [1.0, 1.0 + 2**-52],
    "none": [],
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("report") / "run.duckdb"


@pytest.fixture(scope="module")
def db(path):
    with replaydb.open(path) as db:
        search = db.search("tuning", goal="min", capacity=5)
        search.record_many([{"x": n} for n in range(20)], [abs(n - 7) + 0.5 for n in range(20)])
        search.evaluate("slow", lambda _: math.nan)
        writer = db.episodes("walk", capacity=6).writer("env-0")
        for length in (4, 2, 3):
            writer.reset(np.zeros(2, np.float32))
            for step in range(length):
                writer.step(0, 1.5, np.ones(2, np.float32), step == length - 1, False)
        db.buffer("steps", score="reward", capacity=8).extend({"reward": [1.0, 7.0, 3.0, math.nan]})
        yield db


def page_of(db, *only):
    """The parsed body of a report, which must be well formed, passive, and free of broken coordinates."""
    report = Report(db if isinstance(db, replaydb.Connection) else replaydb.connect(db), HOSTILE, only)
    assert report.problems == []
    assert not re.search(r"<script|url\(|@import|[\x00-\x09\x0b-\x1f\u202e]", report.html)
    body = ElementTree.fromstring(re.search("<body>.*</body>", report.html, re.DOTALL)[0])
    for element in body.iter():
        assert "src" not in element.attrib and element.get("href", "#").startswith("#")
        assert not re.search("nan|inf", " ".join(element.get(name, "") for name in "x y d points width height".split()))
    return body


def words(element):
    return " ".join(element.itertext())


def panel(page, title):
    return next(figure for figure in page.iter("figure") if figure.findtext("h3").startswith(title))


def bar_total(figure, kind):
    tips = (bar.findtext("title") for bar in figure.iterfind(f".//rect[@class='{kind}']"))
    return sum(int(tip.rpartition(" ")[2].replace(",", "")) for tip in tips)


def column(figure, number):
    return [words(row[number]) for row in figure.iter("tr")][1:]


def test_a_search_is_drawn_from_its_ledger_and_not_from_survivors(db):
    page = page_of(db, "tuning")
    distribution = panel(page, "Score distribution")
    assert (bar_total(distribution, "band"), bar_total(distribution, "main")) == (20, 5)
    assert "1 failed" in words(distribution)
    assert "best so far, 0.5" in words(panel(page, "Best so far"))
    assert column(panel(page, "Top 10"), 1)[:6] == ["0.5", "1.5", "1.5", "2.5", "2.5", "3.5"]
    assert column(panel(page, "Top"), 2)[:2] == ['{"x":7}', '{"x":6}']
    assert "15 rows" in words(panel(page, "Evictions"))
    assert "1 worker, stronger where more ended: 20 done, 1 failed" in words(panel(page, "Worker activity"))


def test_the_best_results_that_stand_are_listed_even_if_evicted(db):
    search = db.search("corrected", capacity=1, keep_best=0)
    search.record_many(["honest", "exploit", "poor"], [0.6, 1.0, 0.1], {"n": [7, 8, 9]})
    search.record("exploit", math.nan)
    page = page_of(db, "corrected")
    db.drop("corrected")
    assert "best so far, 0.6" in words(panel(page, "Best so far"))
    assert [column(panel(page, "Top 2"), n) for n in (1, 2)] == [["0.6", "0.1"], ["7", "9"]]


def test_a_programs_stderr_is_left_out_but_a_standard_error_is_not(db):
    db.search("logged").record("a", 1, {"stderr": "key=made-up", "fit": {"stderr": 0.125}})
    top = words(panel(page_of(db, "logged"), "Top 1"))
    assert "made-up" not in page_of(db, "logged") and "0.125" in top
    db.drop("logged")


def test_the_front_is_drawn_and_listed(db):
    search = db.search("front", goal={"score": "max", HOSTILE: "min"}, capacity=2)
    assert "No result" in words(panel(page_of(db, "front"), "Pareto front"))
    search.record_many(range(6), {"score": [1, 2, 3, 1, math.inf, -1.7e308], HOSTILE: [1, 2, 4, 9, 1.7e308, 5]})
    page = page_of(db, "front")
    db.drop("front")
    assert "the front, 4 results" in words(chart := panel(page, "Pareto front"))
    assert chart.find(".//path[@class='record peak']").get("d").count("M") == 3
    assert column(panel(page, "On the front"), 3) == ["4", "2", "1", "0"]


def test_each_parameter_is_drawn_against_the_score_with_what_it_explains(db):
    rng = np.random.default_rng(0)
    rates, noise = 10 ** rng.uniform(-5, -1, 400), rng.uniform(size=400)
    actions = [
        {"lr": lr, "net": {"noise": x}, HOSTILE: ["adam", HOSTILE][n % 2], "sizes": [n % 3, 7], "code": f"f{n}"}
        | ({"rare": 1} if n < 9 else {})
        for n, (lr, x) in enumerate(zip(rates, noise, strict=True))
    ]
    db.search("tuned", goal="min", capacity=5, keep_best=1).record_many(actions, (np.log10(rates) + 3) ** 2)
    db["tuned"].record({"lr": 5.0}, replaydb.Result(-1.0, feasible=False))
    page = page_of(db, "tuned")
    db.drop("tuned")
    assert not any(title.text.startswith("code") for title in page.iter("h3"))
    rate = words(panel(page, "lr against score"))
    assert "log scale" in rate and f"best, at {rates[np.abs(np.log10(rates) + 3).argmin()]:.4g}" in rate
    shares = [int(re.search(r"for (\d+)%", words(panel(page, name)))[1]) for name in ("lr", "net.noise", "sizes[0]")]
    assert shares[0] > 85 and max(shares[1:]) < 5
    assert "adam" in words(panel(page, "</h2>")) and "Not used by 391" in words(panel(page, "rare"))


def test_failures_are_counted_by_their_error_without_what_follows_its_first_line(db):
    search = db.search("failing")
    for n in range(3):
        search.claim(n).fail(f"out of memory: tried {n}.5 GB\nkey=made-up")
    search.claim("x").fail(HOSTILE, retry=True)
    search.record("fine", 1.0)
    for action in ("y", "z"):
        with pytest.raises(ZeroDivisionError):
            search.evaluate(action, lambda _: 1 / 0)
    failures = panel(page_of(db, "failing"), "Failures")
    db.drop("failing")
    assert column(failures, 0) == ["3", "2", "1"]
    assert column(failures, 1)[:2] == ["out of memory: tried 2.5 GB", "ZeroDivisionError: division by zero"]
    assert "6 of 7 attempts" in words(failures) and "made-up" not in words(failures)


def test_only_the_latest_version_is_drawn(db):
    db.search("versioned", version="a").record("x", 9.0)
    db.search("versioned", version="b").record_many(["x", "y"], [1.0, 2.0])
    page = page_of(db, "versioned")
    db.drop("versioned")
    assert "best so far, 2" in words(panel(page, "Best so far")) and column(panel(page, "Top"), 1) == ["2", "1"]
    assert "version b" in words(page.find(".//h2"))


def test_runs_are_compared_on_one_plot(tmp_path, template):
    for seed, scores in enumerate([[5, 4, 6, 1], [9, 7, 3, 3], [8, 2]]):
        with replaydb.open(shutil.copy(template, tmp_path / f"s{seed}.duckdb"), in_process=True) as run:
            run.search("s", goal="min").record_many(range(len(scores)), scores, {"note": ["a"] * len(scores)})
            run.buffer("b", score="x").extend({"x": scores})
            run.episodes("e").add_episode([0.0, 1.0, 2.0], [0, 0], [1.0, float(seed)])
            run.search("odd", goal="min" if seed else "max")
    with replaydb.connect(tmp_path / "s*.duckdb") as con:
        page = page_of(con, "s")
        plot = panel(page, "Best so far of each run")
        assert [line.findtext("title") for line in plot.iterfind(".//*[@class='thin run']")] == [
            "s0: 1",
            "s1: 3",
            "s2: 2",
        ]
        assert "median, 2 at 4" in words(plot) and column(panel(page, "Runs"), 0) == ["s0", "s2", "s1"]
        assert column(panel(page, "Top"), 1)[:3] == ["s0", "s2", "s1"]
        page = page_of(con, "b", "e")
        assert "median, 7.5 at 4" in words(panel(page, "Best so far")) and "median, 2 at 2" in words(
            panel(page, "Return")
        )
        assert "'max' in s0 but 'min' in s1" in Report(con, "").problems[0]


def test_runs_are_compared_although_a_field_of_one_is_a_dict_in_another(tmp_path):
    for run, info in enumerate([1.0, {"loss": 2.0}]):
        with replaydb.open(tmp_path / f"s{run}.duckdb") as db:
            db.buffer("b", score="score").add({"score": float(run), "info": info})
    with replaydb.connect(tmp_path / "s*.duckdb") as con:
        assert column(panel(page_of(con, "b"), "Top"), 1) == ["s1", "s0"]


def test_the_median_is_over_the_runs_that_have_got_that_far():
    runs = [[(1, 0.0), (3, 4.0)], [(1, 2.0), (2, 2.0), (4, 2.0), (5, 2.0)], [(2, 10.0), (4, 20.0)]]
    assert [(row[0], row[2]) for row in median_and_spread(runs, held=True)] == [(1, 1), (2, 2), (3, 4), (4, 11)]
    assert median_and_spread(runs, held=False)[2] == (3, 3, 4, 9.5)


def test_evicted_episodes_keep_their_returns(db):
    page = page_of(db, "walk")
    assert column(panel(page, "Top"), 1) == ["6", "4.5", "3"]
    assert bar_total(panel(page, "Return distribution"), "main") == 3


def test_bytes_by_field_are_those_that_the_budget_counts(db):
    fields = {"Q": str, "q": bytes, "q_2": replaydb.Field("int16", (None,)), "o": {"A": "float32", "a": str}}
    row = {"Q": "é" * 50, "q": b"x" * 70, "q_2": np.zeros(5, np.int16), "o": {"A": 1.0, "a": "abc"}}
    db.buffer("sized", fields=fields).add(row)
    labels = [label.text.partition(" ·")[0] for label in panel(page_of(db, "sized"), "Bytes").iter("text")]
    expected = {"Q": "100 B", "q": "70 B", "q_2": "10 B", "o.A": "4 B", "o.a": "3 B"}
    assert dict(zip(labels[::2], labels[1::2], strict=True)) == expected | {
        "(overhead)": f"{db['sized'].stats().bytes - 187} B"
    }


@pytest.mark.parametrize("keep_exact", [True, False])
def test_a_buffer_with_embeddings_is_drawn(db, keep_exact):
    buffer = db.buffer(name := f"coded {keep_exact}", score="s", embedding="e", keep_exact=keep_exact, capacity=2)
    buffer.extend({"s": [1, 2, 3], "e": np.eye(3, 8, dtype=np.float32)})
    page = page_of(db, name)
    assert column(panel(page, "Top"), 1) == ["3", "2"]
    assert ("e" in [label.text for label in panel(page, "Bytes").iter("text")]) == keep_exact


@pytest.mark.parametrize("name", AWKWARD_SCORES)
def test_awkward_scores_are_drawn_or_accounted_for(db, name):
    scores, search = AWKWARD_SCORES[name], db.search(name)
    for action, score in enumerate(scores):
        search.record(action, score)
    distribution = panel(page_of(db, name), "Score distribution")
    finite, infinite = sum(map(math.isfinite, scores)), sum(map(math.isinf, scores))
    assert max(bar_total(distribution, "band"), bar_total(distribution, "main")) == finite
    assert (f"{infinite} infinite" in words(distribution)) == bool(infinite)


@pytest.mark.parametrize("ends", [(0, 1), (17.71, 17.72), (-3e6, 4e6), (1e-9, 3e-9), (1e15, 1.00001e15), (5, 5)])
def test_tick_labels_say_where_they_stand(ends):
    ticks = (scale := Axis(*ends)).ticks()
    assert len(ticks) >= 2
    for place, label in ticks:
        value = float(label.replace(",", "").replace("k", "e3").replace("M", "e6"))
        assert scale(value) == pytest.approx(place, abs=1e-6)


def test_hostile_names_stay_text(db):
    db.search(HOSTILE).record(HOSTILE, 1.0, {HOSTILE: HOSTILE})
    db.buffer("select", score=HOSTILE).add({HOSTILE: 4.0})
    page = page_of(db, HOSTILE, "select")
    assert "</h2><script>" in words(panel(page, "Top 1")) and "\\x1b[31m" in words(page.find(".//h2"))
    console = Console(width=200, height=60, force_terminal=True, color_system=None)
    with console.capture() as shown:
        console.print(dashboard.screen(HOSTILE, Monitor(db).read(), console))
    assert "\\x1b[31m[bold]" in shown.get() and "\x1b" not in shown.get()


def test_the_page_does_not_grow_with_the_rows_or_the_searches(db):
    db.buffer("large", score="s").extend({"s": np.random.default_rng(0).normal(size=200_000)})
    assert bar_total(panel(page_of(db, "large"), "Score distribution"), "main") > 199_990
    assert len(Report(replaydb.connect(db), "", ["large"]).html) < 25_000
    for number in range(30):
        db.search(f"graph {number}").record(0, number)
    page = page_of(db)
    assert len(page.findall(".//h2")) == 6 and len(column(panel(page, "Collections"), 0)) == 25
    assert bar_total(panel(page, "Evaluations of each"), "main") == sum(s.kind == "search" for s in db.stats())


def test_a_cancelled_query_costs_one_panel(db, monkeypatch):
    def sql(con, query, *args, real=replaydb.Connection.sql, **options):
        if "meta.evictions" in query:
            raise replaydb.QueryFailed("It gave way to a writer.")
        return real(con, query, *args, **options)

    monkeypatch.setattr(replaydb.Connection, "sql", sql)
    report = Report(replaydb.connect(db), "", ["tuning"])
    assert len(report.problems) == 1 and "gave way" in report.html and "Top 10" in report.html


def test_the_command_reports_an_empty_store_and_never_overwrites_one(tmp_path):
    replaydb.open(store := tmp_path / "empty.duckdb").close()
    before = store.read_bytes()
    assert run_cli("report", store, cwd=tmp_path).returncode == 0
    assert "This store is empty" in (tmp_path / "report.html").read_text()
    refused = run_cli("report", store, "-o", store)
    assert refused.returncode == 1 and "belongs to a database" in refused.stderr
    assert store.read_bytes() == before


def test_watch_shows_best_scores_jobs_and_limits(db, path):
    with db["tuning"].claim({"x": 99}):
        reading = json.loads(run_cli("watch", path, "--once", "--json", "--interval", 0.1).stdout)
    best = {row["name"]: row["best"] for row in reading["collections"]}
    assert (best["tuning"], best["steps"], best["walk"]) == (0.5, 7.0, 6.0)
    assert [(job["collection"], job["action_str"]) for job in reading["jobs"]] == [("tuning", '{"x":99}')]


def test_rates_count_rows_that_were_evicted_too(db, monkeypatch):
    buffer, monitor, clock = db.buffer("flowing", capacity=10), Monitor(db), [1000.0]
    monkeypatch.setattr("replaydb._tools.report.monitor.monotonic", lambda: clock[0])
    monitor.read()
    buffer.extend({"x": np.arange(50)})
    clock[0] += 2
    progress = next(p for p in monitor.read().collections if p.stats.name == "flowing")
    assert (progress.per_second, progress.evicted_per_second) == (25, 20)


def test_watching_an_unchanged_store_runs_no_sql(db, monkeypatch):
    monitor, clock = Monitor(db), [1000.0]
    monkeypatch.setattr("replaydb._tools.report.monitor.monotonic", lambda: clock[0])
    monitor.read()
    monkeypatch.setattr(db, "sql", None)
    clock[0] += 1000
    assert monitor.read().collections


def test_piped_watch_is_plain_text_and_ends_with_its_reader(db, path):
    command = [sys.executable, "-m", "replaydb", "watch", str(path), "--interval", "0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
        frame = "".join(takewhile(str.strip, watch.stdout))
        watch.stdout.close()
        assert (watch.wait(60), watch.stderr.read()) == (0, "")
    assert re.search(r"tuning +search +0 +0.5 +21 .* 100% +15", frame) and "\x1b" not in frame


def test_a_loss_that_falls_by_orders_of_magnitude_is_drawn_on_a_log_axis(db):
    db.search("falling", goal="min").record_many(list(range(20)), [10.0**-n for n in range(20)])
    page = page_of(db, "falling")
    db.drop("falling")
    assert "1e-16" in words(page.find(".//svg"))

"""One aggregate over many closed runs, beside stock DuckDB attaching them all, and the memory for ten times as many."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb

import replaydb
from benchmarks.timing import Results, Scale, duration, race, table

AGGREGATE = "SELECT _run, count(*), min(score), avg(score) FROM {} GROUP BY _run"
MEMORY_LIMIT = 2**30
PEAK = """
import resource, sys, time, replaydb
started = time.perf_counter()
runs = len(replaydb.connect(sys.argv[1]).sql(sys.argv[2]))
print(runs, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def ours(pattern: Path, view: str) -> list[tuple]:
    with replaydb.connect(pattern) as con:
        return con.execute(AGGREGATE.format(view)).fetchall()


def stock(files: list[Path], view: str) -> list[tuple]:
    with duckdb.connect() as duck:
        for number, file in enumerate(files):
            duck.execute(f"ATTACH '{file}' AS r{number} (READ_ONLY)")
        union = " UNION ALL ".join(
            f"SELECT '{file.stem}' AS _run, score FROM r{n}.{view}" for n, file in enumerate(files)
        )
        return duck.execute(AGGREGATE.format(f"({union})")).fetchall()


def run(folder: Path, scale: Scale) -> None:
    count, results, first = scale(10_000), Results(), folder / "first.db"
    with replaydb.open(first, in_process=True) as db:
        actions = [{"lr": n / count, "depth": n % 7} for n in range(count)]
        db.search("tuning", goal="min").record_many(actions, [n * 37 % 101 / 100 for n in range(count)])
    files = [Path(shutil.copy(first, folder / f"seed{n}.duckdb")) for n in range(scale(100))]
    for view in ("tuning", "history.tuning"):
        works = {"replaydb": lambda v=view: ours(folder / "seed*.duckdb", v), "DuckDB": lambda v=view: stock(files, v)}
        assert sorted(row[:3] for row in works["replaydb"]()) == sorted(row[:3] for row in works["DuckDB"]())
        median = results.add(f"An aggregate of `{view}` over {len(files)} runs", race(works, 1, 3))
        results.target(
            f"`{view}` over {len(files)} runs / stock DuckDB", median["replaydb"] / median["DuckDB"], at_most=2
        )
    if sys.platform != "linux":
        return results.show()
    for n in range(len(files), scale(1000)):
        os.link(files[n % len(files)], folder / f"seed{n}.duckdb")  # each is attached and read as a file of its own
    command = [sys.executable, "-c", PEAK, folder / "seed*.duckdb", AGGREGATE.format("history.tuning")]
    runs, seconds, kilobytes = map(float, subprocess.check_output(command).split())
    results.target(f"Peak memory over {runs:,.0f} runs / `memory_limit`", 1024 * kilobytes / MEMORY_LIMIT, at_most=1)
    results.show()
    table(["Runs", "Time", "Peak memory"], [[f"{runs:,.0f}", duration(seconds), f"{kilobytes / 1024:,.0f} MiB"]])

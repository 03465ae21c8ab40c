"""Filling the file, beside bare DuckDB."""

import multiprocessing
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

import replaydb
from benchmarks.timing import Results, Scale, table, timed
from benchmarks.transitions import BATCH, transitions

BARE_BATCH = 16_384


def extend_and_commit(buf: replaydb.Buffer, rows: int) -> None:
    data = transitions(64 * BATCH)
    chunks = [{name: column[n * BATCH : (n + 1) * BATCH] for name, column in data.items()} for n in range(64)]
    for number in range(rows // BATCH):
        buf.extend(chunks[number % 64])
    buf.flush()


def insert_bare(duck: duckdb.DuckDBPyConnection, rows: int) -> None:
    columns = {
        name: pa.FixedSizeListArray.from_arrays(column.reshape(-1), column.shape[1]) if column.ndim > 1 else column
        for name, column in transitions(BARE_BATCH).items()
    }
    duck.execute(
        "CREATE OR REPLACE TABLE steps "
        "(id BIGINT, obs FLOAT[17], action FLOAT[6], reward FLOAT, next_obs FLOAT[17], done BOOLEAN)"
    )
    for first in range(0, rows, BARE_BATCH):
        duck.from_arrow(pa.table({"id": np.arange(first, first + BARE_BATCH), **columns})).insert_into("steps")


def write_together(buf: replaydb.Buffer, rows: int, start: Barrier) -> None:
    len(buf)
    start.wait(600)
    extend_and_commit(buf, rows)


def writers_rate(buf: replaydb.Buffer, count: int, rows: int) -> float:
    context = multiprocessing.get_context("spawn")
    start = context.Barrier(count + 1)
    writers = [context.Process(target=write_together, args=(buf, rows // count, start)) for _ in range(count)]
    for writer in writers:
        writer.start()
    start.wait(600)
    return (rows // count // BATCH * BATCH * count) / timed(lambda: [writer.join() for writer in writers])


def run(folder: Path, scale: Scale) -> None:
    rows, results = scale(64) * BARE_BATCH, Results()
    with duckdb.connect(folder / "bare.duckdb") as duck:
        seconds: dict[str, list[float]] = {"in process": [], "through the owner": [], "bare DuckDB": []}
        for round_ in range(3):
            for name in ("in process", "through the owner"):
                with replaydb.open(folder / f"{name} {round_}.duckdb", in_process=name == "in process") as db:
                    seconds[name].append(timed(partial(extend_and_commit, db.buffer("steps"), rows)))
            seconds["bare DuckDB"].append(timed(partial(insert_bare, duck, rows)))
        rates = {name: rows / np.median(times) for name, times in seconds.items()}
        for name in ("in process", "through the owner"):
            results.target(
                f"`extend` rate, {name} / bare Arrow insert", rates[name] / rates["bare DuckDB"], at_least=0.5
            )
    for count in (1, 2, 4, 8):
        with replaydb.open(folder / f"writers {count}.duckdb") as db:
            rates[f"{count} writer processes"] = writers_rate(db.buffer("steps"), count, rows)
    results.show()
    table(["`extend` by 256, committed", "Rows a second"], [[name, f"{rate:,.0f}"] for name, rate in rates.items()])

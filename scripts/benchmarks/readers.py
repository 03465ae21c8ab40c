"""Sampling when cores are short: from many processes at once, and with the owner on the sampler's own core."""

import multiprocessing
import time
from contextlib import suppress
from functools import partial
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from pathlib import Path

import cpprb
import psutil

import replaydb
from benchmarks.timing import Results, Scale, race, table
from benchmarks.transitions import BATCH, RNG, filled, full_cpprb, transitions
from replaydb._transport.election import Seat


def read(buf: replaydb.Buffer, seconds: float, start: Barrier, counts: Queue) -> None:
    for _ in range(100):
        buf.sample(BATCH)
    start.wait(600)
    deadline, count = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        buf.sample(BATCH)
        count += 1
    counts.put(count)


def readers_rate(buf: replaydb.Buffer, count: int, seconds: float) -> float:
    context = multiprocessing.get_context("spawn")
    start, counts = context.Barrier(count), context.Queue()
    readers = [context.Process(target=read, args=(buf, seconds, start, counts)) for _ in range(count)]
    for reader in readers:
        reader.start()
    total = sum(counts.get(timeout=600) for _ in readers)
    for reader in readers:
        reader.join()
    return total / seconds


def pin(process: psutil.Process, cores: list[int]) -> None:
    for thread in process.threads():
        with suppress(psutil.NoSuchProcess):
            psutil.Process(thread.id).cpu_affinity(cores)


def run(folder: Path, scale: Scale) -> None:
    rows, results, path = scale(1_000_000), Results(), folder.resolve() / "steps.duckdb"
    peer = full_cpprb(cpprb.ReplayBuffer, transitions(rows))
    with replaydb.open(path) as db:
        buf = filled(db, "steps", rows, capacity=rows)
        rates = {count: readers_rate(buf, count, scale(200) / 100) for count in (1, 2, 4, 8)}
        me, owner = psutil.Process(), psutil.Process(int(Seat(path).holder()[1]))
        cores = me.cpu_affinity() if psutil.LINUX else []
        works = {
            "drawn by the client": partial(buf.sample, BATCH),
            "drawn by the owner": partial(buf.sample, BATCH, RNG),
            "cpprb": partial(peer.sample, BATCH),
        }
        for placing, owners_core in (("on two cores", cores[-1:]), ("on one core", cores[:1])) if cores else ():
            pin(me, cores[:1])
            pin(owner, owners_core)
            median = results.add(f"`sample(256)` {placing}", race(works, scale(500), 8, [db.flush]))
            results.target(f"`sample` {placing} / cpprb", median["drawn by the client"] / median["cpprb"], at_most=0.8)
    results.show()
    table(["Reader processes", "Batches a second, in all"], [[count, f"{rate:,.0f}"] for count, rate in rates.items()])

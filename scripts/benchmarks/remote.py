"""A store over TCP with TLS, and shards on a local Ray cluster, beside the local owner."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import replaydb
from benchmarks.bulk import extend_and_commit
from benchmarks.searches import new_action, score
from benchmarks.timing import Results, Scale, race, table, timed
from benchmarks.transitions import BATCH, RNG, ROW, add_then_sample, prioritized_step


def run(folder: Path, scale: Scale) -> None:
    sys.path.append(str(Path(__file__).parents[2] / "tests"))  # the tests' server and cluster stay on loopback
    from ray_cluster import ray_cluster
    from served import Served

    rows, results = scale(2000) * BATCH, Results()
    with ExitStack() as stack:
        server = stack.enter_context(Served(folder))
        stack.enter_context(ray_cluster())
        from replaydb import ray

        openers = {
            "local owner": partial(replaydb.open, folder / "local.duckdb"),
            "TCP with TLS": server.open,
            "Ray, 1 shard": partial(ray.open, folder / "one", shards=1),
            "Ray, 3 shards": partial(ray.open, folder / "three", shards=3),
        }
        stores = {name: stack.enter_context(opener()) for name, opener in openers.items()}
        buffers = {name: db.buffer("steps") for name, db in stores.items()}
        rates = {name: rows / timed(partial(extend_and_commit, buf, rows)) for name, buf in buffers.items()}

        def contest(work: str, call: Callable, calls: int, rounds: int) -> dict[str, np.ndarray]:
            works = {name: partial(call, buf) for name, buf in buffers.items()}
            results.add(work, times := race(works, scale(calls), rounds, [db.flush for db in stores.values()]))
            return times

        times = contest("`sample(256)`", lambda buf: buf.sample(BATCH), 1000, 4)
        ratio = times["Ray, 3 shards"].mean() / times["TCP with TLS"].mean()
        results.target("`sample` on 3 shards / over TCP, means", ratio, at_most=10)
        contest("`sample(256, rng)`", lambda buf: buf.sample(BATCH, RNG), 50, 4)
        contest("`add` then `sample(256)`", add_then_sample, 50, 4)
        contest("prioritized sample and update", prioritized_step, 25, 8)
        contest("`add`", lambda buf: buf.add(ROW), 2000, 8)
        searches = {name: db.search("new") for name, db in stores.items()}
        works = {name: lambda s=search: s.evaluate(new_action(), score) for name, search in searches.items()}
        results.add("`evaluate` of a new action", race(works, scale(20)))
    results.show()
    table(["`extend` by 256, committed", "Rows a second"], [[name, f"{rate:,.0f}"] for name, rate in rates.items()])

"""Durable evaluations, beside Optuna's journal and a hand-written SQLite table."""

import json
import multiprocessing
import sqlite3
from functools import partial
from itertools import count, cycle
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np

import replaydb
from benchmarks.timing import Results, Scale, race, table, timed

_numbers = count()


def new_action(salt: int = 0) -> list[int]:
    number = next(_numbers) * 16 + salt
    return [(number >> 3 * digit) & 7 for digit in range(20)]


def score(action: list[int]) -> float:
    return hash(tuple(action)) % 1_000_003 / 1_000_003


def score_all(actions: list[list[int]]) -> list[float]:
    return list(map(score, actions))


class Sqlite:
    def __init__(self, path: Path) -> None:
        self.connection = sqlite3.connect(path, isolation_level=None)
        self.connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            "CREATE TABLE results (action TEXT PRIMARY KEY, score REAL)"
        )

    def insert(self, action: list[int]) -> None:
        self.connection.execute("INSERT INTO results VALUES (?, ?)", (json.dumps(action), score(action)))

    def lookup(self, action: list[int]) -> object:
        return self.connection.execute("SELECT score FROM results WHERE action = ?", (json.dumps(action),)).fetchone()


def optuna_step(path: Path) -> object:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = JournalStorage(JournalFileBackend(str(path)))
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler(0))
    space = {f"x{n}": optuna.distributions.IntDistribution(0, 7) for n in range(20)}
    return lambda: study.tell(trial := study.ask(space), score(list(trial.params.values())))


def with_records(db: replaydb.Store, name: str, size: int) -> tuple[replaydb.Search, list[list[int]]]:
    search, actions = db.search(name), [new_action() for _ in range(size)]
    search.record_many(actions, [score(action) for action in actions])
    return search, actions


def record_then_top_k(search: replaydb.Search) -> None:
    search.record(action := new_action(), score(action))
    search.top_k(10)


def evaluate_together(search: replaydb.Search, salt: int, calls: int, gate: Barrier) -> None:
    search.evaluate(new_action(salt), score)
    gate.wait(600)
    for _ in range(calls):
        search.evaluate(new_action(salt), score)
    gate.wait(600)


def rate_of(search: replaydb.Search, processes: int, calls: int) -> float:
    context = multiprocessing.get_context("spawn")
    gate = context.Barrier(processes + 1)
    workers = [context.Process(target=evaluate_together, args=(search, n, calls, gate)) for n in range(processes)]
    for worker in workers:
        worker.start()
    gate.wait(600)
    seconds = timed(lambda: gate.wait(600))
    for worker in workers:
        worker.join()
    return processes * calls / seconds


def run(folder: Path, scale: Scale) -> None:
    results, sqlite = Results(), Sqlite(folder / "results.sqlite")
    with replaydb.open(folder / "a.duckdb", in_process=True) as local, replaydb.open(folder / "b.duckdb") as served:
        searches = {"in process": local.search("new"), "through the owner": served.search("new")}
        works = {name: lambda s=search: s.evaluate(new_action(), score) for name, search in searches.items()}
        works["SQLite"] = insert = lambda: sqlite.insert(new_action())
        median = results.add("`evaluate` of a new action", race(works, scale(200)))
        median |= results.add("", race({"Optuna's journal": optuna_step(folder / "journal.log")}, scale(10)))
        ratio = median["Optuna's journal"] / median["through the owner"]
        results.target("`evaluate` rate, owner / Optuna", ratio, at_least=4)
        results.target("`evaluate` time, owner / SQLite", median["through the owner"] / median["SQLite"], at_most=3)

        many, (old, actions) = served.search("many"), with_records(served, "known", 64 * 20)
        fresh = iter([[new_action() for _ in range(64)] for _ in range(2 * 22 * scale(10))])
        populations = cycle([actions[start::20] for start in range(20)])
        for action in actions:
            sqlite.insert(action)
        works = {
            "through the owner": lambda: many.evaluate_many(next(fresh), score_all),
            "SQLite's inserts": lambda: list(map(sqlite.insert, next(fresh))),
        }
        median = results.add("`evaluate_many` of 64 new actions", race(works, scale(10)))
        ratio = median["through the owner"] / median["SQLite's inserts"]
        results.target("64 new actions, owner / 64 SQLite inserts", ratio, at_most=0.5)
        works = {
            "through the owner": lambda: old.evaluate_many(next(populations), score_all),
            "SQLite's lookups": lambda: list(map(sqlite.lookup, next(populations))),
        }
        median = results.add("`evaluate_many` of 64 known actions", race(works, scale(50)))
        ratio = median["through the owner"] / median["SQLite's lookups"]
        results.target("64 known actions, owner / 64 SQLite lookups", ratio, at_most=2)

        ranked = with_records(served, "ranked", scale(10_000))[0]
        works = {"through the owner": partial(record_then_top_k, ranked), "SQLite's insert": insert}
        median = results.add("`record` then `top_k(10)`", race(works, scale(200)))
        ratio = median["through the owner"] / median["SQLite's insert"]
        results.target("`record` then `top_k(10)`, owner / SQLite's insert", ratio, at_most=4)

        rates, sqlite_rates = {n: [] for n in (1, 2, 4, 8)}, []
        for round_ in range(5):
            sqlite_rates.append(scale(2000) / timed(lambda: [sqlite.insert(new_action()) for _ in range(scale(2000))]))
            for processes, found in rates.items():
                found.append(rate_of(served.search(f"{processes} {round_}"), processes, scale(500)))
        ratio = np.median(rates[8]) / np.median(sqlite_rates)
        results.target("`evaluate` rate, 8 processes / one SQLite writer", ratio, at_least=0.5)

        search, actions = with_records(local, "known", scale(100_000))
        sqlite.connection.execute("BEGIN")
        for action in actions:
            sqlite.insert(action)
        sqlite.connection.execute("COMMIT")
        known = cycle([actions[n] for n in np.random.default_rng(0).permutation(len(actions))])
        works = {"in process": lambda: search.lookup(next(known)), "SQLite": lambda: sqlite.lookup(next(known))}
        median = results.add("`lookup` among 100,000", race(works, scale(5000)))
        results.target("`lookup` in process / SQLite", median["in process"] / median["SQLite"], at_most=1)

    with replaydb.open(folder / "small.duckdb") as small, replaydb.open(folder / "large.duckdb") as large:
        sizes = {
            "at 1,000": with_records(small, "s", scale(1000)),
            "at 100,000": with_records(large, "s", scale(100_000)),
        }
        works = {name: partial(record_then_top_k, search) for name, (search, _) in sizes.items()}
        median = results.add("`record` then `top_k(10)`, owner", race(works, scale(20)))
        results.target("`record` then `top_k`, 100,000 / 1,000", median["at 100,000"] / median["at 1,000"], at_most=1.5)
    results.show()
    table(["Processes", "Evaluations a second"], [[n, f"{np.median(found):,.0f}"] for n, found in rates.items()])

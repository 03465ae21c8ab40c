"""Optuna's trials in a store, beside Optuna's own storages and Rustuna's. A trial draws five floats at random."""

import multiprocessing
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

import replaydb
from benchmarks.timing import Results, Scale, race, table, timed

NAMES = [f"x{n}" for n in range(5)]
OURS, JOURNAL, MEMORY = "replaydb", "Optuna, journal file", "Optuna, in memory"
SPACE = optuna.distributions.FloatDistribution(-1, 1)
ROUNDS = 5

optuna.logging.set_verbosity(optuna.logging.WARNING)


def objective(trial: Any) -> float:
    return sum(trial.suggest_float(name, -1, 1) ** 2 for name in NAMES)


def in_optuna(make_storage: Callable[[str], Any], path: str) -> Any:
    sampler = optuna.samplers.RandomSampler()
    return optuna.create_study(storage=make_storage(path), study_name="s", sampler=sampler, load_if_exists=True)


def in_rustuna(storage: str, path: str) -> Any:
    import rustuna

    options = {"storage": getattr(rustuna.storages, storage)(path), "sampler": rustuna.samplers.RandomSampler()}
    return rustuna.create_study(study_name="s", load_if_exists=True, **options)


# Each opens the study in a file, and says how many trials one worker runs in a round.
CONTESTANTS: dict[str, tuple[Callable[[str], Any], int]] = {
    OURS: (partial(in_optuna, replaydb.optuna.Storage), 400),
    JOURNAL: (partial(in_optuna, lambda path: JournalStorage(JournalFileBackend(path))), 100),
    "Optuna, SQLite": (partial(in_optuna, lambda path: f"sqlite:///{path}"), 8),
    MEMORY: (partial(in_optuna, lambda path: None), 400),
}
if find_spec("rustuna"):
    CONTESTANTS["Rustuna, journal file"] = (partial(in_rustuna, "JournalFileStorage"), 100)
    CONTESTANTS["Rustuna, SQLite"] = (partial(in_rustuna, "SQLite3Storage"), 25)


def work(turns: list[tuple[str, str, int]], gate: Barrier) -> None:
    studies = {}
    try:
        for name, path, trials in turns:
            if name not in studies:
                studies[name] = CONTESTANTS[name][0](path)
            studies[name].optimize(objective, n_trials=1)
            gate.wait(120)
            studies[name].optimize(objective, n_trials=trials)
            gate.wait(120)
    except BaseException:
        gate.abort()
        raise


def rates(folder: Path, processes: int, scale: Scale) -> dict[str, float]:
    """The median of the trials a second, over rounds in which the storages take turns."""
    names = [name for name in CONTESTANTS if processes == 1 or name != MEMORY]
    turns = [(name, str(folder / f"{processes}-{n}.db"), scale(CONTESTANTS[name][1])) for n, name in enumerate(names)]
    for name, path, _ in turns:  # Optuna's SQLite fails if several processes create it at once
        CONTESTANTS[name][0](path)
    context = multiprocessing.get_context("spawn")
    gate = context.Barrier(processes + 1)
    workers = [context.Process(target=work, args=(turns * ROUNDS, gate)) for _ in range(processes)]
    for worker in workers:
        worker.start()
    found: dict[str, list[float]] = {name: [] for name in names}
    for name, _, trials in turns * ROUNDS:
        gate.wait(120)
        found[name].append(processes * trials / timed(lambda: gate.wait(120)))
    for worker in workers:
        worker.join()
    return {name: float(np.median(values)) for name, values in found.items()}


def storage_calls(storage: replaydb.optuna.Storage, study: int) -> None:
    """The seven writes and three reads of one trial, without Optuna's own work."""
    storage.get_all_trials(study, deepcopy=False, states=(TrialState.WAITING,))
    storage.get_trial(trial := storage.create_new_trial(study))
    for name, value in zip(NAMES, np.random.uniform(-1, 1, 5).tolist(), strict=True):
        storage.set_trial_param(trial, name, value, SPACE)
    storage.get_trial(trial)
    storage.set_trial_state_values(trial, TrialState.COMPLETE, [value])


def with_trials(storage: replaydb.optuna.Storage, count: int) -> Callable[[], None]:
    step = partial(storage_calls, storage, storage.create_new_study([optuna.study.StudyDirection.MINIMIZE]))
    for _ in range(count):
        step()
    return step


def growth(folder: Path, scale: Scale, results: Results) -> None:
    """The small study is made anew for each round, in a store of its own."""
    with (
        replaydb.optuna.Storage(folder / "small.duckdb") as small,
        replaydb.optuna.Storage(folder / "large.duckdb") as large,
    ):
        step, rounds = with_trials(large, scale(20_000)), []
        for _ in range(ROUNDS):
            rounds.append(race({"at 200 trials": with_trials(small, scale(150)), "at 20,000": step}, scale(50), 2))
            small.delete_study(small.get_all_studies()[0]._study_id)
    times = {name: np.concatenate([found[name] for found in rounds]) for name in rounds[0]}
    median = results.add("The storage's calls for one trial", times)
    results.target(
        "The storage's cost, 20,000 trials / 200", median["at 20,000"] / median["at 200 trials"], at_most=1.5
    )


def run(folder: Path, scale: Scale) -> None:
    results = Results()
    alone, together = rates(folder, 1, scale), rates(folder, 4, scale)
    results.target("Trials a second / journal file, 1 process", alone[OURS] / alone[JOURNAL], at_least=3)
    results.target("Trials a second / journal file, 4 processes", together[OURS] / together[JOURNAL], at_least=3)
    growth(folder, scale, results)
    results.show()
    rows = (
        [name, f"{rate:,.0f}", f"{together[name]:,.0f}" if name in together else ""] for name, rate in alone.items()
    )
    table(["Trials a second", "1 process", "4 processes"], rows)

"""Every built-in sampler, and many types of choice and attribute, against Optuna's memory."""

import collections
import datetime
import decimal
import enum
import math
import os
import signal
from pathlib import Path

import numpy as np
import optuna
import pytest
from optuna import samplers
from optuna.trial import TrialState, create_trial

import replaydb
from optuna_storage.objectives import described
from support import eventually, run_python

pytestmark = pytest.mark.filterwarnings("ignore")

Act = enum.StrEnum("Act", "RELU TANH")
Layer = enum.Enum("Layer", {"DENSE": dict, "CONV": list})
Extras = enum.Flag("Extras", "BIAS NORM")
Level = enum.IntEnum("Level", "LOW HIGH")
Shape = collections.namedtuple("Shape", "width depth")

HASHABLE = {
    "odd": [None, math.inf, True, 2.5, "2", 2**70],
    "text enum": list(Act),
    "enum": list(Layer),
    "flags": [Extras(0), Extras.BIAS, Extras.BIAS | Extras.NORM],
    "int enum": list(Level),
    "tuple": [(), (8,), (8, (Act.RELU, 0.5))],
    "named": [Shape(1, 2), Shape(2, 1)],
    "numpy": [np.int64(1), np.float32(0.1), np.float64(0.2), np.str_("a"), np.bool_(False)],
    "others": [b"\xff", Path("a/b"), frozenset({1, 2}), 1j, datetime.date(2024, 2, 29), decimal.Decimal("3.10")],
}
CHOICES = HASHABLE | {"dict": [{0: 1, 1: 5}, {0: 1, 1: 10}, {(1, 2): [3]}], "list": [[1], [1, (2,)]]}
# TPESampler and GPSampler write their picks as JSON, in memory too.
WRITABLE = {name: CHOICES[name] for name in ("odd", "text enum", "int enum", "tuple", "named", "list")}
WRITABLE |= {"dict": CHOICES["dict"][:2], "numpy": list(np.linspace(0, 1, 3))}
ATTRS = [
    *CHOICES.values(),
    math.nan,
    -0.0,
    {"$tuple": [1]},
    {"tuple": [1]},
    {1: "a", "1": "b", None: 0},
    {3},
    np.arange(6, dtype=np.uint8).reshape(2, 3),
    np.zeros((0, 2), "float16"),
    np.array(math.nan),
    np.array([None, (1,)], object),
    collections.OrderedDict(b=1, a=2),
    collections.Counter("aab"),
    collections.defaultdict(list, a=[1]),
    datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC),
    datetime.timedelta(-1, 2, 3),
]
GRID = {
    "x": [0.0, 1.0],
    "n": [np.int64(1)],
    "tuple": HASHABLE["tuple"],
    "enum": list(Layer),
    "dict": CHOICES["dict"][:1],
}


def constraints(trial):
    return (np.float64(trial.params["x"] - 0.8),)


# Each with the choices that it is given, and its number of objectives.
SAMPLERS = {
    "RandomSampler": (lambda seed: samplers.RandomSampler(seed), CHOICES, 1),
    "TPESampler": (lambda seed: samplers.TPESampler(seed=seed, n_startup_trials=3), WRITABLE, 1),
    "TPESampler alone": (
        lambda seed: samplers.TPESampler(seed=seed, n_startup_trials=3, multivariate=False),
        CHOICES,
        2,
    ),
    "TPESampler in groups": (
        lambda seed: samplers.TPESampler(
            seed=seed, n_startup_trials=3, multivariate=True, group=True, constant_liar=False
        ),
        CHOICES,
        1,
    ),
    "CmaEsSampler": (lambda seed: samplers.CmaEsSampler(seed=seed, popsize=4), CHOICES, 1),
    "QMCSampler": (lambda seed: samplers.QMCSampler(seed=seed, scramble=True), CHOICES, 1),
    "GPSampler": (lambda seed: samplers.GPSampler(seed=seed, n_startup_trials=13), {"enum": list(Act)}, 1),
    "NSGAIISampler": (
        lambda seed: samplers.NSGAIISampler(seed=seed, population_size=3, constraints_func=constraints),
        CHOICES,
        2,
    ),
    "NSGAIIISampler": (lambda seed: samplers.NSGAIIISampler(seed=seed, population_size=3), CHOICES, 2),
    "GridSampler": (
        lambda seed: samplers.GridSampler(GRID, seed=0),
        {name: CHOICES[name] for name in list(GRID)[2:]},
        1,
    ),
    "BruteForceSampler": (
        lambda seed: samplers.BruteForceSampler(seed),
        {"tuple": HASHABLE["tuple"], "enum": list(Layer)},
        1,
    ),
    "PartialFixedSampler": (
        lambda seed: samplers.PartialFixedSampler(
            {"enum": Layer.CONV}, samplers.TPESampler(seed=seed, n_startup_trials=3)
        ),
        WRITABLE | {"enum": list(Layer)},
        1,
    ),
}


def test_no_built_in_sampler_is_left_out():
    assert {name for name in samplers.__all__ if name.endswith("Sampler") and "Base" not in name} <= SAMPLERS.keys()


def go_on(storage, name, seed, trials=5):
    """Returns what the objective was given."""
    sampler, choices, objectives = SAMPLERS[name]
    seen = []

    def objective(trial):
        x = trial.suggest_float("x", 0, 1, step=1 if name in ("BruteForceSampler", "GridSampler") else None)
        n = trial.suggest_int("n", 1, 1 if name in ("BruteForceSampler", "GridSampler") else 9)
        seen.append(repr([x, n, *(trial.suggest_categorical(key, values) for key, values in choices.items())]))
        trial.set_user_attr("note", ATTRS[trial.number])
        return [x + n + len(seen[-1]) / 100, -x][:objectives]

    study = optuna.create_study(
        storage=storage,
        study_name=name,
        sampler=sampler(seed),
        directions=["minimize"] * objectives,
        load_if_exists=True,
    )
    study.optimize(objective, n_trials=trials)
    return seen, study


def comparable(seen, study):
    """Parents are named by number, and CMA-ES's own pickle of itself is left out."""
    numbers = {trial._trial_id: trial.number for trial in study.trials}
    _, _, attrs, trials = described(study)
    attrs = {key: [numbers[each] for each in value] if ":parent:" in key else value for key, value in attrs.items()}
    trials = [trial | {"system_attrs": ""} if "cma:optimizer" in trial["system_attrs"] else trial for trial in trials]
    return seen, attrs, trials, [trial.number for trial in study.best_trials]


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_gives_the_same_trials_over_a_restart_and_a_restore(path, tmp_path, name):
    memory = optuna.storages.InMemoryStorage()
    with replaydb.optuna.Storage(path, in_process=True) as storage:
        assert comparable(*go_on(storage, name, 0)) == comparable(*go_on(memory, name, 0))
    with replaydb.optuna.Storage(path, in_process=True) as storage:
        assert comparable(*go_on(storage, name, 1)) == comparable(*go_on(memory, name, 1))
        storage.store.backup(tmp_path / "backup.duckdb")
        go_on(storage, name, 2, trials=1)
        storage.store.restore(tmp_path / "backup.duckdb")
        assert comparable(*go_on(storage, name, 3)) == comparable(*go_on(memory, name, 3))


def test_attributes_keep_their_types_and_are_plain_in_sql(storage):
    study = optuna.create_study(storage=storage, study_name="s")
    trial = study.ask()
    for value in [*ATTRS, (1, 2), [1, 2], {"acc": np.float32(0.5), 3: (Act.RELU,)}]:
        study.set_user_attr("a", value), trial.set_user_attr("a", value)
        study.add_trial(create_trial(value=0, user_attrs={"a": value}))
        found = [study.user_attrs, storage.get_trial_user_attrs(trial._trial_id), study.trials[-1].user_attrs]
        assert repr(found) == repr([{"a": value}] * 3)
    assert storage.get_study_system_attrs(study._study_id) == study.trials[0].system_attrs == {}
    shown = storage.store.sql("SELECT user_attrs FROM s WHERE number = 0")[0].to_pylist()
    assert shown == ['{"a":{"acc":0.5,"3":["relu"]}}']


def test_a_point_is_enqueued_as_often_as_in_memory_and_arrives_as_it_was_given(storage):
    def run(storage):
        study, seen = optuna.create_study(storage=storage, sampler=samplers.RandomSampler(0)), []
        distributions = {"n": optuna.distributions.IntDistribution(0, 9)}
        study.add_trial(create_trial(value=0.0, params={"n": np.int8(1)}, distributions=distributions))
        study.enqueue_trial({"n": np.int8(1)}, skip_if_exists=True)
        for name, values in CHOICES.items():
            for value in values * 2:
                study.enqueue_trial({name: value}, skip_if_exists=True)
        for waiting in study.trials[1:]:
            (name,) = waiting.system_attrs["fixed_params"]
            seen.append(study.ask().suggest_categorical(name, CHOICES[name]))
        return repr(seen), described(study)[3]

    for ours, theirs in zip(run(storage), run(None), strict=True):
        assert ours == theirs


def test_what_would_come_back_changed_is_refused(storage):
    class Text(str):
        pass

    trial = optuna.create_study(storage=storage).ask()
    loop = []
    loop.append(loop)
    for value in (Text("a"), np.ma.array([1], mask=True), np.datetime64("2024"), range(3), loop):
        with pytest.raises(replaydb.InvalidType, match="'a' cannot be stored"):
            trial.set_user_attr("a", value)
    with pytest.raises(replaydb.InvalidType, match=r"\(1,\) and \[1\] would be the same"):
        trial.suggest_categorical("c", [(1,), [1]])


def test_another_process_gets_its_own_enum_or_else_the_plain_value(storage, shared_path):
    study = optuna.create_study(storage=storage, study_name="s")
    study.optimize(lambda trial: len(trial.suggest_categorical("act", [Act.RELU])), n_trials=1)
    code = """
        import enum, optuna
        for _ in range(2):
            print(optuna.load_study(study_name="s", storage=replaydb.optuna.Storage(sys.argv[1])).best_params)
            Act = enum.StrEnum("Act", "RELU TANH")
    """
    assert run_python(code, shared_path).splitlines() == ["{'act': 'relu'}", "{'act': <Act.RELU: 'relu'>}"]


def test_an_enum_is_never_given_as_the_text_that_earlier_trials_have(storage):
    study = optuna.create_study(storage=storage, sampler=samplers.TPESampler(n_startup_trials=2, multivariate=True))
    study.optimize(lambda trial: len(trial.suggest_categorical("act", ["relu", "tanh"])), n_trials=3)
    study.optimize(lambda trial: Act(trial.suggest_categorical("act", ["relu", "tanh"])) is Act.RELU, n_trials=1)
    study = optuna.load_study(storage=storage, study_name=study.study_name, sampler=study.sampler)
    with pytest.raises(replaydb.InvalidType, match="convert the result"):
        study.optimize(lambda trial: len(trial.suggest_categorical("act", list(Act))), n_trials=1)


# Genetic samplers' parents


def evolve(storage, trials, seed=0, offset=0.0):
    sampler = samplers.NSGAIISampler(population_size=2, seed=seed)
    study = optuna.create_study(storage=storage, study_name="s", sampler=sampler, load_if_exists=True)
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1) + offset + trial.number, n_trials=trials)
    return study


def parents(study):
    generation = study.trials[-1].system_attrs["NSGAIISampler:generation"]
    return [trial.number for trial in study.sampler.get_parent_population(study, generation)]


@pytest.mark.parametrize("how", ["import", "copy"])
def test_parents_and_notes_come_along_from_a_storage_with_other_ids(storage, tmp_path, how):
    source = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "s.log")))
    optuna.create_study(storage=source, study_name="other").optimize(lambda trial: 0, n_trials=3)
    original = evolve(source, 7)
    source.set_study_system_attr(original._study_id, f"dashboard:{original.trials[1]._trial_id}:note_ver", "1")
    if how == "import":
        storage.store.import_file(tmp_path / "s.log", study="s")
        study = evolve(storage, 0)
        assert f"dashboard:{study.trials[1]._trial_id}:note_ver" in storage.get_study_system_attrs(study._study_id)
    else:
        optuna.copy_study(from_study_name="s", from_storage=source, to_storage=storage)
    ours, theirs = evolve(storage, 4, seed=1), evolve(source, 4, seed=1)
    assert parents(ours) == parents(theirs) == [0, 1]
    assert ours.trials[-1].state == TrialState.COMPLETE


def test_the_best_of_a_long_copied_study_is_still_a_parent(storage):
    study = evolve(storage, 0)
    distributions = {"x": optuna.distributions.FloatDistribution(0, 1)}
    storage.set_study_system_attr(study._study_id, "NSGAIISampler:parent:1", [1, 2])
    for generation in (0, 0, 600):
        attrs = {"NSGAIISampler:generation": generation}
        study.add_trial(
            create_trial(value=generation, params={"x": 0.5}, distributions=distributions, system_attrs=attrs)
        )
    for generation in range(1, 601):
        storage.set_study_system_attr(study._study_id, f"NSGAIISampler:parent:{generation}", [1, 2])
    assert parents(study) == [0, 1]


@pytest.mark.parametrize("lengths", [(7, 3), (1, 7)])
def test_a_merge_keeps_the_best_of_each_store_among_the_parents(tmp_path, lengths):
    paths = [tmp_path / "a.duckdb", tmp_path / "b.duckdb"]
    for path, trials in zip(paths, lengths, strict=True):
        with replaydb.optuna.Storage(path, in_process=True) as storage:
            study = evolve(storage, trials, offset=0.0)
            storage.set_study_system_attr(study._study_id, f"dashboard:{study.trials[0]._trial_id}:note_ver", path.stem)
            study.set_user_attr("shape", [1] if path == paths[0] else (2,))
            study.add_trial(create_trial(state=TrialState.FAIL, system_attrs={"failed_trial": 0, "retry_history": [0]}))
    replaydb.merge(tmp_path / "both.duckdb", paths)
    with replaydb.optuna.Storage(tmp_path / "both.duckdb", in_process=True) as storage:
        study, second = evolve(storage, 4), lengths[0] + 1
        assert parents(study) == [0, second] and study.user_attrs == {"shape": [1]}
        assert (
            storage.get_study_system_attrs(study._study_id)[f"dashboard:{study.trials[second]._trial_id}:note_ver"]
            == "b"
        )
        assert study.trials[sum(lengths) + 1].system_attrs == {"failed_trial": second, "retry_history": [second]}


# Samplers that visit every point


def exhaustive(storage, kind):
    grid = samplers.GridSampler({"width": [1, 2], "lr": [1, 2, 3]})
    sampler = grid if kind == "grid" else samplers.BruteForceSampler(seed=0)
    return optuna.create_study(storage=storage, study_name="s", sampler=sampler, load_if_exists=True)


def visit(study, when=lambda trial: None, **options):
    def objective(trial):
        for name, high in (("width", 2), ("lr", 3)):
            when(trial)
            trial.suggest_int(name, 1, high)
        when(trial)
        return 0

    study.optimize(objective, **{"n_trials": 20} | options)
    return sorted(tuple(trial.params.values()) for trial in study.get_trials(states=[TrialState.COMPLETE]))


def die_in(storage, shared_path, kind, fatal):
    def when(trial):
        if fatal(trial.params):
            worker.store.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            visit(exhaustive(worker := replaydb.optuna.Storage(shared_path), kind), when)
        finally:
            os._exit(0)
    killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
    eventually(lambda: not exhaustive(storage, kind).get_trials(states=[TrialState.RUNNING]), 10)
    return killed


POINTS = [(width, lr) for width in (1, 2) for lr in (1, 2, 3)]


@pytest.mark.parametrize("kind", ["grid", "brute force"])
def test_every_point_is_visited_wherever_workers_were_killed(storage, shared_path, kind):
    for suggested in (0, 1, 2):
        assert die_in(storage, shared_path, kind, lambda params, suggested=suggested: len(params) == suggested)
    assert visit(exhaustive(storage, kind)) == POINTS


@pytest.mark.parametrize("kind", ["grid", "brute force"])
def test_a_point_that_kills_three_workers_is_given_up(storage, shared_path, kind):
    deaths = 0
    while deaths < 5 and die_in(storage, shared_path, kind, lambda params: params == {"width": 2, "lr": 3}):
        deaths += 1
    assert (deaths, set(visit(exhaustive(storage, kind), n_trials=0))) == (3, set(POINTS[:-1]))


def test_every_point_is_visited_after_a_backup_between_two_suggestions(storage, tmp_path):
    visit(
        exhaustive(storage, "brute force"),
        lambda trial: len(trial.params) == 1 and storage.store.backup(tmp_path / "backup.duckdb"),
        n_trials=1,
    )
    storage.store.restore(tmp_path / "backup.duckdb")
    assert visit(exhaustive(storage, "brute force")) == POINTS

"""A study gives what it gives in Optuna's memory."""

import copy
import math
import pickle
import random
import time
from datetime import datetime

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

import replaydb
from optuna_storage.objectives import described, seeded, two_objectives
from support import run_python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::optuna.exceptions.ExperimentalWarning")


def test_a_seeded_sampler_and_a_pruner_give_the_same_trials(storage):
    ours, theirs = seeded(storage), seeded(None)
    assert described(ours) == described(theirs)
    assert {trial.state for trial in ours.trials} == set(TrialState) - {TrialState.RUNNING}
    assert ours.best_trial.number == theirs.best_trial.number


def test_several_objectives_give_the_same_front(storage):
    def run(storage):
        sampler = optuna.samplers.NSGAIISampler(population_size=6, seed=1)
        study = optuna.create_study(storage=storage, directions=["minimize", "maximize"], sampler=sampler)
        study.optimize(two_objectives, n_trials=25)
        return described(study)[3], [trial.number for trial in study.best_trials]

    assert run(storage) == run(None)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"sampler": optuna.samplers.GridSampler({"x": [0.0, 0.5, 1.0], "c": [None, "a"]}, seed=0)},
        lambda: {"sampler": optuna.samplers.RandomSampler(0), "pruner": optuna.pruners.HyperbandPruner(1, 4, 2)},
    ],
    ids=["grid", "hyperband"],
)
def test_those_who_keep_their_state_in_attributes_work(storage, options):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1) + (trial.suggest_categorical("c", [None, "a"]) is None)
        for step in range(4):
            trial.report(x, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return x

    def run(storage):
        study = optuna.create_study(storage=storage, study_name="s", **options())
        study.optimize(objective, n_trials=15)
        return described(study)

    assert run(storage) == run(None)


def test_a_study_is_copied_in_and_out_exactly(storage):
    original, back = seeded(None, direction="maximize", trials=12), optuna.storages.InMemoryStorage()
    original.ask()
    optuna.copy_study(from_study_name="s", from_storage=original._storage, to_storage=storage)
    optuna.copy_study(from_study_name="s", from_storage=storage, to_storage=back)
    for copied in (storage, back):
        assert described(optuna.load_study(study_name="s", storage=copied), times=True) == described(
            original, times=True
        )


def test_tuples_and_numpy_values_may_be_choices(storage):
    def objective(trial):
        trial.set_user_attr("curve", np.arange(2, dtype=np.float32))
        return sum(trial.suggest_categorical("layers", [(8,), (8, 8)])) + trial.suggest_categorical("n", np.arange(3))

    study = optuna.create_study(storage=storage, sampler=optuna.samplers.TPESampler(n_startup_trials=2, seed=0))
    study.enqueue_trial({"layers": (8, 8), "n": np.int64(2)})
    study.optimize(objective, n_trials=6)
    first = study.trials[0]
    assert (first.params, first.value, first.user_attrs["curve"].tolist()) == ({"layers": (8, 8), "n": 2}, 18, [0, 1])


def test_the_best_of_equal_trials_is_the_first_to_finish_even_after_a_restart(path):
    with replaydb.optuna.Storage(path, in_process=True) as storage:
        study = optuna.create_study(storage=storage, study_name="s")
        first, second = study.ask(), study.ask()
        study.tell(second, 1.0), study.tell(first, 1.0)
        assert study.best_trial.number == 1
    with replaydb.optuna.Storage(path, in_process=True, readonly=True) as storage:
        study = optuna.load_study(storage=storage, study_name="s")
        assert study.best_trial.number == 1
        with pytest.raises(replaydb.AccessDenied):
            study.ask()


def test_what_cannot_be_stored_is_refused_and_the_trial_goes_on(storage):
    study = optuna.create_study(storage=storage, study_name="s")
    trial = study.ask()
    with pytest.raises(replaydb.InvalidType, match="'model' cannot be stored as JSON: it holds a"):
        trial.set_user_attr("model", object())
    with pytest.raises(replaydb.InvalidType, match="'file' cannot be stored"):
        trial.set_user_attr("file", "\udcff")
    with pytest.raises(replaydb.InvalidType, match="parameter 'f' cannot be stored"):
        trial.suggest_categorical("f", [len, abs])
    with pytest.raises(replaydb.InvalidInput, match="NUL"):
        trial.suggest_float("a\0", 0, 1)
    with pytest.raises(replaydb.InvalidInput, match="step"):
        trial.report(1.0, 2**63)
    x = trial.suggest_float("x", 0, 1)
    study.tell(trial, 1.0)
    assert storage.store.sql("SELECT x, user_attrs FROM s").to_pylist() == [{"x": x, "user_attrs": "{}"}]


def test_a_parameter_cannot_change_its_kind_in_the_middle_of_a_run(storage):
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler())
    with pytest.raises(ValueError, match="different log configuration"):
        study.optimize(lambda trial: trial.suggest_float("x", 1, 2 + trial.number // 2, log=trial.number == 4), 9)
    assert [len(trial.params) for trial in study.trials] == [1, 1, 1, 1, 0]


def test_a_study_and_another_collection_cannot_share_a_name(storage):
    db = storage.store
    db.search("taken"), optuna.create_study(storage=storage, study_name="s")
    with pytest.raises(replaydb.InvalidInput, match="is a search, not an Optuna study"):
        optuna.create_study(storage=storage, study_name="taken", load_if_exists=True)
    for opener in (db.buffer, db.search, db.__getitem__):
        with pytest.raises(replaydb.InvalidInput, match="is an Optuna study"):
            opener("s")
    assert list(db) == ["taken", "s"] and optuna.get_all_study_names(storage) == ["s"]


def test_a_worker_never_takes_a_new_study_for_the_one_that_was_dropped(storage):
    old = optuna.create_study(storage=storage, study_name="s")
    trial = old.ask()
    assert len(old.trials) == 1
    storage.store.drop("s")
    new = optuna.create_study(storage=storage, study_name="s")
    new.ask()
    for use in (old.ask, old.get_trials, lambda: old.tell(trial, 1.0), lambda: trial.report(1.0, 0)):
        with pytest.raises(KeyError, match="deleted"):
            use()
    assert [(t.state, t.intermediate_values) for t in new.trials] == [(TrialState.RUNNING, {})]


def test_a_copy_of_a_study_carries_no_trials_and_shares_the_store(storage):
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler())
    empty = len(pickle.dumps(storage))
    for twin in (pickle.loads(pickle.dumps(study)), copy.deepcopy(study)):
        twin.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=2)
    assert len(study.trials) == 4 and len(pickle.dumps(storage)) == empty


def test_trials_that_have_left_the_owners_memory_are_read_from_the_tables(storage):
    study = optuna.create_study(storage=storage, study_name="s")
    behind = optuna.load_study(storage=replaydb.optuna.Storage(storage.store), study_name="s")
    running = study.ask()
    assert len(behind.trials) == 1
    running.report(math.inf, 7)
    for n in range(24):
        study.add_trial(create_trial(value=n, user_attrs={"log": str(n % 10) * 400_000}, intermediate_values={n: n}))
    fresh = optuna.load_study(storage=replaydb.optuna.Storage(storage.store), study_name="s")
    for reader in (behind, fresh):
        trials = reader.get_trials(deepcopy=False)
        assert [t.intermediate_values for t in trials] == [{7: math.inf}, *({n: n} for n in range(24))]
        assert [t.user_attrs["log"][-1] for t in trials[1:]] == [str(n % 10) for n in range(24)]
    assert storage.get_trial(trials[1]._trial_id) == trials[1] == study.best_trial
    with pytest.raises(optuna.exceptions.UpdateFinishedTrialError):
        storage.set_trial_user_attr(trials[1]._trial_id, "late", 1)


@pytest.mark.slow
def test_readers_of_any_states_agree_with_memory_through_random_changes(path, monkeypatch):
    monkeypatch.setattr("replaydb._features.studies.engine.trials._RECENT_BYTES", 600)
    monkeypatch.setattr("replaydb._features.studies.engine.trials._PAGE_BYTES", 900)
    rng, states = random.Random(0), list(TrialState)
    with replaydb.open(path, in_process=True) as db:
        ours, *readers = (replaydb.optuna.Storage(db) for _ in range(4))
        studies = [optuna.create_study(storage=storage, study_name="s") for storage in (ours, None)]
        for step in range(300):
            unfinished = studies[1].get_trials(False, [TrialState.RUNNING, TrialState.WAITING])
            move, state = rng.choice(["ask", "enqueue", "report", "set", "set"]), rng.choice(states)
            number = rng.choice(unfinished).number if unfinished else None
            for study in studies:
                storage = study._storage
                if number is None or move == "ask":
                    study.ask()
                elif move == "enqueue":
                    study.enqueue_trial({})
                elif move == "report":
                    trial = storage.get_trial_id_from_study_id_trial_number(study._study_id, number)
                    storage.set_trial_intermediate_value(trial, step % 3, step)
                else:
                    trial = storage.get_trial_id_from_study_id_trial_number(study._study_id, number)
                    storage.set_trial_state_values(trial, state, [step] if state == TrialState.COMPLETE else None)
                    if study is studies[1]:  # it would not look again at a trial that waits for a second time
                        storage._prev_waiting_trial_number[study._study_id] = 0
            if step % 7 == 0:
                wanted = rng.choice([None, (TrialState.COMPLETE,), (TrialState.WAITING,), rng.sample(states, 2)])
                found = rng.choice(readers).get_all_trials(studies[0]._study_id, states=wanted)
                assert [(t.number, t.state, t.values, t.intermediate_values) for t in found] == [
                    (t.number, t.state, t.values, t.intermediate_values) for t in studies[1].get_trials(states=wanted)
                ]
        assert db.check() == []


def test_times_are_local_in_optuna_and_utc_in_sql(storage, monkeypatch):
    study = optuna.create_study(storage=storage, study_name="s")
    trial = create_trial(value=1.0)
    trial.datetime_start = trial.datetime_complete = noon = datetime(2024, 7, 1, 12, 0, 0, 999_999)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "XYZ-5:45")
        time.tzset()
        study.add_trial(trial)
        local = study.trials[0].datetime_start
    time.tzset()
    assert local == noon
    assert storage.store.sql("SELECT started FROM s")[0].to_pylist() == [noon.replace(hour=6, minute=15)]


def test_an_added_trial_may_give_a_parameter_another_type(storage):
    study = optuna.create_study(storage=storage, study_name="s")
    study.add_trial(create_trial(value=0, params={"x": 0.5}, distributions={"x": FloatDistribution(0, 1)}))
    study.add_trial(create_trial(value=0, params={"x": "a"}, distributions={"x": CategoricalDistribution(["a"])}))
    assert [trial.params["x"] for trial in study.trials] == [0.5, "a"]
    assert storage.store.sql("SELECT x FROM s")[0].to_pylist() == ["0.5", "a"]


def test_a_pruned_evaluation_is_no_failure_and_a_point_is_paid_for_once(storage):
    search, paid = storage.store.search("points", goal="min"), []

    def objective(trial):
        def train(params):
            paid.append(params["n"])
            if params["n"] == 0:
                raise optuna.TrialPruned
            return params["n"]

        return search.evaluate({"n": trial.suggest_int("n", 0, 1)}, train)

    study = optuna.create_study(storage=storage)
    for n in (0, 1, 1, 0):
        study.enqueue_trial({"n": n})
    study.optimize(objective, n_trials=4)
    assert paid == [0, 1, 0]
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE", "COMPLETE", "PRUNED"]
    statuses = storage.store.sql("SELECT status FROM meta.attempts ORDER BY finished")[0].to_pylist()
    assert statuses == ["released", "done", "released"]


def test_without_optuna_the_error_says_how_to_install_it():
    code = """
        sys.modules["optuna"] = None
        try:
            replaydb.optuna
        except replaydb.Error as error:
            print(error, hasattr(replaydb, "other"))
    """
    assert run_python(code).endswith("pip install 'replaydb[optuna]' False\n")

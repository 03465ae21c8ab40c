"""Studies that processes and threads share, and what a death does to them."""

import multiprocessing
import os
import random
import signal
import time
from collections import Counter

import optuna
import pytest
from optuna.trial import TrialState

import replaydb
from replaydb._features.studies import messages as study_messages
from replaydb._features.studies.trial_references import TRIAL_IDS_PER_STUDY
from served import Served
from support import eventually, freeze, kill, owner_pid

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")]


@pytest.fixture
def fork():
    """Starts workers that need not import Optuna again, and ends them with the test."""
    started = []

    def start(work, *args, **options):
        started.append(multiprocessing.get_context("fork").Process(target=work, args=args, kwargs=options))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def joined(where, **options):
    storage, sampler = replaydb.optuna.Storage(where, **options), optuna.samplers.RandomSampler()
    return optuna.create_study(storage=storage, study_name="s", sampler=sampler, load_if_exists=True)


def ended(process):
    process.join(60)
    return process.exitcode


def states(study):
    return [trial.state.name for trial in study.trials]


def die(trial):
    trial.suggest_float("x", 0, 1), trial.suggest_categorical("c", [None, "a", (1, 2)])
    trial.set_user_attr("note", 1), trial.report(0.5, 0)
    os.kill(os.getpid(), signal.SIGKILL)


def test_processes_and_threads_share_the_numbers_and_run_an_enqueued_trial_once(storage, shared_path, fork):
    def objective(trial):
        trial.set_user_attr("pid", os.getpid())
        return trial.suggest_int("n", -1000, 1000) if "queued" in trial.user_attrs else -1

    def work():
        joined(shared_path).optimize(objective, n_trials=30, n_jobs=3)

    study = joined(storage.store)
    for n in range(60):
        study.enqueue_trial({"n": n}, user_attrs={"queued": True})
    assert [ended(worker) for worker in [fork(work) for _ in range(4)]] == [0] * 4
    assert [(trial.number, trial.value) for trial in study.trials] == [(n, n if n < 60 else -1) for n in range(120)]
    assert list(Counter(trial.user_attrs["pid"] for trial in study.trials).values()) == [30] * 4


def test_workers_that_start_together_make_one_study(storage, shared_path, fork):
    workers = [fork(lambda: joined(shared_path).ask()) for _ in range(4)]
    assert [ended(worker) for worker in workers] == [0] * 4
    assert [len(joined(storage.store).trials), list(storage.store)] == [4, ["s"]]


def test_a_killed_workers_trial_fails_and_keeps_what_it_had(storage, shared_path, fork):
    study = joined(storage.store)
    assert ended(fork(lambda: joined(shared_path).optimize(die))) == -signal.SIGKILL
    eventually(lambda: states(study) == ["FAIL"], 5)
    (trial,) = study.trials
    assert (list(trial.params), trial.user_attrs, trial.intermediate_values) == (["x", "c"], {"note": 1}, {0: 0.5})
    assert trial.system_attrs == {"fail_reason": "The worker died."} and trial.duration is not None


def test_parameters_that_were_sent_with_no_wait_outlive_the_worker(storage, shared_path, fork):
    def objective(trial):
        total = sum(trial.suggest_float(f"x{n}", 0, 1) for n in range(300))
        return total if trial.number < 2 else os.kill(os.getpid(), signal.SIGKILL)

    study = joined(storage.store)
    ended(fork(lambda: joined(shared_path).optimize(objective)))
    eventually(lambda: states(study) == ["COMPLETE", "COMPLETE", "FAIL"], 5)
    assert [len(trial.params) for trial in study.trials] == [300] * 3
    assert study.trials[1].value == sum(study.trials[1].params.values())


def test_a_storage_behind_a_wrapper_behaves_the_same(storage, shared_path, fork):
    class Wrapped(replaydb.optuna.Storage):
        def get_all_trials(self, *args, **options):
            return super().get_all_trials(*args, **options)

    study = joined(storage.store)
    study.enqueue_trial({"x": 0.25})
    ended(fork(lambda: optuna.load_study(study_name="s", storage=Wrapped(shared_path)).optimize(die)))
    eventually(lambda: states(study) == ["FAIL"], 5)
    assert study.trials[0].params["x"] == 0.25


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_its_parameters_are_tried_again_as_often_as_was_asked(storage, shared_path, fork):
    study = joined(storage.store)
    for expected in (["FAIL", "WAITING"], ["FAIL", "FAIL", "WAITING"], ["FAIL"] * 3):
        ended(fork(lambda: joined(shared_path, retries=2).optimize(die)))
        eventually(lambda expected=expected: states(study) == expected, 5)
    first, second, third = study.trials
    assert first.params == second.params == third.params
    retries = optuna.storages.RetryHeartbeatStaleTrialCallback
    assert (retries.retried_trial_number(third), retries.retry_history(third)) == (0, [0, 1])


@pytest.mark.parametrize("killed", [False, True])
def test_an_asked_trial_outlives_its_process_unless_told_not_to(storage, shared_path, fork, killed):
    def ask(**options):
        study = joined(shared_path, **options)
        study.ask().suggest_float("x", 0, 1)
        if killed:
            os.kill(os.getpid(), signal.SIGKILL)

    study = joined(storage.store)
    study.enqueue_trial({"x": 0.25})
    ended(fork(ask)), ended(fork(ask)), ended(fork(ask, fail_asked=True))
    eventually(lambda: states(study) == ["RUNNING", "RUNNING", "FAIL"], 5)
    study.tell(0, 1.0), study.tell(1, 2.0)
    assert (study.best_value, study.best_params) == (1.0, {"x": 0.25})


def test_a_trial_asked_for_inside_an_objective_is_not_the_workers(storage, shared_path, fork):
    ended(fork(lambda: joined(shared_path).optimize(lambda trial: trial.study.ask() and die(trial))))
    eventually(lambda: states(joined(storage.store)) == ["FAIL", "RUNNING"], 5)


def test_a_remote_workers_trial_fails_when_its_lease_runs_out(tmp_path, fork):
    with Served(tmp_path, "--lease", 2, tls=False) as server:
        study = joined(server.url, token=server.token)
        worker = fork(lambda: joined(server.url, token=server.token).optimize(lambda trial: time.sleep(60)))
        eventually(lambda: states(study) == ["RUNNING"])
        time.sleep(2.5)
        assert states(study) == ["RUNNING"]
        freeze(worker.pid)
        eventually(lambda: states(study) == ["FAIL"], 10)
        study._storage.close()


def test_a_request_that_the_next_owner_gets_again_counts_once(db, path):
    study, connection = joined(db), db._connection
    trial = study._study_id * TRIAL_IDS_PER_STUDY
    requests = [
        study_messages.CreateTrial(study._study_id, 1, study_messages.Trial(0, "WAITING")),
        study_messages.SetTrialState(trial, 2, "RUNNING", None, 0),
        study_messages.CreateTrial(study._study_id, 3, study_messages.Trial(0, "COMPLETE", [1.0], 0, 0)),
        study_messages.StartTrial(study._study_id, 4, 0, take_waiting=True),
        study_messages.SetTrialState(trial + 2, 5, "COMPLETE", [2.0], 0),
    ]
    for request in requests:
        answer = connection.call(request)
        assert connection.call(request) == answer
        if request.token >= 3:
            kill(owner_pid(path))
            assert connection.call(request) == answer
    assert states(study) == ["RUNNING", "COMPLETE", "COMPLETE"]


def test_twenty_random_kills_lose_no_finished_trial_and_leave_none_running(path, tmp_path, fork):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.report(x, 0)
        time.sleep(x / 20)
        return x + trial.suggest_int("n", 0, 9)

    def work():
        with (tmp_path / f"told-{os.getpid()}").open("w", buffering=1) as told:
            note = lambda study, trial: told.write(f"{trial.number} {trial.value!r}\n")  # noqa: E731
            joined(path, retries=1).optimize(objective, callbacks=[note])

    def told():
        return [line.split() for file in tmp_path.glob("told-*") for line in file.read_text().splitlines()]

    rng, workers = random.Random(0), [fork(work) for _ in range(4)]
    for kills in range(20):
        enough = len(told()) + rng.randint(1, 8)
        eventually(lambda enough=enough: len(told()) >= enough, 60)
        time.sleep(rng.random() / 20)
        assert all(worker.is_alive() for worker in workers)
        victims = range(4) if kills == 19 else [rng.randrange(4)]
        kill(*(workers[n].pid for n in victims), *[owner_pid(path)] * (kills % 5 == 4))
        for n in victims if kills < 19 else ():
            workers[n] = fork(work)
    with replaydb.optuna.Storage(path) as storage:
        trials = optuna.load_study(study_name="s", storage=storage).trials
        assert storage.store.check() == []
    assert [trial.number for trial in trials] == list(range(len(trials)))
    assert len({number for number, _ in told()}) == len(told())
    assert [(trials[int(n)].state, trials[int(n)].value) for n, _ in told()] == [
        (TrialState.COMPLETE, float(value)) for _, value in told()
    ]
    for trial in trials:
        if trial.state == TrialState.COMPLETE:
            x = trial.params["x"]
            assert (trial.value, trial.intermediate_values) == (x + trial.params["n"], {0: x})
    counts = Counter(trial.state for trial in trials)
    assert not counts[TrialState.RUNNING] and 10 <= counts[TrialState.FAIL] <= 23

import json
import math

import numpy as np
import pytest

from replaydb._core.actions import canonical
from replaydb._core.errors import InvalidInput
from replaydb._files.formats import open_source
from replaydb._files.trials.records import TrialRecords
from support import shared_data


def records(path, **options):
    with open_source(path) as source:
        trials = TrialRecords(source, **options)
        batches = list(trials)
    for batch in batches:
        assert list(batch.fields.columns) == [column.path for column in trials.field_columns]
    actions = [action for batch in batches for action in batch.actions]
    return actions, np.concatenate([batch.scores for batch in batches]), trials, batches


TABLE = 'p_lr,p_act,"a,b",p_*,Valid PPL\n0.1,relu,007,1,2.5\n0.2,,010,2,\n'


@pytest.mark.parametrize(
    ("pattern", "actions"),
    [
        ("p_lr", [0.1, 0.2]),
        (" P_LR", [0.1, 0.2]),
        ("a,b", ["007", "010"]),
        ("p_*", [1, 2]),
        ("p_l*", [{"p_lr": 0.1}, {"p_lr": 0.2}]),
        ("p_lr, P_A*", [{"p_lr": 0.1, "p_act": "relu"}, {"p_lr": 0.2}]),
        ("*[rL]", [{"p_lr": 0.1}, {"p_lr": 0.2}]),
    ],
)
def test_patterns(save, pattern, actions):
    found, scores, _, _ = records(save(TABLE), action=pattern, score="valid ppl")
    assert found == actions
    assert scores[0] == 2.5 and math.isnan(scores[1])


def test_a_row_without_an_action_is_skipped_with_a_note(save):
    actions, _, trials, _ = records(save(TABLE), action="p_act", score="Valid PPL")
    assert (actions, trials.skipped) == (["relu"], 1)
    assert trials.notes == ["skipped 1 trial without an action, starting at line 3"]


def test_json_actions_keep_their_structure(save):
    configs = [{"ops": ["conv", "pool"], "k": 1, "opt": {"betas": [0.9, 0.99]}}, {"ops": [], "k": "1"}]
    path = save("\n".join(json.dumps({"config": config, "s": 1}) for config in configs), "a.jsonl")
    assert records(path, action="config", score="s")[0] == configs
    assert records(path, action="config.k", score="s")[0] == [1, "1"]


@pytest.mark.parametrize(
    ("content", "name", "options", "message"),
    [
        ("a,s\nx,1.5\n\ny,#DIV/0!\n", "a.csv", {}, "line 4 has '#DIV/0!'"),
        ("a;s\nx;1,5\ny;oops\n", "a.csv", {}, "line 3 has 'oops'"),
        ('{"a": 1, "s": 1}\n{"a": 2, "s": "0,5"}', "a.jsonl", {}, "line 2 has '0,5'"),
        ('{"a": 1, "s": [1, 2]}', "a.jsonl", {}, r"line 1 has \[1, 2\]"),
        ("a,s\nx,1\n", "a.csv", {"action": "b*"}, "no column matches 'b\\*'; the columns are 'a', 's'"),
        ("a,s\nx,1\n", "a.csv", {"action": "s"}, "both the action and the score"),
        ("a,s\nx,1\n", "a.csv", {"score": None}, "needs --action and --score"),
        ("value,params_x,state\n1,1,COMPLETE\n1,2,DONE\n", "a.csv", {}, "line 3 has the state 'DONE'"),
    ],
)
def test_refusals_name_the_cause(save, content, name, options, message):
    with pytest.raises(InvalidInput, match=message):
        records(save(content, name), **{"action": "a", "score": "s", **options})


@pytest.fixture
def optuna():
    module = pytest.importorskip("optuna")
    pytest.importorskip("pandas")
    module.logging.set_verbosity(module.logging.ERROR)
    return module


@pytest.mark.parametrize("style", [{}, {"index": False, "sep": ";", "decimal": ",", "encoding": "utf-16"}])
def test_a_real_optuna_study(tmp_path, optuna, style):
    def objective(trial):
        x = trial.suggest_float("x", -1, 1)
        trial.suggest_categorical("features", ["sqrt", "007", 2, True])
        if trial.suggest_categorical("deep", [True, False]):
            trial.suggest_int("num_layers", 1, 5)
            trial.suggest_categorical("bias", [True, False])
        if trial.number % 7 == 2:
            raise ArithmeticError
        if trial.number % 7 == 3:
            trial.report(-100.0, step=0)
            raise optuna.TrialPruned
        return x * x

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(objective, n_trials=30, catch=ArithmeticError)
    study.ask().suggest_float("x", -1, 1)
    study.enqueue_trial({"x": 0})
    study.trials_dataframe().to_csv(tmp_path / "study.csv", **style)

    actions, scores, trials, (batch,) = records(tmp_path / "study.csv")
    expected = [trial.params for trial in study.trials[:30]]
    assert list(map(canonical, actions)) == list(map(canonical, expected))
    assert (actions[np.nanargmin(scores)], np.nanmin(scores)) == (study.best_params, study.best_value)
    assert np.isnan(scores).tolist() == [number % 7 in (2, 3) for number in range(30)]
    assert batch.fields.columns["last_value",][batch.fields.has(("last_value",))].tolist() == [-100] * 4
    assert trials.notes[-1] == "skipped 2 trials still running or waiting, starting at line 32"


def test_a_study_with_several_objectives_needs_a_score(tmp_path, optuna):
    study = optuna.create_study(directions=["minimize", "maximize"])
    study.optimize(lambda trial: (trial.suggest_float("x", 0, 1), 7), n_trials=2)
    study.trials_dataframe().to_csv(tmp_path / "study.csv")
    with pytest.raises(InvalidInput, match="'values_0', 'values_1' with --score"):
        records(tmp_path / "study.csv")
    assert records(tmp_path / "study.csv", score="values_1")[1].tolist() == [7, 7]


def test_nas_bench_macro():
    path = shared_data("nas/nas-bench-macro_cifar10.json")
    actions, scores, _, batches = records(path, action="key", score="mean_acc")
    assert len(set(actions)) == 6561 and sum(action.startswith("0") for action in actions) == 2187
    assert scores.max() == pytest.approx(93.126663)
    assert {actions[row] for row in np.flatnonzero(scores == scores.max())} == {"22212220", "22212202"}
    assert batches[0].fields.columns["test_acc",].shape[1:] == (3,)


def test_hiplot_sweep():
    actions, scores, _, _ = records(shared_data("imports/hiplot_sweep_ml1.csv"), action="uid", score="valid ppl")
    assert (len(actions), actions[0]) == (6968, "19751736_1")
    assert (np.nanmin(scores), (scores == 1.15).sum()) == (1.15, 6)


def test_ray_results():
    path = shared_data("imports/ray_results_distiller.csv")
    actions, _, trials, _ = records(path, action="intermediate_*,kd_loss_type", score="best_accuracy")
    assert (len(actions), len(actions[0])) == (30, 3)
    assert [column.name for column in trials.field_columns] == ["column_1"]


def test_expert_pendulum(load):
    table = load(shared_data("imports/sb_expert_pendulum.npz"))
    assert (len(table.values["obs"]), sum(table.values["episode_starts"])) == (20_000, 100)
    rewards, returns = (np.reshape(table.values[name], (100, 200)) for name in ("rewards", "episode_returns"))
    assert np.allclose(returns, rewards.sum(axis=1, keepdims=True), rtol=1e-4)

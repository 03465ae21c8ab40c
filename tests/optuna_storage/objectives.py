"""Objectives that use much of Optuna, and a way to compare their trials."""

import math

import optuna

ODD_CHOICES = [None, math.nan, math.inf, -math.inf, True, 2, 2.5, "2", "é'\""]


def varied(trial):
    x = trial.suggest_float("x", -5, 5)
    if trial.suggest_categorical("kind", ["tree", "net"]) == "tree":
        x += trial.suggest_int("depth", 1, 64, log=True) / 64
    else:
        x += trial.suggest_float("lr", 1e-5, 1, log=True) + trial.suggest_float("drop", 0, 0.9, step=0.1)
    trial.suggest_categorical("odd", ODD_CHOICES)
    trial.set_user_attr("note", {"x": x, "none": None, "list": [math.inf, "a"]})
    for step in range(4):
        trial.report(math.nan if trial.number == 9 else x * x + 1 / (1 + step), step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return math.nan if trial.number == 4 else x * x


def two_objectives(trial):
    x, y = trial.suggest_float("x", 0, 1), trial.suggest_int("y", 0, 5)
    return x + y, x * y


def seeded(storage, name="s", trials=30, **options):
    sampler, pruner = optuna.samplers.TPESampler(seed=3), optuna.pruners.MedianPruner(3)
    study = optuna.create_study(storage=storage, study_name=name, sampler=sampler, pruner=pruner, **options)
    study.set_user_attr("about", {"limit": math.inf})
    study.enqueue_trial({"x": 0.5, "odd": None}, user_attrs={"by": "hand"})
    study.optimize(varied, n_trials=trials)
    study.enqueue_trial({"odd": math.nan})
    return study


def described(study, *, times=False):
    """Everything but the ids, as text, in which NaN equals NaN and 1 differs from 1.0."""
    names = ["number", "state", "values", "params", "distributions", "user_attrs", "system_attrs"]
    names += ["intermediate_values", *["datetime_start", "datetime_complete"] * times]
    trials = [{name: repr(_sorted(getattr(trial, name))) for name in names} for trial in study.trials]
    return study.directions, study.user_attrs, study._storage.get_study_system_attrs(study._study_id), trials


def _sorted(value):
    return sorted(value.items()) if isinstance(value, dict) else value

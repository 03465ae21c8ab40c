"""Which part of Optuna is calling the storage. Its calls do not say, so only the stack can."""

import sys
from types import FrameType
from typing import Any

from optuna.study import Study
from optuna.study._optimize import _run_trial
from optuna.trial import Trial


def is_optimize() -> bool:
    """Whether a trial is being started by `optimize`, which will finish it in this process, and not by a user's `ask`.

    It goes by the caller of the innermost `ask`, so that an `ask` inside an objective counts as the user's.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not Study.ask.__code__:
        frame = frame.f_back
    while frame and frame.f_code.co_name == "ask":  # a subclass may wrap it
        frame = frame.f_back
    return frame is not None and frame.f_code is _run_trial.__code__


def is_ask_seeking_waiting(caller: FrameType) -> bool:
    """Whether this is `ask` in search of an enqueued trial. If it is shown none, it creates a trial next."""
    asker = caller.f_back
    return caller.f_code.co_name == "_pop_waiting_trial_id" and asker is not None and asker.f_code is Study.ask.__code__


def is_seeking_unvisited(caller: FrameType) -> bool:
    """Whether this is BruteForceSampler or GridSampler, which take a failed trial's point for one that was tried."""
    return caller.f_code.co_name in ("_get_non_waiting_trials_and_current_trial_index", "_get_unvisited_grid_ids")


def value_sampled(caller: FrameType, name: str, otherwise: Any) -> Any:
    """What the objective is about to get, if a sampler took it from the choices of earlier trials."""
    if caller.f_code is Trial._suggest.__code__:
        value, trial = caller.f_locals["param_value"], caller.f_locals["self"]
        if name not in trial._fixed_params and (trial._relative_params or {}).get(name, otherwise) is value:
            return value
    return otherwise

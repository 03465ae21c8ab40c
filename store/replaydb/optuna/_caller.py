"""Whether a trial is being started by `Study.optimize`.

Optuna makes the same calls to a storage for `optimize`, which will finish the trial in this process, as for a
user's `ask`, whose trial anyone may finish. Only the stack tells them apart.
"""

import sys
from types import FrameType

from optuna.study import Study
from optuna.study._optimize import _run_trial


def is_optimize() -> bool:
    """Goes by the caller of the innermost `ask`, so that an `ask` inside an objective counts as the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not Study.ask.__code__:
        frame = frame.f_back
    while frame and frame.f_code.co_name == "ask":  # a subclass may wrap it
        frame = frame.f_back
    return frame is not None and frame.f_code is _run_trial.__code__

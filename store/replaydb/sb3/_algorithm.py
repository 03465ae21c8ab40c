"""The algorithm that a buffer serves.

Stable-Baselines3 tells a custom buffer nothing of its algorithm: not its `gamma`, not whether it is new or loaded,
and not that `load_replay_buffer` is replacing its buffer. The call stack is the only place to learn these.
"""

import inspect
import warnings
import weakref
from typing import Literal

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def calling_algorithm(method: Literal["_setup_model", "load_replay_buffer"]) -> OffPolicyAlgorithm | None:
    """The algorithm whose method of that name is running, or None in a training loop of the user's own."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(found := frame.f_locals.get("self"), OffPolicyAlgorithm):
            return found
        frame = frame.f_back
    return None


class DefaultGamma(float):
    """A `gamma` that the user did not give, and which the algorithm's therefore replaces."""


def warn_if_gamma_differs(gamma: float, n_steps: int, algorithm: OffPolicyAlgorithm) -> None:
    if n_steps > 1 and gamma != algorithm.gamma:
        warnings.warn(
            f"The buffer discounts its {n_steps}-step returns by gamma={gamma}, but the algorithm has "
            f"gamma={algorithm.gamma}. Make them equal: a new buffer with no gamma of its own takes the algorithm's.",
            stacklevel=3,
        )


def warn_when_replaced(buffer: object, buffer_class: type, place: str, algorithm: OffPolicyAlgorithm) -> None:
    """The end of a buffer's life is the only sign that a stock buffer's pickle was loaded over it."""
    model = weakref.ref(algorithm)

    def check() -> None:
        successor = getattr(model(), "replay_buffer", None)
        if successor is not None and not isinstance(successor, buffer_class):
            warnings.warn(
                f"A {type(successor).__name__} has taken the place of replaydb's buffer, so nothing more is written "
                f"to {place}. To keep writing there, call model.replay_buffer.copy_from(load_from_pkl(path)) "
                "instead of load_replay_buffer(path).",
                stacklevel=1,
            )

    weakref.finalize(buffer, check).atexit = False

"""The algorithm that a buffer serves.

Stable-Baselines3 tells a custom buffer nothing of its algorithm, and has no hook for saving or loading. So the buffer
finds the algorithm on the call stack, and overrides three methods on that one object.
"""

import inspect
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

_BOOKMARK = "replaydb_bookmark"  # the attribute of a model, saved with it as JSON, that says where its set is
_OVERRIDDEN = ("learn", "load_replay_buffer", "_excluded_save_params")


def _locals_of(*functions: str) -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in functions:
            yield frame.f_locals
        frame = frame.f_back


def calling_algorithm(*methods: str) -> OffPolicyAlgorithm | None:
    """The algorithm that is running one of these methods, or None in a training loop of the user's own."""
    for names in _locals_of(*methods):
        if isinstance(found := names.get("self"), OffPolicyAlgorithm):
            return found
    return None


@dataclass
class Loading:
    """A call of an algorithm's `load`."""

    folder: Path | None  # of the saved model, unless it is read from an open file
    had_our_buffer: bool
    overridden: set[str]  # the attributes that the caller gives in place of the saved ones
    bookmark: dict[str, Any] | None

    @classmethod
    def of(cls, algorithm: OffPolicyAlgorithm) -> "Loading | None":
        for names in _locals_of("load"):
            if names.get("model") is algorithm:
                saved, overridden = names["data"], {*names["kwargs"], *(names["custom_objects"] or ())}
                ours = hasattr(saved.get("replay_buffer_class"), "_bookmark")
                return cls(_folder_of(names["path"]), ours, overridden, saved.get(_BOOKMARK))
        return None


def _folder_of(file: Any) -> Path | None:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return Path(os.path.realpath(name)).parent if isinstance(name, str | os.PathLike) else None


def attach(algorithm: Any) -> None:
    """From now on, `save` records where the buffer is, and `load_replay_buffer` fills it and does not replace it."""
    setattr(algorithm, _BOOKMARK, {})
    algorithm.learn = partial(_learn, algorithm)
    algorithm.load_replay_buffer = partial(_load_replay_buffer, algorithm)
    algorithm._excluded_save_params = partial(_excluded_save_params, algorithm)


def _learn(algorithm: Any, *arguments: Any, **options: Any) -> Any:
    """Once it returns, every other handle of the store sees its last steps."""
    result = type(algorithm).learn(algorithm, *arguments, **options)
    if (store := getattr(algorithm.replay_buffer, "_store", None)) is not None:
        store._connection.push()
    return result


def _load_replay_buffer(algorithm: Any, *arguments: Any, **options: Any) -> None:
    own = algorithm.replay_buffer
    type(algorithm).load_replay_buffer(algorithm, *arguments, **options)
    if hasattr(own, "_load"):  # unless the user has put a stock buffer in its place
        saved, algorithm.replay_buffer = algorithm.replay_buffer, own
        own._load(saved, algorithm)


def _excluded_save_params(algorithm: Any) -> list[str]:
    """`save` calls this after it has made a shallow copy of the attributes, and before it writes them."""
    if (saving := next(_locals_of("save"), None)) and hasattr(algorithm.replay_buffer, "_bookmark"):
        getattr(algorithm, _BOOKMARK).update(algorithm.replay_buffer._bookmark(_folder_of(saving.get("path"))))
    return [*type(algorithm)._excluded_save_params(algorithm), *_OVERRIDDEN]

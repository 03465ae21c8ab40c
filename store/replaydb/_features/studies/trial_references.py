"""The trial ids that Optuna and its dashboard keep in a study's system attributes.

A trial's id changes when its study is copied, and its number does not. So what is stored counts as the id of a trial
of this study, whichever study's id it was made from. An id that is too small for that is another storage's.
"""

import re
from collections.abc import Callable
from typing import Any

TRIAL_IDS_PER_STUDY = 10**9  # a trial's id is its study's id times this, plus its number

_PARENTS = re.compile(r"(\w+):parent:(\d+)")
_DASHBOARD = re.compile(r"(dashboard:(?:artifacts:)?)(\d+)(:.*)", re.DOTALL)


def generation_of(key: str, value: Any) -> tuple[str, int] | None:
    """If the attribute lists a genetic sampler's parents: the attribute that has a trial's generation, and theirs."""
    if (match := _PARENTS.fullmatch(key)) and type(value) is list and all(type(each) is int for each in value):
        return f"{match[1]}:generation", int(match[2])
    return None


def are_foreign(ids: list[int]) -> bool:
    return any(each < TRIAL_IDS_PER_STUDY for each in ids)


def key_with_id(key: str, new_id: Callable[[int], int]) -> str:
    return f"{match[1]}{new_id(int(match[2]))}{match[3]}" if (match := _DASHBOARD.fullmatch(key)) else key


def with_ids(attrs: dict[str, Any], new_id: Callable[[int], int]) -> dict[str, Any]:
    return {
        key_with_id(key, new_id): list(map(new_id, value)) if generation_of(key, value) else value
        for key, value in attrs.items()
    }


def moved_to(study: int, shift: int = 0) -> Callable[[int], int]:
    """Gives a trial's id in that study, where its number is higher by `shift`."""
    first = study * TRIAL_IDS_PER_STUDY + shift
    return lambda old: old if old < TRIAL_IDS_PER_STUDY else first + old % TRIAL_IDS_PER_STUDY

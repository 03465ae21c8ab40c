"""Between Optuna's objects and the protocol's trials."""

import functools
import json
import math
import random
import re
import sys
from datetime import UTC, datetime, timedelta
from types import FrameType
from typing import Any, cast

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, json_to_distribution
from optuna.study import StudyDirection
from optuna.study._frozen import FrozenStudy
from optuna.trial import FrozenTrial, TrialState

from replaydb._core import arguments
from replaydb._core.errors import InvalidInput
from replaydb._features.studies import messages as m
from replaydb._features.studies.exact_json import encode, exact, is_plain, plain, restored, text_of
from replaydb._features.studies.trial_references import TRIAL_IDS_PER_STUDY, with_ids

DIRECTIONS: dict[m.Direction, StudyDirection] = {"min": StudyDirection.MINIMIZE, "max": StudyDirection.MAXIMIZE}

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_TUPLE = "$tuple"  # marks a tuple among plain choices
_FIXED_PARAMS = "fixed_params"  # the system attribute that holds an enqueued trial's choices
_GRID = "search_space"  # and the one in which a GridSampler keeps its own
_tokens = random.SystemRandom()


def new_token() -> int:
    return _tokens.getrandbits(63)


def direction_of(direction: StudyDirection) -> m.Direction:
    for name, known in DIRECTIONS.items():
        if direction == known:
            return name
    raise InvalidInput(f"A study's directions must be MINIMIZE or MAXIMIZE; got {direction}.")


def _microseconds(moment: datetime | None) -> int | None:
    """Optuna's times have no zone, and are local."""
    return None if moment is None else (moment.astimezone(UTC) - _EPOCH) // _MICROSECOND


def _moment(count: int | None) -> datetime | None:
    return None if count is None else datetime.fromtimestamp(count // 10**6).replace(microsecond=count % 10**6)


def to_json(what: str, name: str, value: Any) -> str:
    if type(value) is float and math.isfinite(value):  # the usual parameter, at a tenth of the cost
        return repr(value)
    return text_of(f"{what} {name!r}", value, plain)


def _exact_json(what: str, name: str, value: Any) -> str | None:
    """None if plain JSON gives the value back."""
    text = text_of(f"{what} {name!r}", value, lambda given: None if is_plain(given) else exact(given))
    return None if text == "null" else text


def _marked(value: Any) -> Any:
    if isinstance(value, tuple):
        return {_TUPLE: list(map(_marked, value))}
    if isinstance(value, dict):
        return {key: _marked(inner) for key, inner in value.items()}
    return list(map(_marked, value)) if isinstance(value, list) else value


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() == {_TUPLE}:
            return tuple(map(_unmarked, value[_TUPLE]))
        return {key: _unmarked(inner) for key, inner in value.items()}
    return list(map(_unmarked, value)) if isinstance(value, list) else value


def attr_to_json(key: str, value: Any) -> tuple[str, str | None]:
    """Its plain form and, if it needs one, its exact form."""
    return to_json("The attribute", key, value), _exact_json("The attribute", key, value)


def _attrs_to_json(user: dict[str, Any], system: dict[str, Any], params: dict[str, Any]) -> tuple[str, str]:
    texts: dict[str, dict[str, str]] = {"user": {}, "system": {}, "params": {}}
    for scope, attrs in (("user", user), ("system", system), ("params", params)):
        for key, value in attrs.items():
            texts[scope][key], exactly = attr_to_json(key, value)
            if exactly is not None:
                texts["system"][f"{m.EXACT}{scope}:{key}"] = exactly
    return _object(texts["user"]), _object(texts["system"])


def _put_exact(**scopes: dict[str, Any]) -> None:
    """Replace the plain values that have an exact form."""
    system = scopes["system"]
    for beside in [key for key in system if key.startswith(m.EXACT)]:
        _, scope, key = beside.split(":", 2)
        if (form := system.pop(beside)) is not None:
            scopes[scope][key] = restored(form)


def encode_study(study: FrozenStudy, trials: list[FrozenTrial]) -> tuple[str, str]:
    """The user and system attributes of another storage's study, whose trials have ids of its own."""
    ids = {trial._trial_id: TRIAL_IDS_PER_STUDY + trial.number for trial in trials}
    return _attrs_to_json(study.user_attrs, with_ids(study.system_attrs, lambda old: ids.get(old, old)), {})


def decode_study(study: m.Study) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its user and system attributes."""
    user, system = _loads(study.user_attrs), _loads(study.system_attrs)
    _put_exact(user=user, system=system)
    return user, system


def _object(members: dict[str, str]) -> str:
    return "{" + ",".join(f"{encode(arguments.text('A name', key))}:{text}" for key, text in members.items()) + "}"


def distribution_to_json(name: str, distribution: BaseDistribution) -> str:
    """In the form of Optuna's own `distribution_to_json`, which keeps only what JSON has."""
    kind = type(distribution).__name__
    if not isinstance(distribution, CategoricalDistribution):
        return _range_to_json(kind, *distribution._asdict().items())

    def described(choices: list[Any]) -> dict[str, Any]:
        attributes = {"choices": plain(_marked(choices))}
        if not is_plain(choices):
            attributes["exact"] = exact(choices)
            first: dict[str, tuple[Any, str]] = {}
            for choice, form in zip(choices, attributes["exact"], strict=True):  # a trial keeps only the plain form
                other, its_form = first.setdefault(encode(plain(choice)), (choice, encode(form)))
                if its_form != encode(form) and other != choice:
                    raise ValueError(f"{other!r} and {choice!r} would be the same")
        return {"name": kind, "attributes": attributes}

    return text_of(f"A choice of parameter {name!r}", list(distribution.choices), described)


@functools.lru_cache(maxsize=4096)
def _range_to_json(kind: str, *attributes: tuple[str, Any]) -> str:
    return encode({"name": kind, "attributes": dict(attributes)})


class _NumpyChoices(tuple[Any, ...]):
    """TPESampler and GPSampler write what they pick with `json.dumps`, so they get numpy's numbers as Python's."""

    def __getitem__(self, place: Any) -> Any:
        frame: FrameType | None = sys._getframe(1)
        while frame and not (frame.f_code.co_name == "sample_relative" and "_RELATIVE_PARAMS_KEY" in frame.f_globals):
            frame = frame.f_back
        choice = super().__getitem__(place)
        return _for_json(choice) if frame and getattr(frame.f_locals.get("self"), "_constant_liar", True) else choice

    def __deepcopy__(self, memo: Any) -> "_NumpyChoices":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def _for_json(choice: Any) -> Any:
    if isinstance(choice, np.generic) and not isinstance(choice, float | str):
        return choice.item()
    if type(choice) is dict:
        return {_for_json(key): _for_json(inner) for key, inner in choice.items()}
    return type(choice)(map(_for_json, choice)) if type(choice) in (list, tuple) else choice


def distribution_of(text: str) -> BaseDistribution:
    attributes = json.loads(text)["attributes"]
    if "choices" not in attributes:
        return json_to_distribution(text)
    distribution = CategoricalDistribution([None])  # given tuples, it would warn every reader that they may not last
    exactly = attributes.get("exact")
    choices = _unmarked(attributes["choices"]) if exactly is None else restored(exactly)
    distribution.choices = _NumpyChoices(choices) if '{"numpy":' in text else tuple(choices)
    return distribution


def _distributions_of(text: str) -> dict[str, BaseDistribution]:
    return {name: distribution_of(encode(described)) for name, described in json.loads(text).items()}


# Trials share them, since Optuna never changes a distribution. But a class may be defined later, or again.
_shared_distributions = functools.lru_cache(maxsize=256)(_distributions_of)
_NAMES_A_CLASS = re.compile('{"(enum|namedtuple)":')


def encode_trial(trial: FrozenTrial) -> m.Trial:
    choices = {name for name, each in trial.distributions.items() if isinstance(each, CategoricalDistribution)}
    numbers = {name: value for name, value in trial.params.items() if name not in choices}
    return m.Trial(
        0,
        state_of(trial.state),
        None if trial.values is None else list(map(float, trial.values)),
        _microseconds(trial.datetime_start),
        _microseconds(trial.datetime_complete),
        _object({name: to_json("Parameter", name, value) for name, value in trial.params.items()}),
        _object({name: distribution_to_json(name, value) for name, value in trial.distributions.items()}),
        *_attrs_to_json(trial.user_attrs, trial.system_attrs, numbers),
        {step_of(step): float(value) for step, value in trial.intermediate_values.items()},
    )


def state_of(state: TrialState) -> m.TrialState:
    return cast(m.TrialState, TrialState(state).name)


def step_of(step: int) -> int:
    return arguments.whole("step", step, -(2**63), 2**63 - 1)


def decode_trial(study: int, trial: m.Trial) -> FrozenTrial:
    described = trial.distributions
    distributions = dict((_distributions_of if _NAMES_A_CLASS.search(described) else _shared_distributions)(described))
    params, user_attrs, system_attrs = _loads(trial.params), _loads(trial.user_attrs), _loads(trial.system_attrs)
    if "[" in trial.params or '"exact":' in described:
        params = {name: _as_chosen(value, distributions[name]) for name, value in params.items()}
    if _TUPLE in described or _TUPLE in trial.system_attrs:
        _find_tuples(system_attrs, distributions)
    if m.EXACT in trial.system_attrs:
        _put_exact(user=user_attrs, system=system_attrs, params=params)
    return FrozenTrial(
        number=trial.number,
        state=TrialState[trial.state],
        value=None,
        values=trial.values,
        datetime_start=_moment(trial.started),
        datetime_complete=_moment(trial.finished),
        params=params,
        distributions=distributions,
        user_attrs=user_attrs,
        system_attrs=system_attrs,
        intermediate_values=trial.steps,
        trial_id=study * TRIAL_IDS_PER_STUDY + trial.number,
    )


def _loads(text: str) -> dict[str, Any]:
    return {} if text == "{}" else json.loads(text)


def _find_tuples(system_attrs: dict[str, Any], distributions: dict[str, BaseDistribution]) -> None:
    """The second format has no exact forms. It marks the tuples that are enqueued, and not those of a grid."""
    if _FIXED_PARAMS in system_attrs:
        system_attrs[_FIXED_PARAMS] = _unmarked(system_attrs[_FIXED_PARAMS])
    if "grid_id" in system_attrs:
        for name, values in system_attrs.get(_GRID, {}).items():
            values[:] = [_as_chosen(value, distributions.get(name)) for value in values]


def _as_chosen(value: Any, distribution: BaseDistribution | None) -> Any:
    """A parameter is stored as plain JSON for SQL's sake, so its type is found again among the choices."""
    if not isinstance(distribution, CategoricalDistribution):
        return value
    text = encode(value)
    return next((choice for choice in distribution.choices if encode(plain(choice)) == text), value)

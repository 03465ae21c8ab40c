"""Between Optuna's objects and the protocol's trials."""

import functools
import json
import math
import random
from datetime import UTC, datetime, timedelta
from typing import Any, cast

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, json_to_distribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from replaydb import _protocol as p
from replaydb._core import arguments
from replaydb._errors import InvalidInput, InvalidType

DIRECTIONS: dict[p.Direction, StudyDirection] = {"min": StudyDirection.MINIMIZE, "max": StudyDirection.MAXIMIZE}

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_TUPLE = "$tuple"  # marks a tuple among choices, which must stay equal to the caller's own
_FIXED_PARAMS = "fixed_params"  # the system attribute that holds an enqueued trial's choices
_tokens = random.SystemRandom()


def new_token() -> int:
    return _tokens.getrandbits(63)


def direction_of(direction: StudyDirection) -> p.Direction:
    for name, known in DIRECTIONS.items():
        if direction == known:
            return name
    raise InvalidInput(f"A study's directions must be MINIMIZE or MAXIMIZE; got {direction}.")


def _microseconds(moment: datetime | None) -> int | None:
    """Optuna's times have no zone, and are local."""
    return None if moment is None else (moment.astimezone(UTC) - _EPOCH) // _MICROSECOND


def _moment(count: int | None) -> datetime | None:
    return None if count is None else datetime.fromtimestamp(count // 10**6).replace(microsecond=count % 10**6)


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_from_numpy).encode


def to_json(what: str, name: str, value: Any) -> str:
    if type(value) is float and math.isfinite(value):  # the usual parameter, at a tenth of the cost
        return repr(value)
    try:
        text = _encode(value)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidType(
            f"{what} {name!r} cannot be stored as JSON: {error}. Use None, numbers, text, and lists and dicts of them."
        ) from None
    return text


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


def attr_to_json(scope: p.AttrScope, key: str, value: Any) -> str:
    return to_json("The attribute", key, _marked(value) if (scope, key) == ("system", _FIXED_PARAMS) else value)


def attrs_to_json(scope: p.AttrScope, attrs: dict[str, Any]) -> str:
    return _object({key: attr_to_json(scope, key, value) for key, value in attrs.items()})


def study_attrs_to_json(attrs: dict[str, Any]) -> str:
    return _object({key: to_json("The attribute", key, value) for key, value in attrs.items()})


def _object(members: dict[str, str]) -> str:
    return "{" + ",".join(f"{_encode(arguments.text('A name', key))}:{text}" for key, text in members.items()) + "}"


def distribution_to_json(name: str, distribution: BaseDistribution) -> str:
    """In the form of Optuna's own `distribution_to_json`, which takes no numpy value and loses tuples."""
    kind = type(distribution).__name__
    if not isinstance(distribution, CategoricalDistribution):
        return _range_to_json(kind, *distribution._asdict().items())
    attributes = {"choices": list(map(_marked, distribution.choices))}
    return to_json("A choice of parameter", name, {"name": kind, "attributes": attributes})


@functools.lru_cache(maxsize=4096)
def _range_to_json(kind: str, *attributes: tuple[str, Any]) -> str:
    return _encode({"name": kind, "attributes": dict(attributes)})


@functools.lru_cache(maxsize=4096)
def distribution_of(text: str) -> BaseDistribution:
    """Trials share the result. Optuna never changes a distribution."""
    if (choices := json.loads(text)["attributes"].get("choices")) is None:
        return json_to_distribution(text)
    distribution = CategoricalDistribution([None])  # given tuples, it would warn every reader that they may not last
    distribution.choices = tuple(map(_unmarked, choices))
    return distribution


@functools.lru_cache(maxsize=256)
def _distributions_of(text: str) -> dict[str, BaseDistribution]:
    return {name: distribution_of(_encode(described)) for name, described in json.loads(text).items()}


def encode_trial(trial: FrozenTrial) -> p.Trial:
    return p.Trial(
        0,
        state_of(trial.state),
        None if trial.values is None else list(map(float, trial.values)),
        _microseconds(trial.datetime_start),
        _microseconds(trial.datetime_complete),
        _object({name: to_json("Parameter", name, value) for name, value in trial.params.items()}),
        _object({name: distribution_to_json(name, value) for name, value in trial.distributions.items()}),
        attrs_to_json("user", trial.user_attrs),
        attrs_to_json("system", trial.system_attrs),
        {step_of(step): float(value) for step, value in trial.intermediate_values.items()},
    )


def state_of(state: TrialState) -> p.TrialState:
    return cast(p.TrialState, TrialState(state).name)


def step_of(step: int) -> int:
    return arguments.whole("step", step, -(2**63), 2**63 - 1)


def decode_trial(study: int, trial: p.Trial) -> FrozenTrial:
    params, distributions = _loads(trial.params), dict(_distributions_of(trial.distributions))
    if "[" in trial.params:
        params = {name: _as_chosen(value, distributions[name]) for name, value in params.items()}
    system_attrs = _loads(trial.system_attrs)
    if _FIXED_PARAMS in system_attrs:
        system_attrs[_FIXED_PARAMS] = _unmarked(system_attrs[_FIXED_PARAMS])
    return FrozenTrial(
        number=trial.number,
        state=TrialState[trial.state],
        value=None,
        values=trial.values,
        datetime_start=_moment(trial.started),
        datetime_complete=_moment(trial.finished),
        params=params,
        distributions=distributions,
        user_attrs=_loads(trial.user_attrs),
        system_attrs=system_attrs,
        intermediate_values=trial.steps,
        trial_id=study * p.TRIAL_IDS_PER_STUDY + trial.number,
    )


def _loads(text: str) -> dict[str, Any]:
    return {} if text == "{}" else json.loads(text)


def _as_chosen(value: Any, distribution: BaseDistribution) -> Any:
    """A parameter is stored as plain JSON for SQL's sake, so a tuple is found again among the choices."""
    if isinstance(value, list | dict) and isinstance(distribution, CategoricalDistribution):
        return next((choice for choice in distribution.choices if _encode(choice) == _encode(value)), value)
    return value

"""A wrapper that remembers an environment's past within a budget in bytes."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, SupportsFloat

import gymnasium
import numpy as np

from replaydb._core import arguments
from replaydb._core.sizes import Size, parse_size
from replaydb._errors import InvalidInput, InvalidType
from replaydb._handles.encoder import OverBudget
from replaydb._handles.store import Store
from replaydb.gym._references import Reference, followed
from replaydb.gym._spaces import copier

Info = dict[str, Any]

_KEEP_LAST = {"quant": 3, "baseline": 10}
_REWARD_FLOOR = -1.0
_STEP, _EMBEDDING = "step", "embedding"


class MemoryBounded(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """A wrapper that stores a snapshot of each step of `env` within a `budget`, and reports it in `info["memory"]`.

    >>> import gymnasium
    >>> env = replaydb.gym.MemoryBounded(gymnasium.make("CartPole-v1"), db, "10kB")
    >>> obs, info = env.reset()
    >>> outcome = env.step(0)
    >>> len(env.memory)
    1

    Args:
        db, name: The store, and the name of the buffer. The attribute `memory` is that buffer.
        mode: In "quant" old snapshots shrink to their embedding's code, and in "baseline" they are dropped.
        embed: `embed(obs, info)` gives a vector or None. By default it is the info's or observation's `embedding`.
        snapshot: `snapshot(obs, info)` gives the fields to store. By default they are `obs`, `action` and `reward`.
        keep_last: How many of the latest snapshots go last. By default, 3 in "quant" and 10 in "baseline".
        penalty: What the reward loses when even those do not fit.
        keep_history: Whether the snapshots outlive `reset`, whose options may say so too.
        bits, max_codes, quantize_prod: As in `Store.buffer`.
    """

    def __init__(
        self, env: gymnasium.Env[Any, Any], db: Store, budget: Size, mode: Literal["quant", "baseline"] = "quant", *,
        name: str = "memory", embed: Callable[[Any, Info], Any] | None = None,
        snapshot: Callable[[Any, Info], Mapping[str, Any]] | None = None, keep_last: int | None = None,
        penalty: float = 0.2, keep_history: bool = False, bits: int = 3, max_codes: int | None = None,
        quantize_prod: bool = False,
    ) -> None:  # fmt: skip
        if not isinstance(env, gymnasium.Env):
            raise InvalidType(f"env must be a gymnasium.Env; got {arguments.brief(env)}.")
        if not isinstance(db := followed(db), Store):
            raise InvalidType(f"db must come from replaydb.open(path); got {arguments.brief(db)}.")
        for argument, function in (("embed", embed), ("snapshot", snapshot)):
            if function is not None and not callable(function):
                raise InvalidType(f"{argument} must be a function of (obs, info); got {arguments.brief(function)}.")
        self._mode = arguments.one_of("mode", mode, _KEEP_LAST)
        self._keep_last = arguments.whole("keep_last", _KEEP_LAST[mode] if keep_last is None else keep_last, 1)
        self._penalty = arguments.number("penalty", penalty, 0)
        self._keep_history = arguments.flag("keep_history", keep_history)
        self._embed, self._snapshot = embed or _given_embedding, snapshot
        if snapshot is None:
            self._copy_obs, self._copy_action = copier("obs", env.observation_space), copier("action", env.action_space)
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, db=Reference.to(db), budget=budget, mode=mode, name=name, embed=embed, snapshot=snapshot,
            keep_last=keep_last, penalty=penalty, keep_history=keep_history, bits=bits, max_codes=max_codes,
            quantize_prod=quantize_prod, _disable_deepcopy=True,
        )  # fmt: skip
        gymnasium.Wrapper.__init__(self, env)
        # The step is the score, so the latest snapshots are the best, which the buffer evicts last.
        self.memory = db.buffer(
            name, parse_size("budget", budget), evict="fifo", score=_STEP, keep_best=self._keep_last,
            embedding=_EMBEDDING, bits=bits, keep_codes=1 if mode == "quant" else 0, max_codes=max_codes,
            quantize_prod=quantize_prod,
        )  # fmt: skip
        latest = self.memory.top_k(1)
        self._steps = int(latest[_STEP][0]) + 1 if len(latest) else 0
        self._last_refused = -self._keep_last - 1  # the latest step whose snapshot alone was over the budget

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        keep = self._keep_history
        if options is not None and "keep_history" in options:
            options = dict(options)
            keep = arguments.flag("keep_history", options.pop("keep_history"))
        obs, info = self.env.reset(seed=seed, options=options)
        if not keep:
            if self.memory.stats().bytes:
                self.memory.clear()
            self._steps, self._last_refused = 0, -self._keep_last - 1
        report, _ = self._report()
        return _with_memory(obs, report), {**info, "memory": report}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        taken = None if self._snapshot else self._copy_action(action)  # first, since it may be clipped in place
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self._snapshot:
            fields = self._snapshot(obs, info)
        else:
            fields = {"obs": self._copy_obs(obs), "action": taken, "reward": float(reward)}
        self._remember(fields, self._embed(obs, info))
        report, protected_fit = self._report()
        if not protected_fit and self._penalty:
            reward = min(float(reward), max(float(reward) - self._penalty, _REWARD_FLOOR))
        return _with_memory(obs, report), reward, terminated, truncated, {**info, "memory": report}

    def _remember(self, fields: Mapping[str, Any], embedding: Any) -> None:
        if not isinstance(fields, Mapping):
            raise InvalidType(f"snapshot must return a dict of fields; got {arguments.brief(fields)}.")
        if clash := fields.keys() & {_STEP, _EMBEDDING}:
            raise InvalidInput(f"The wrapper fills the field {min(clash)!r}. Give the snapshot's another name.")
        try:
            self.memory.add({_STEP: self._steps, **fields, _EMBEDDING: None if _is_blank(embedding) else embedding})
        except OverBudget:
            self._last_refused = self._steps
        self._steps += 1

    def _report(self) -> tuple[Info, bool]:
        """The entry `info["memory"]`, and whether all the protected snapshots are held whole."""
        stats = self.memory.stats()
        report = {
            "memory_used": stats.bytes,
            "memory_budget": stats.budget,
            "compressed_chunks": stats.compressed,
            "truncated_snapshots": self._steps - stats.rows - stats.compressed,
            "mode": self._mode,
        }
        first_protected = self._steps - self._keep_last
        return report, stats.rows >= min(self._keep_last, self._steps) and self._last_refused < first_protected


def _given_embedding(obs: Any, info: Info) -> Any:
    if info.get(_EMBEDDING) is not None:
        return info[_EMBEDDING]
    return obs.get(_EMBEDDING) if isinstance(obs, Mapping) else getattr(obs, _EMBEDDING, None)


def _is_blank(embedding: Any) -> bool:
    """A state at the origin has no direction to keep, which must not stop the run. Worse faults are refused later."""
    try:
        vector = np.asarray(embedding)
    except (TypeError, ValueError, RuntimeError):
        return False
    return vector.ndim == 1 and vector.dtype.kind in "biuf" and not vector.any()


def _with_memory(obs: Any, report: Info) -> Any:
    """A copy of the observation with those of `memory_used` and `memory_budget` that it has, in their own types."""
    names = ("memory_used", "memory_budget")
    if isinstance(obs, Mapping):
        changes = {name: _like(obs[name], report[name]) for name in names if name in obs}
        return {**obs, **changes} if changes else obs
    if not (changes := {name: _like(getattr(obs, name), report[name]) for name in names if hasattr(obs, name)}):
        return obs
    if dataclasses.is_dataclass(obs) and not isinstance(obs, type):
        return dataclasses.replace(obs, **changes)
    if hasattr(obs, "_replace"):
        return obs._replace(**changes)
    obs = copy.copy(obs)
    for name, value in changes.items():
        setattr(obs, name, value)
    return obs


def _like(old: Any, value: int) -> Any:
    if not isinstance(old, np.ndarray | np.number):
        return float(value) if isinstance(old, float) else value
    if old.dtype.kind in "iu":
        value = min(value, np.iinfo(old.dtype.name).max)
    return np.full_like(old, value) if isinstance(old, np.ndarray) else old.dtype.type(value)

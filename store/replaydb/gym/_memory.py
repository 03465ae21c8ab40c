"""A wrapper that remembers an environment's past within a budget in bytes."""

import copy
import dataclasses
import hashlib
import itertools
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, SupportsFloat

import gymnasium
import numpy as np

from replaydb._client.encoder import OverBudget
from replaydb._core import arguments
from replaydb._core.errors import Busy, Error, InvalidInput, InvalidType
from replaydb._core.sizes import Size, parse_size
from replaydb._features.buffers.handle import Buffer
from replaydb._kernel import protocol as p
from replaydb._store.handle import Store
from replaydb.gym._references import Reference, followed
from replaydb.gym._spaces import copier

Info = dict[str, Any]

_KEEP_LAST = {"quant": 3, "baseline": 10}
_REWARD_FLOOR = -1.0
_STEP, _EMBEDDING = "step", "embedding"
_HANDOVER_SECONDS = 2.0  # that a store may take to notice the end of the process whose environment had a buffer

# The store knows which client has each buffer. This knows which of a client's environments, by the lock's token.
_holders: "weakref.WeakValueDictionary[str, MemoryBounded]" = weakref.WeakValueDictionary()


class MemoryBounded(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """A wrapper that stores a snapshot of each step of `env` within a `budget`, and reports it in `info["memory"]`.

    >>> import gymnasium
    >>> env = replaydb.gym.MemoryBounded(gymnasium.make("CartPole-v1"), db, "10kB")
    >>> obs, info = env.reset()
    >>> outcome = env.step(0)
    >>> len(env.memory)
    1

    Args:
        db, name: The store, and the name of the buffer, which is the attribute `memory`. No two open environments
            have the same. By default it is the first that is free of "memory", "memory_2" and so on.
        mode: In "quant" old snapshots shrink to their embedding's code, and in "baseline" they are dropped.
        embed: `embed(obs, info)` gives a vector or None. By default it is the info's or observation's `embedding`.
        snapshot: `snapshot(obs, info)` gives the fields to store. By default they are `obs`, `action` and `reward`.
        keep_last: How many of the latest snapshots go last. By default, 3 in "quant" and 10 in "baseline".
        penalty: What the reward loses when even those do not fit.
        keep_history: Whether the snapshots outlive `reset`, whose options may say so too.
        bits, max_codes, quantize_prod, shrink: As in `Store.buffer`.

    Raises:
        Busy: If another open environment has the buffer that `name` or `keep_history` asks for.
    """

    memory: Buffer

    def __init__(
        self, env: gymnasium.Env[Any, Any], db: Store, budget: Size, mode: Literal["quant", "baseline"] = "quant", *,
        name: str | None = None, embed: Callable[[Any, Info], Any] | None = None,
        snapshot: Callable[[Any, Info], Mapping[str, Any]] | None = None, keep_last: int | None = None,
        penalty: float = 0.2, keep_history: bool = False, bits: int = 3, max_codes: int | None = None,
        quantize_prod: bool = False, shrink: bool = False,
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
        self._settings: dict[str, Any] = {
            "budget": parse_size("budget", budget), "evict": "fifo", "score": _STEP, "keep_best": self._keep_last,
            "embedding": _EMBEDDING, "bits": bits, "keep_codes": 1 if mode == "quant" else 0, "max_codes": max_codes,
            "quantize_prod": quantize_prod, "shrink": shrink,
        }  # fmt: skip
        self._db, self._name = db, "memory" if name is None else arguments.label("name", name)
        self._takes_any = name is None and not self._keep_history
        self._take_memory()

    def _take_memory(self) -> None:
        name = self.memory.name if "memory" in vars(self) else self._name
        others = (f"{self._name}_{number}" for number in itertools.count(2))
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while not self._lock(name):
            if self._takes_any:
                name = next(others)
            elif self._token(name) in _holders or time.monotonic() > deadline:
                raise Busy(
                    f"Another open environment has its memory in {name!r}. Close it, or give each its own name=."
                )
            else:
                time.sleep(0.05)
        try:
            self.memory = self._db.buffer(name, **self._settings)
        except BaseException:
            self._unlock(name)
            raise
        self._client = self._db._connection.client
        latest = self.memory.top_k(1)
        self._steps = int(latest[_STEP][0]) + 1 if len(latest) else 0
        self._last_refused = -self._keep_last - 1  # the latest step whose snapshot alone was over the budget

    def _token(self, name: str) -> str:
        return hashlib.sha256(f"{self._db._connection.client}:{name}".encode()).hexdigest()[:32]

    def _lock(self, name: str) -> bool:
        """By a transaction that is never applied, which the store forgets when its client ends."""
        if _holders.setdefault(token := self._token(name), self) is not self:
            return False
        try:
            self._db._connection.call(p.Spool(token, 0, p.SetState("memory", {}), lock=f"memory:{name}"))
        except Busy:
            del _holders[token]
            return False
        return True

    def _unlock(self, name: str) -> None:
        if _holders.get(token := self._token(name)) is self:
            del _holders[token]
            with suppress(Error):  # a closed store has let go already
                self._db._connection.call(p.Cancel(token))

    def close(self) -> None:
        """Close the environment, and leave the buffer, with its snapshots, to the next one that asks for it."""
        self._client = ""
        try:
            self._unlock(self.memory.name)
        finally:
            self.env.close()

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        keep = self._keep_history
        if options is not None and "keep_history" in options:
            options = dict(options)
            keep = arguments.flag("keep_history", options.pop("keep_history"))
        if not self._lock(self.memory.name) or self._client != self._db._connection.client:
            self._take_memory()  # this is a copy or was closed, or the store has a new owner that gave the lock away
        obs, info = self.env.reset(seed=seed, options=options)
        if not keep:
            if self.memory.stats().bytes:
                self.memory.clear()
            self._steps, self._last_refused = 0, -self._keep_last - 1
        report, _ = self._report()
        return _with_memory(obs, report), {**info, "memory": report}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        if self._client != self._db._connection.client:
            self._take_memory()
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

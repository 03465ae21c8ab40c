"""ReplayBuffer: the stock buffer's interface and samples, on an episode set."""

import os
import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import EllipsisType as Omitted
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from replaydb._connection.address import resolved
from replaydb._core import arguments, settings
from replaydb._core.arrays import Array
from replaydb._core.sizes import Size
from replaydb._errors import Empty, InvalidInput, InvalidType, NotFound
from replaydb._handles.batch import Batch
from replaydb._handles.store import Store
from replaydb._handles.waiting import DEFAULT_TIMEOUT
from replaydb._protocol import DEFAULT_MEMORY_LIMIT
from replaydb.sb3._actions import ADVICE, ActionRange
from replaydb.sb3._ahead import DrawnAhead, seed
from replaydb.sb3._algorithm import DefaultGamma, calling_algorithm, warn_if_gamma_differs
from replaydb.sb3._copying import batches_of, copy_steps, stock_transitions
from replaydb.sb3._limits import apply_limits
from replaydb.sb3._runs import Runs
from replaydb.sb3._saving import SavedBuffer
from replaydb.sb3._stored import each
from replaydb.sb3._streams import Streams, UsualStep

_DEFAULT_GAMMA = DefaultGamma(0.99)
_ROUNDING = 1e-4  # by which a scaled action may lie outside [-1, 1]


class ReplayBuffer(SavedBuffer):
    """Stable-Baselines3's replay buffer on a store, so that its transitions outlive the process.

    It stands in for the stock ReplayBuffer, DictReplayBuffer and, given `n_steps`, NStepReplayBuffer. The file
    is opened at first use, and what the episode set `name` already holds is kept.

    >>> from stable_baselines3 import DQN
    >>> buffer = {"replay_buffer_class": replaydb.sb3.ReplayBuffer, "replay_buffer_kwargs": {"path": db}}
    >>> DQN("MlpPolicy", "CartPole-v1", **buffer).learn(20).replay_buffer.size()
    20

    Args:
        path: The store's file, or an open Store.
        n_steps, gamma: For n-step returns. `gamma` is the algorithm's unless it is given.
        budget, frame_stack, stack_axis: As in `Store.episodes`.
        memory_limit: As in `replaydb.open`.
        timeout: The seconds that a call waits for a rate limit.
        snapshot: Whether `save_replay_buffer` saves the transitions, and not only where they are.
        resume: Whether a new model is meant to start with what the set holds. Otherwise that is warned of.
        evict_others: Whether `buffer_size` applies to a set that others have filled. By default it warns, and
            applies only if their steps fit.
        scale_actions: Whether the set holds continuous actions in the environment's units, and not in [-1, 1].

    Raises:
        InvalidInput: At first use, if the set holds observations or actions of another shape.
    """

    _checks_actions = False  # whether an algorithm samples, which needs them in [-1, 1]

    def __init__(
        self, buffer_size: int, observation_space: spaces.Space[Any], action_space: spaces.Space[Any],
        device: torch.device | str = "auto", n_envs: int = 1, optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True, *, path: str | os.PathLike[str] | Store | None = None,
        name: str = "replay", n_steps: int = 1, gamma: float = _DEFAULT_GAMMA, budget: Size | Omitted | None = ...,
        frame_stack: int | Omitted = ..., stack_axis: Literal[0, -1] | Omitted = ...,
        memory_limit: Size = DEFAULT_MEMORY_LIMIT, timeout: float | None = DEFAULT_TIMEOUT, snapshot: bool = False,
        resume: bool = False, evict_others: bool | None = None, scale_actions: bool = False,
    ) -> None:  # fmt: skip
        if path is None:
            raise InvalidInput('The buffer needs a file: pass replay_buffer_kwargs={"path": "run.duckdb"}.')
        # The stock ReplayBuffer's own __init__ is what allocates the arrays.
        buffers.BaseBuffer.__init__(self, buffer_size, observation_space, action_space, device, n_envs)
        self.buffer_size = max(arguments.whole("buffer_size", buffer_size) // n_envs, 1)
        self.optimize_memory_usage = optimize_memory_usage  # each observation is stored once anyway
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = arguments.whole("n_steps", n_steps, 1)
        self.gamma = float(arguments.number("gamma", gamma, 0, 1))
        self._name, self._timeout = arguments.label("name", name), arguments.seconds("timeout", timeout)
        self._settings = settings.checked({"budget": budget, "frame_stack": frame_stack, "stack_axis": stack_axis})
        self._memory_limit, self._was_used = memory_limit, False
        self._has_dict_obs = isinstance(observation_space, spaces.Dict)
        self._action_dtype = self._maybe_cast_dtype(action_space.dtype)
        self._location = path if isinstance(path, Store) else resolved(path)
        self._takes_snapshots, self._resumes = arguments.flag("snapshot", snapshot), arguments.flag("resume", resume)
        self._evict_others = None if evict_others is None else arguments.flag("evict_others", evict_others)
        self._scale_actions = arguments.flag("scale_actions", scale_actions)
        self._forget_connection()
        if (algorithm := calling_algorithm("_setup_model")) is not None:
            if isinstance(gamma, DefaultGamma):
                self.gamma = algorithm.gamma
            warn_if_gamma_differs(self.gamma, self.n_steps, algorithm)
            self._trained_steps, self._checks_actions = algorithm.num_timesteps, True
            self._watch_for_replacement(algorithm)

    # The stock buffer's counters, which count steps of all environments at once

    def size(self) -> int:
        """How many steps of all the environments at once it holds, as the stock buffer counts."""
        return min(len(self.episodes) // self.n_envs, self.buffer_size)

    @property
    def full(self) -> bool:
        """Whether it holds `buffer_size` transitions. It follows from the store, and cannot be set."""
        return self.size() == self.buffer_size

    @full.setter
    def full(self, value: bool) -> None:
        self._refuse_to_set("full")

    @property
    def pos(self) -> int:
        """Where the stock buffer would write next. It follows from the store, and cannot be set."""
        stats = self.episodes.stats()
        if (size := stats.rows // self.n_envs) < self.buffer_size:
            return size
        added: int = stats.rows + stats.evicted - self.store.state.get(self._reset_key, 0)
        return added // self.n_envs % self.buffer_size

    @pos.setter
    def pos(self, value: int) -> None:
        self._refuse_to_set("pos")

    def _refuse_to_set(self, name: str) -> None:
        if hasattr(self, "_location"):  # before that, it is the base class starting them at zero
            raise InvalidInput(f"{name} follows from what the store holds, and cannot be set. reset() empties it.")

    @property
    def _reset_key(self) -> str:
        return f"replaydb.sb3/{self._name}/evicted_before_reset"

    @property
    def dones(self) -> "_Interrupter":  # type: ignore[override]
        """Under `optimize_memory_usage`, `learn` assigns to this in order to cut the last trajectory."""
        return _Interrupter(self._streams)

    def reset(self) -> None:
        """Delete every transition."""
        if self._streams is not None:
            self._streams.interrupt()
        self._streams = self._ahead = None
        self.episodes.clear()
        if (evicted := self.episodes.stats().evicted) or self._reset_key in self.store.state:
            self.store.state[self._reset_key] = evicted

    # Writing

    def add(
        self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: list[dict[str, Any]]
    ) -> None:
        """Add one step of every environment, with the stock buffer's arguments. It commits within a second."""
        streams = self._start_writing() if self._streams is None else self._streams
        if streams.usual and streams.usual.holds(obs, next_obs, action, reward, done, infos):
            step = action[0, ...].copy(), reward[0], next_obs[0, ...].copy(), False, False
            if streams.carry_on(obs, *step[:3]):
                if self._ahead is not None:
                    self._ahead.note((obs[0, ...].copy(), *step))
                return
        self._add(streams, obs, next_obs, action, reward, done, infos)

    def _add(self, streams: Streams, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        count = len(streams)
        before, after = self._per_env("obs", obs, count), self._per_env("next_obs", next_obs, count)
        actions = _column("action", action, self._action_dtype, (count, *(self.action_space.shape or ())))
        if self._scale_actions and self._action_range:
            actions = self._action_range.unscaled(actions)
        rewards = _column("reward", reward, np.float32, (count,))
        dones = _column("done", done, bool, (count,)).tolist()
        for index in range(count):  # all beginnings first, so that steps are evicted in the order they came
            streams.start_from(index, before[index])
        for index, ended in enumerate(dones):
            info = _info_of(infos, index)
            timed_out = bool(info.get("TimeLimit.truncated"))
            truncated = timed_out and (ended or self.handle_timeout_termination)
            if ended and "terminal_observation" in info:
                after[index] = streams.with_exact_frames(before[index], after[index])
            step = (actions[index, ...], rewards[index], after[index], ended and not timed_out, truncated)
            streams.step(index, *step, self._fields_of(info))
            if self._ahead is not None:
                self._ahead.note((before[index], *step))

    def _fields_of(self, info: Mapping[str, Any]) -> dict[str, Any] | None:
        """What is stored of a step's info."""
        return None

    def _start_writing(self) -> Streams:
        episodes, capacity = self.episodes, self.buffer_size * self.n_envs
        budget = self._settings.get("budget", ...)
        of_others = apply_limits(self.store, episodes, capacity, budget, self._evict_others)
        if not of_others and not (self._resumes or self._trained_steps) and (held := len(episodes)):
            warnings.warn(
                f"A new buffer starts with the {held:,} steps that {self._place} already holds. In "
                'replay_buffer_kwargs, pass "resume": True if that is meant, or another "path" or "name".',
                stacklevel=3,
            )
        self._resumes = True
        self._streams = Streams(episodes, self.n_envs, self.n_steps, capacity, self._timeout)
        if self.n_envs == 1 and not (self._has_dict_obs or self._scale_actions) and self._fields_of({}) is None:
            self._streams.usual = UsualStep(self.observation_space, self._action_dtype, self.action_space.shape)
        self._ahead = DrawnAhead(episodes, self._timeout) if self.n_steps == 1 else None
        if of_others and self._may_hold_unscaled_actions:
            self._warn_of_actions(f"{self._place} holds actions that others wrote.")
        return self._streams

    def _per_env(self, name: str, obs: Any, count: int) -> list[Any]:
        space: Any = self.observation_space
        if not self._has_dict_obs:
            column = _column(name, obs, space.dtype, (count, *(space.shape or ())))
            return [column[index, ...] for index in range(count)]
        columns = {
            key: _column(f"{name}[{key!r}]", obs[key], part.dtype, (count, *part.shape))
            for key, part in space.spaces.items()
        }
        return [{key: column[index, ...] for key, column in columns.items()} for index in range(count)]

    # Copying

    def copy_from(self, other: buffers.ReplayBuffer) -> int:
        """Add every transition of another buffer, oldest first, commit them, and return how many there were.

        `other` is a stock buffer or one of replaydb's, with any number of environments, and is left as it is:

            model.replay_buffer.copy_from(load_from_pkl("stock_buffer.pkl"))

        Raises:
            InvalidInput: If its observations or actions have another shape, or it is on this same set.
        """
        if not isinstance(other, buffers.ReplayBuffer):
            raise InvalidType(
                f"copy_from takes a replay buffer; got {arguments.brief(other)}. Read a saved one with "
                "stable_baselines3.common.save_util.load_from_pkl(path)."
            )
        self._check_same_spaces(other, "The other buffer's")
        if not isinstance(other, SavedBuffer):
            return self._copy_stock(other)
        if other._place == self._place:
            raise InvalidInput(f"Both buffers are {self._place}, so there is nothing to copy.")
        return self._copy_steps(batches_of(other.episodes), other._scale_actions)

    def _copy_stock(self, stock: buffers.ReplayBuffer) -> int:
        self._streams or self._start_writing()
        streams, copied = Streams(self.episodes, stock.n_envs, 1, 0, self._timeout), 0
        try:
            for transition in stock_transitions(stock):
                self._add(streams, *transition)
                copied += stock.n_envs
        finally:
            streams.interrupt()
        self.store.flush()
        return copied

    def _copy_steps(self, batches: Iterable[Batch], in_env_units: bool) -> int:
        self._streams or self._start_writing()
        convert: Any = np.asarray
        if self._action_range and in_env_units != self._scale_actions:
            convert = self._action_range.scaled if in_env_units else self._action_range.unscaled
        if self._ahead is not None:  # what it has fetched knows nothing of these steps
            self._ahead = DrawnAhead(self.episodes, self._timeout)
        copied = copy_steps(batches, self.episodes, convert, self._timeout)
        self.store.flush()
        return copied

    # Continuous actions

    @cached_property
    def _action_range(self) -> ActionRange | None:
        return ActionRange.of(self.action_space)

    @property
    def _may_hold_unscaled_actions(self) -> bool:
        return self._checks_actions and not self._scale_actions and self._action_range is not None

    def _warn_of_actions(self, finding: str) -> None:
        warnings.warn(f"{finding} {ADVICE}", stacklevel=2)

    def _actions(self, stored: Array) -> Array:
        actions = stored.astype(self._action_dtype, copy=False)
        if self._scale_actions and self._action_range:
            actions = self._action_range.scaled(actions)
        elif self._may_hold_unscaled_actions and np.abs(actions).max(initial=0) > 1 + _ROUNDING:
            self._checks_actions = False  # once is enough
            self._warn_of_actions(f"{self._place} holds actions outside [-1, 1].")
        return actions.reshape(-1, self.action_dim)

    # Sampling

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw from all that the episode set holds, whichever process wrote it."""
        n = arguments.whole("batch_size", batch_size)
        if self.n_steps == 1:
            steps = self._ahead.sample(n) if self._ahead else self.episodes.sample(n, rng=seed(), timeout=self._timeout)
            rewards = self._normalize_reward(steps["reward"].astype(np.float32, copy=False).reshape(-1, 1), env)
            return self._tensors(steps, rewards, None, env)
        batch = self.episodes.sequences(n, self.n_steps, seed(), pad=True, timeout=self._timeout)
        runs = Runs.of_sequences(batch)
        if self._streams is not None and (sequels := self._streams.sequels):
            episode_of = batch["episode"][:, 0].tolist()
            runs.extend(self.episodes, {run: sequels.get(episode_of[run], []) for run in runs.unfinished().tolist()})
        return self._n_step_tensors(runs, env)

    def _get_samples(self, batch_inds: Array, env: VecNormalize | None = None) -> Any:
        """The transitions at these places of the stock buffer's ring. It lists every id, so it is slow."""
        ids, pos = self.episodes.ids(), self.pos
        if not (size := min(len(ids) // self.n_envs, self.buffer_size)):
            raise Empty("The buffer holds nothing to sample. Add transitions first.")
        if len(batch_inds) and not 0 <= np.min(batch_inds) <= np.max(batch_inds) < size:
            raise NotFound(f"The buffer has places 0 to {size - 1}, and others were asked for.")
        ring = ids[-size * self.n_envs :].reshape(size, self.n_envs)
        ages, envs = (np.asarray(batch_inds) - pos) % size, np.random.randint(0, self.n_envs, size=len(batch_inds))
        runs = Runs.of_steps(self.episodes.get(ring[ages, envs]), self.n_steps)
        after = {run: ring[ages[run] + 1 :, envs[run]][: self.n_steps].tolist() for run in runs.unfinished().tolist()}
        runs.extend(self.episodes, after)
        return self._n_step_tensors(runs, env)

    def _n_step_tensors(self, runs: Runs, env: VecNormalize | None) -> Any:
        lengths, steps = runs.lengths[:, None], np.arange(self.n_steps, dtype=np.float32)
        discounted = self._normalize_reward(runs.rewards, env) * self.gamma**steps * (steps < lengths)
        discounts = self.gamma ** lengths.astype(np.float32) if self.n_steps > 1 else None
        return self._tensors(vars(runs), discounted.sum(axis=1, keepdims=True), discounts, env)

    def _tensors(self, steps: Any, rewards: Array, discounts: Array | None, env: VecNormalize | None) -> Any:
        dones = steps["terminated"] if self.handle_timeout_termination else steps["terminated"] | steps["truncated"]
        kind: Any = DictReplayBufferSamples if self._has_dict_obs else ReplayBufferSamples
        return kind(
            self._observations(steps["obs"], env),
            self._tensor(self._actions(steps["action"])),
            self._observations(steps["next_obs"], env),
            self._tensor(dones.astype(np.float32).reshape(-1, 1)),
            self._tensor(rewards),
            None if discounts is None else self._tensor(discounts),
        )

    def _observations(self, obs: Any, env: VecNormalize | None) -> Any:
        space: Any = self.observation_space
        shape: Any = self.obs_shape
        if self._has_dict_obs:
            obs = {key: obs[key].astype(space[key].dtype, copy=False).reshape(-1, *shape[key]) for key in shape}
        else:
            obs = obs.astype(space.dtype, copy=False).reshape(-1, *shape)
        return each(self._normalize_obs(obs, env), self._tensor)

    def _tensor(self, array: Array) -> torch.Tensor:
        tensor = torch.from_numpy(array)  # a batch belongs to its caller, so it needs no copy
        return tensor if self.device.type == "cpu" else tensor.to(self.device)


class _Interrupter:
    def __init__(self, streams: Streams | None) -> None:
        self._streams = streams

    def __setitem__(self, place: object, done: object) -> None:
        if self._streams is not None:
            self._streams.interrupt()


def _info_of(infos: Any, index: int) -> Mapping[str, Any]:
    """From Stable-Baselines3's list of dicts, or Gymnasium's dict of columns, which CleanRL passes on."""
    if isinstance(infos, Mapping):
        return {key: infos[key][index] for key in ("TimeLimit.truncated",) if key in infos}
    return infos[index] if infos is not None and index < len(infos) else {}


def _column(name: str, values: Any, dtype: Any, shape: tuple[int, ...]) -> Array:
    """A copy of the values, as the stock buffer's array would take them."""
    array = np.array(values, dtype)
    try:
        if array.shape == shape:
            return array
        return array.reshape(shape) if array.size == np.prod(shape) else np.broadcast_to(array, shape)
    except ValueError:
        raise InvalidInput(f"{name} must have shape {shape}, with a row for each env; got {array.shape}.") from None

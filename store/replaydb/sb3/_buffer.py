"""ReplayBuffer: the stock buffer's interface and samples, on an episode set."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import EllipsisType as Omitted
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from replaydb._client.waiting import DEFAULT_TIMEOUT
from replaydb._core import arguments, settings
from replaydb._core.arrays import Array
from replaydb._core.errors import Empty, InvalidInput, InvalidType, NotFound
from replaydb._core.sizes import Size
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT
from replaydb._store import saves
from replaydb._store.handle import Store
from replaydb._transport.address import resolved
from replaydb.sb3 import _older
from replaydb.sb3._actions import ActionRange
from replaydb.sb3._algorithm import Loading, attach, calling_algorithm
from replaydb.sb3._copying import stock_transitions
from replaydb.sb3._limits import Room
from replaydb.sb3._runs import Runs
from replaydb.sb3._saving import SavedBuffer
from replaydb.sb3._stored import each
from replaydb.sb3._streams import Streams, UsualStep


class ReplayBuffer(SavedBuffer):
    """Stable-Baselines3's replay buffer on a store, so that its transitions outlive the process.

    It stands in for the stock ReplayBuffer, DictReplayBuffer and NStepReplayBuffer. The file is opened at first use.
    The episode set `name` holds actions in the environment's units, and an algorithm has them in [-1, 1].

    >>> from stable_baselines3 import DQN
    >>> buffer = {"replay_buffer_class": replaydb.sb3.ReplayBuffer, "replay_buffer_kwargs": {"path": db}}
    >>> DQN("MlpPolicy", "CartPole-v1", **buffer).learn(20).replay_buffer.size()
    20

    Args:
        path: The store's file, or an open Store.
        n_steps, gamma: For n-step returns. They are the algorithm's, or with no algorithm 1 and 0.99, unless given.
        budget, frame_stack, stack_axis: As in `Store.episodes`.
        memory_limit: As in `replaydb.open`.
        timeout: The seconds that a call waits for a rate limit.
        snapshot: Whether `save_replay_buffer` copies the transitions. If not, the save is a checkpoint in the store.
        keep_saves: How many of the latest such checkpoints stay. By default, all.
        resume: Whether a new model is meant to start with what the set holds.
        evict_others: Whether `buffer_size` also counts, and evicts, the steps that other writers put in the set.
        shrink: Whether a `buffer_size` or `budget` below what the set holds deletes the oldest steps.
        unknown: Refused, unless they are options that an earlier release's saved model has.

    Raises:
        InvalidInput: At first use, if the set holds observations or actions of another shape, or holds steps that
            call for `resume` or `shrink`.
    """

    n_steps: int
    gamma: float
    _given: Mapping[str, Any] = {}  # those of n_steps and gamma that the user gave
    _has_added = False
    _has_n_step_returns = True

    def __init__(
        self, buffer_size: int, observation_space: spaces.Space[Any], action_space: spaces.Space[Any],
        device: torch.device | str = "auto", n_envs: int = 1, optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True, *, path: str | os.PathLike[str] | Store | None = None,
        name: str = "replay", n_steps: int | None = None, gamma: float | None = None,
        budget: Size | Omitted | None = ..., frame_stack: int | Omitted = ...,
        stack_axis: Literal[0, -1] | Omitted = ..., memory_limit: Size = DEFAULT_MEMORY_LIMIT,
        timeout: float | None = DEFAULT_TIMEOUT, snapshot: bool = True, keep_saves: int | None = None,
        resume: bool = False, evict_others: bool = False, shrink: bool = False, **unknown: Any,
    ) -> None:  # fmt: skip
        algorithm = calling_algorithm("_setup_model")
        if algorithm is not None and (algorithm.replay_buffer, algorithm.replay_buffer_class) != (None, type(self)):
            algorithm = None  # this is a second buffer of its own making
        if loading := Loading.of(algorithm) if algorithm else None:
            self._had_env_units = _older.drop_options(unknown)
        if unknown:
            raise InvalidType(f"The buffer has no option {min(unknown)!r}. Take it out of replay_buffer_kwargs.")
        if path is None:
            raise InvalidInput('The buffer needs a file: pass replay_buffer_kwargs={"path": "run.duckdb"}.')
        # The stock ReplayBuffer's own __init__ is what allocates the arrays.
        buffers.BaseBuffer.__init__(self, buffer_size, observation_space, action_space, device, n_envs)
        self._resize(arguments.whole("buffer_size", buffer_size), n_envs)
        self.optimize_memory_usage = optimize_memory_usage  # each observation is stored once anyway
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = 1 if n_steps is None else arguments.whole("n_steps", n_steps, 1)
        self.gamma = 0.99 if gamma is None else float(arguments.number("gamma", gamma, 0, 1))
        self._given = {key: value for key, value in (("n_steps", n_steps), ("gamma", gamma)) if value is not None}
        self._name, self._timeout = arguments.label("name", name), arguments.seconds("timeout", timeout)
        self._settings = settings.checked({"budget": budget, "frame_stack": frame_stack, "stack_axis": stack_axis})
        self._has_dict_obs = isinstance(observation_space, spaces.Dict)
        self._action_dtype = self._maybe_cast_dtype(action_space.dtype)
        self._takes_snapshots, self._saves_kept = saves.checked(snapshot, keep_saves)
        self._resumes = arguments.flag("resume", resume)
        self._evicts_others = arguments.flag("evict_others", evict_others or False)
        self._shrinks = arguments.flag("shrink", shrink)
        self._opening = {"memory_limit": memory_limit}
        self._location = path if isinstance(path, Store) else resolved(path)
        self._forget_connection()
        if algorithm is not None:
            self._join_model(algorithm, loading, path)

    # The algorithm

    def _join_model(self, algorithm: OffPolicyAlgorithm, loading: Loading | None, path: Any) -> None:
        """As the buffer that a model makes for itself, whose options are saved with it."""
        options = {key: value for key, value in algorithm.replay_buffer_kwargs.items() if key != "shrink"}
        if isinstance(path, Store) and not isinstance(location := self._plain_location()[0], Store):
            options["path"] = str(location)
        if loading:
            _older.update_model(algorithm, loading, options)
            self._follow_bookmark(loading, path, trained=algorithm.num_timesteps > 0)
        if loading and "replay_buffer_kwargs" not in loading.overridden:
            for key in self._given.keys() & loading.overridden:
                options[key] = getattr(algorithm, key)
                setattr(self, key, options[key])
        else:
            self._check_agrees_with(algorithm)
        algorithm.replay_buffer_kwargs = options
        self._serve(algorithm)

    def _check_agrees_with(self, algorithm: OffPolicyAlgorithm) -> None:
        in_use = {"n_steps": algorithm.n_steps > 1, "gamma": max(algorithm.n_steps, self.n_steps) > 1}
        for key, value in self._given.items():
            if in_use[key] and value != getattr(algorithm, key):
                raise InvalidInput(
                    f"The buffer was given {key}={value}, but the algorithm has {key}={getattr(algorithm, key)}. "
                    "Give it to the algorithm alone, and the buffer follows."
                )

    def _serve(self, algorithm: OffPolicyAlgorithm) -> None:
        if algorithm.n_steps > 1:
            if not self._has_n_step_returns:
                raise InvalidInput(f"{type(self).__name__} has no n-step returns. Leave out n_steps.")
            self.n_steps = algorithm.n_steps
        if "gamma" not in self._given:
            self.gamma = algorithm.gamma
        self._serves = True
        self._scale_from_now_on()
        attach(algorithm)

    def _scale_from_now_on(self) -> None:
        """Unless a loop of the user's own has filled it, and expects its actions back as it gave them."""
        if not self._scales and not self._has_added:
            self._scales, self._episodes = True, None

    def _look_for_algorithm(self) -> None:
        """For a buffer that was made by hand, and may have been given to a model."""
        if (algorithm := calling_algorithm("_store_transition", "train")) is None:
            return
        if algorithm.replay_buffer is self:
            self._check_agrees_with(algorithm)
            self._serve(algorithm)
        else:
            self._scale_from_now_on()

    # The stock buffer's counters, which count steps of all environments at once

    def size(self) -> int:
        """How many steps of all the environments at once it holds, as the stock buffer counts."""
        return min(self._count() // self.n_envs, self.buffer_size)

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
    def dones(self) -> "_Interrupter":  # type: ignore[override]
        """Under `optimize_memory_usage`, `learn` assigns to this in order to cut the last trajectory."""
        return _Interrupter(self._streams)

    def reset(self) -> None:
        """Delete every transition."""
        self._stop_writing()
        self.episodes.clear()
        if (evicted := self.episodes.stats().evicted) or self._reset_key in self.store.state:
            self.store.state[self._reset_key] = evicted

    # Writing

    def add(
        self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: list[dict[str, Any]]
    ) -> None:
        """Add one step of every environment, with the stock buffer's arguments. It commits within a second."""
        streams = self._start_writing() if self._streams is None else self._streams
        self._make_room(len(streams))
        ends = streams.usual and streams.usual.ends(obs, next_obs, action, reward, done, infos)
        if ends and streams.add_alone(obs, self._stored_actions(action[0, ...]), reward[0], next_obs, ends):
            return
        self._add(streams, obs, next_obs, action, reward, done, infos)

    def _add(self, streams: Streams, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        count = len(streams)
        before, after = self._observed("obs", obs, count, copy=None), self._observed("next_obs", next_obs, count, True)
        actions = _column("action", action, self._action_dtype, (count, *(self.action_space.shape or ())))
        rewards, dones = _column("reward", reward, np.float32, (count,)), _column("done", done, bool, (count,))
        timed_out = _timeouts(infos, count)
        truncated = timed_out if self.handle_timeout_termination else timed_out & dones
        infos = [{}] * count if infos is None or isinstance(infos, Mapping) else [*infos, *[{}] * (count - len(infos))]
        if streams.has_stacks and (ended := [e for e in np.flatnonzero(dones) if "terminal_observation" in infos[e]]):
            streams.mend_frames(before, after, ended)
        outcome = (after, dones & ~timed_out, truncated, self._fields_of(infos))
        streams.add(before, self._stored_actions(actions), rewards, *outcome)

    def _fields_of(self, infos: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]] | None:
        """What is stored of each step's info."""
        return None

    def _start_writing(self) -> Streams:
        if not self._serves:
            self._look_for_algorithm()
        self._check_resuming()
        episodes, capacity = self.episodes, self.buffer_size * self.n_envs
        streams = Streams(episodes, self.n_envs, self.n_steps, capacity, self._timeout)
        room = Room(self.store, episodes, streams, capacity, self._evicts_others)
        room.apply(max(self._most_steps, capacity), self._settings.get("budget", ...), self._shrinks)
        self._join_run()
        if self.n_envs == 1 and not self._has_dict_obs and self._fields_of([{}]) is None and not streams.has_stacks:
            streams.usual = UsualStep(self.observation_space, self._action_dtype, self.action_space.shape)
        self._streams, self._room, self._has_added = streams, room, True
        return streams

    def _make_room(self, count: int) -> None:
        assert self._room is not None
        self._room.make(count)

    def _observed(self, name: str, obs: Any, count: int, copy: bool | None) -> Any:
        space: Any = self.observation_space
        if not self._has_dict_obs:
            return _column(name, obs, space.dtype, (count, *(space.shape or ())), copy)
        return {
            key: _column(f"{name}[{key!r}]", obs[key], part.dtype, (count, *part.shape), copy)
            for key, part in space.spaces.items()
        }

    # Copying

    def copy_from(self, other: buffers.ReplayBuffer) -> int:
        """Add every transition of another buffer, oldest first, commit them, and return how many there were.

        `other` is a stock buffer or one of replaydb's, with any number of environments, and is left as it is.

        Raises:
            InvalidInput: If its observations or actions have another shape, or it is on this same set.
        """
        if not isinstance(other, buffers.ReplayBuffer):
            raise InvalidType(
                f"copy_from takes a replay buffer; got {arguments.brief(other)}. Read a saved one with "
                "stable_baselines3.common.save_util.load_from_pkl(path)."
            )
        self._check_same_spaces(other, "The other buffer's")
        if isinstance(other, SavedBuffer) and other._snapshot is None and other._place == self._place:
            raise InvalidInput(f"Both buffers are {self._place}, so there is nothing to copy.")
        self._streams or self._start_writing()
        self._make_room(other._count() if isinstance(other, SavedBuffer) else other.size() * other.n_envs)
        return self._copy(other)

    def _copy_stock(self, stock: buffers.ReplayBuffer) -> int:
        streams, copied = Streams(self.episodes, stock.n_envs, 1, 0, self._timeout), 0
        try:
            for transition in stock_transitions(stock):
                self._add(streams, *transition)
                copied += stock.n_envs
        finally:
            streams.interrupt()
        return copied

    # Continuous actions

    @cached_property
    def _action_range(self) -> ActionRange | None:
        return ActionRange.of(self.action_space)

    def _stored_actions(self, actions: Array) -> Array:
        return self._action_range.unscaled(actions) if self._scales and self._action_range else actions

    def _actions(self, stored: Array) -> Array:
        actions = stored.astype(self._action_dtype, copy=False)
        if self._scales and self._action_range:
            actions = self._action_range.scaled(actions)
        return actions.reshape(-1, self.action_dim)

    # Sampling

    def _start_sampling(self, batch_size: int) -> int:
        if not self._serves:
            self._look_for_algorithm()
        if self._serves and not self._resumes:
            self._check_resuming()
        return arguments.whole("batch_size", batch_size)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw from all that the episode set holds, whichever process wrote it."""
        n = self._start_sampling(batch_size)
        if self.n_steps == 1:
            steps = self.episodes.sample(n, rng=seed(), timeout=self._timeout)
            rewards = self._normalize_reward(steps["reward"].astype(np.float32, copy=False).reshape(-1, 1), env)
            return self._tensors(steps, rewards, None, env)
        batch = self.episodes.sequences(n, self.n_steps, rng=seed(), pad=True, timeout=self._timeout)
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


def seed() -> int:
    return arguments.DrawnSeed(np.random.random() * 2**53)  # the algorithm's `seed` is in numpy's global state


def _timeouts(infos: Any, count: int) -> Array:
    """From Stable-Baselines3's list of dicts, or Gymnasium's dict of columns, which CleanRL passes on."""
    if isinstance(infos, Mapping):
        return _column("TimeLimit.truncated", infos.get("TimeLimit.truncated", False), bool, (count,))
    flags = np.zeros(count, bool)
    if infos is not None:
        flags[[env for env, info in enumerate(infos[:count]) if info.get("TimeLimit.truncated")]] = True
    return flags


def _column(name: str, values: Any, dtype: Any, shape: tuple[int, ...], copy: bool | None = None) -> Array:
    """The values as the stock buffer's array would take them."""
    array = np.array(values, dtype, copy=copy)
    try:
        if array.shape == shape:
            return array
        return array.reshape(shape) if array.size == np.prod(shape) else np.broadcast_to(array, shape).copy()
    except ValueError:
        raise InvalidInput(f"{name} must have shape {shape}, with a row for each env; got {array.shape}.") from None

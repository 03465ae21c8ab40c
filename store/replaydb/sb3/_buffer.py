"""ReplayBuffer: the stock buffer's interface and samples, on an episode set."""

import os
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
from replaydb._errors import Empty, FileMissing, InvalidInput, NotFound
from replaydb._handles import opening
from replaydb._handles.episodes.episode_set import Episodes
from replaydb._handles.store import Store
from replaydb._handles.waiting import DEFAULT_TIMEOUT
from replaydb._protocol import DEFAULT_MEMORY_LIMIT
from replaydb.sb3._ahead import DrawnAhead, seed
from replaydb.sb3._runs import Runs
from replaydb.sb3._streams import Streams


class ReplayBuffer(buffers.ReplayBuffer):
    """Give it as `replay_buffer_class`, with `replay_buffer_kwargs={"path": "run.duckdb"}`.

    It stands in for the stock ReplayBuffer, DictReplayBuffer and, given `n_steps` and `gamma`,
    NStepReplayBuffer. `path` may also be an open Store. The file is opened at first use, and what the episode
    set `name` already holds is kept. `budget`, `frame_stack` and `stack_axis` are those of `Store.episodes`.
    """

    def __init__(
        self, buffer_size: int, observation_space: spaces.Space[Any], action_space: spaces.Space[Any],
        device: torch.device | str = "auto", n_envs: int = 1, optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True, *, path: str | os.PathLike[str] | Store | None = None,
        name: str = "replay", n_steps: int = 1, gamma: float = 0.99, budget: Size | Omitted | None = ...,
        frame_stack: int | Omitted = ..., stack_axis: Literal[0, -1] | Omitted = ...,
        memory_limit: Size = DEFAULT_MEMORY_LIMIT, timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:  # fmt: skip
        if path is None:
            raise InvalidInput('The buffer needs a file: pass replay_buffer_kwargs={"path": "run.duckdb"}.')
        # The stock ReplayBuffer's own __init__ is what allocates the arrays.
        buffers.BaseBuffer.__init__(self, buffer_size, observation_space, action_space, device, n_envs)
        self.buffer_size = max(arguments.whole("buffer_size", buffer_size) // n_envs, 1)
        self.optimize_memory_usage = optimize_memory_usage  # each observation is stored once anyway
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = arguments.whole("n_steps", n_steps, 1), arguments.number("gamma", gamma, 0, 1)
        self._name, self._timeout = arguments.label("name", name), arguments.seconds("timeout", timeout)
        self._settings = settings.checked({"budget": budget, "frame_stack": frame_stack, "stack_axis": stack_axis})
        self._memory_limit, self._was_used = memory_limit, False
        self._has_dict_obs = isinstance(observation_space, spaces.Dict)
        self._action_dtype = self._maybe_cast_dtype(action_space.dtype)
        self._location = path if isinstance(path, Store) else resolved(path)
        self._forget_connection()

    def _forget_connection(self) -> None:
        self._store: Store | None = None
        self._episodes: Episodes | None = None
        self._streams: Streams | None = None
        self._ahead: DrawnAhead | None = None

    # The store

    @property
    def store(self) -> Store:
        """The open store, for `sql` and `state`."""
        if self._store is None:
            if isinstance(self._location, Store):
                self._store = self._location
            elif self._was_used and not self._location.exists():
                raise FileMissing(
                    f"This buffer's transitions are in {self._location}, which is gone. A saved buffer only "
                    "points to its file: put the file back, or make a new buffer with the file's new path."
                )
            else:
                self._store = opening.open(self._location, memory_limit=self._memory_limit)
        return self._store

    @property
    def episodes(self) -> Episodes:
        """The episode set that holds the transitions."""
        if self._episodes is None:
            self._episodes = self._open()
        return self._episodes

    def _open(self, **limits: Any) -> Episodes:
        """Limits evict, so only a buffer that adds applies its own: loading a model to look at it loses nothing."""
        meaning = {key: value for key, value in self._settings.items() if key != "budget"}
        episodes = self.store.episodes(self._name, **meaning)
        if "obs" in (fields := episodes.fields):
            self._check_spaces(episodes, fields)
        self._was_used = True
        return self.store.episodes(self._name, **limits) if limits else episodes

    def _check_spaces(self, episodes: Episodes, fields: dict[str, Any]) -> None:
        held = episodes.get([])
        for name, space in (("obs", self.observation_space), ("action", self.action_space)):
            if name not in fields:
                continue
            found = _each(held[name], lambda column: column.shape[1:])
            wanted = {key: part.shape for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape
            if found != wanted:
                raise InvalidInput(
                    f"{episodes!r} holds {name} of shape {found}, but this environment's is {wanted}. "
                    'Give another "path" or "name" in replay_buffer_kwargs.'
                )

    def close(self) -> None:
        """Commit, mark the open episodes as interrupted, and let go of the file. Any later use opens it again."""
        if self._streams is not None:
            self._streams.interrupt()
        if self._store is not None:
            self._store.flush() if self._store is self._location else self._store.close()
        self._forget_connection()

    def __getstate__(self) -> dict[str, Any]:
        """`save_replay_buffer` commits, and saves where the transitions are rather than a second copy."""
        if self._store is not None:
            self._store.flush()
        return self.__dict__ | dict.fromkeys(["_store", "_episodes", "_streams", "_ahead"])

    # The stock buffer's counters, which count steps of all environments at once

    def size(self) -> int:
        return min(len(self.episodes) // self.n_envs, self.buffer_size)

    @property
    def full(self) -> bool:
        return self.size() == self.buffer_size

    @full.setter
    def full(self, value: bool) -> None:
        self._refuse_to_set("full")

    @property
    def pos(self) -> int:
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
        streams, count = self._streams or self._start_writing(), self.n_envs
        before, after = self._per_env("obs", obs), self._per_env("next_obs", next_obs)
        actions = _column("action", action, self._action_dtype, (count, *(self.action_space.shape or ())))
        rewards = _column("reward", reward, np.float32, (count,))
        dones = _column("done", done, bool, (count,)).tolist()
        for index in range(count):  # all beginnings first, so that steps are evicted in the order they came
            streams.start_from(index, before[index])
        for index, ended in enumerate(dones):
            timed_out = index < len(infos) and bool(infos[index].get("TimeLimit.truncated"))
            truncated = timed_out and (ended or self.handle_timeout_termination)
            step = (actions[index, ...], rewards[index], after[index], ended and not timed_out, truncated)
            streams.step(index, *step)
            if self._ahead is not None:
                self._ahead.note((before[index], *step))

    def _start_writing(self) -> Streams:
        capacity = self.buffer_size * self.n_envs
        self._episodes = self._open(capacity=capacity, budget=self._settings.get("budget", ...))
        self._streams = Streams(self._episodes, self.n_envs, self.n_steps, capacity, self._timeout)
        self._ahead = DrawnAhead(self._episodes, self._timeout) if self.n_steps == 1 else None
        return self._streams

    def _per_env(self, name: str, obs: Any) -> list[Any]:
        space: Any = self.observation_space
        count = self.n_envs
        if not self._has_dict_obs:
            column = _column(name, obs, space.dtype, (count, *(space.shape or ())))
            return [column[index, ...] for index in range(count)]
        columns = {
            key: _column(f"{name}[{key!r}]", obs[key], part.dtype, (count, *part.shape))
            for key, part in space.spaces.items()
        }
        return [{key: column[index, ...] for key, column in columns.items()} for index in range(count)]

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
            self._tensor(steps["action"].astype(self._action_dtype, copy=False).reshape(-1, self.action_dim)),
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
        return _each(self._normalize_obs(obs, env), self._tensor)

    def _tensor(self, array: Array) -> torch.Tensor:
        tensor = torch.from_numpy(array)  # a batch belongs to its caller, so it needs no copy
        return tensor if self.device.type == "cpu" else tensor.to(self.device)


class _Interrupter:
    def __init__(self, streams: Streams | None) -> None:
        self._streams = streams

    def __setitem__(self, place: object, done: object) -> None:
        if self._streams is not None:
            self._streams.interrupt()


def _each(values: Any, change: Any) -> Any:
    return {key: change(part) for key, part in values.items()} if isinstance(values, dict) else change(values)


def _column(name: str, values: Any, dtype: Any, shape: tuple[int, ...]) -> Array:
    """A copy of the values, as the stock buffer's array would take them."""
    array = np.array(values, dtype)
    try:
        if array.shape == shape:
            return array
        return array.reshape(shape) if array.size == np.prod(shape) else np.broadcast_to(array, shape)
    except ValueError:
        raise InvalidInput(f"{name} must have shape {shape}, with a row for each env; got {array.shape}.") from None

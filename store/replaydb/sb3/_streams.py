"""Stable-Baselines3's loose transitions, written as episodes."""

from collections import OrderedDict
from typing import Any

import numpy as np
from gymnasium import spaces

from replaydb._core.arrays import Array
from replaydb._features.episodes.frames import same_rows
from replaydb._features.episodes.handle import Episodes

OWN_STREAMS = "sb3-"  # the start of their names, by which a buffer tells its steps from those of other writers
CAPACITIES = "sb3-capacity"  # of the state: the capacity that a buffer last gave to each set


class UsualStep:
    """What an algorithm with one environment passes to `add` nearly every time, which needs no converting."""

    def __init__(self, observations: spaces.Space[Any], action_dtype: Any, action_shape: Any) -> None:
        obs = observations.dtype, observations.shape
        forms = [obs, obs, (action_dtype, action_shape), (np.float32, ()), (bool, ())]
        self._forms = [(np.ndarray, np.dtype(dtype), (1, *(shape or ()))) for dtype, shape in forms]

    def ends(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any
    ) -> tuple[bool, bool] | None:
        """Whether it terminated and whether it was truncated, or None unless all has its usual type and shape."""
        try:
            forms = [(type(given), given.dtype, given.shape) for given in (obs, next_obs, action, reward, done)]
            ended, timed_out = done.item(), bool(infos[0].get("TimeLimit.truncated"))
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        return (ended and not timed_out, timed_out) if forms == self._forms and ended >= timed_out else None


class Streams:
    """The episodes of all the environments. An observation is a column, or a dict of them.

    A transition that does not start where the last one ended begins a new episode. Stable-Baselines3 sums
    n-step returns over such a break, so `sequels` maps each broken episode to the ids of the steps after it.
    """

    def __init__(self, episodes: Episodes, n_envs: int, n_steps: int, capacity: int, timeout: float | None) -> None:
        self.sequels: OrderedDict[int, list[int]] = OrderedDict()
        self.usual: UsualStep | None = None
        self._writer = episodes.vector_writer(n_envs, stream=OWN_STREAMS.removesuffix("-"))
        self._reached: list[Array] = []  # the parts of the last observations
        self._is_cut = np.ones(n_envs, bool)  # the next step begins an episode, wherever it starts
        self._has_ended = False  # the last step was added alone, and ended its episode
        self._unfilled: dict[int, list[list[int]]] = {}  # by environment, the sequels that are still too short
        self._sequel_length, self._capacity, self._timeout = n_steps - 1, capacity, timeout
        self._settings = episodes._encoder.current().settings

    def __len__(self) -> int:
        return len(self._writer)

    @property
    def has_stacks(self) -> bool:
        return self._settings.frame_stack > 1

    def mend_frames(self, obs: Any, terminal: Any, envs: list[Any]) -> None:
        """Give these terminal stacks the older frames of `obs`, since VecNormalize rounds and clips them."""
        depth, axis = self._settings.frame_stack, self._settings.stack_axis or 1
        for before, after in zip(_parts(obs), _parts(terminal), strict=True):
            older, newest = np.split(before[envs], depth, axis)[1:], np.split(after[envs], depth, axis)[-1]
            after[envs] = np.concatenate([*older, newest], axis)

    def add(
        self, obs: Any, actions: Array, rewards: Array, next_obs: Any, terminated: Array, truncated: Array, fields: Any
    ) -> None:
        """It keeps `next_obs`."""
        self._has_ended = False
        self._start_from(obs)
        steps = self._writer.step(actions, rewards, next_obs, terminated, truncated, fields, timeout=self._timeout)
        self._reached, self._is_cut[:] = _parts(next_obs), False
        for env, unfilled in list(self._unfilled.items()):
            for sequel in unfilled:
                sequel.append(steps.item(env))
            unfilled[:] = [sequel for sequel in unfilled if len(sequel) < self._sequel_length]
            if terminated[env] or truncated[env] or not unfilled:
                del self._unfilled[env]

    def _start_from(self, obs: Any) -> None:
        episodes = self._writer.episodes
        begins = self._is_cut | (episodes < 0)
        for reached, part in zip(self._reached, _parts(obs), strict=False):
            begins |= ~same_rows(reached, part)
        if not np.count_nonzero(begins):
            return
        for env in np.flatnonzero(begins & (episodes >= 0)).tolist() if self._sequel_length else ():
            self._unfilled.setdefault(env, []).append(self.sequels.setdefault(episodes.item(env), []))
            if len(self.sequels) > self._capacity:
                self.sequels.popitem(last=False)
        self._is_cut = begins
        self._writer.reset(obs, mask=begins)

    def add_alone(self, obs: Array, action: Array, reward: Any, next_obs: Array, ends: tuple[bool, bool]) -> bool:
        """The same for a usual step of the only environment. False if it takes more than that."""
        if self._has_ended and not self._unfilled:
            self._writer.reset(obs)
            self._reached, self._is_cut[0], self._has_ended = [obs.copy()], False, False
        if self._unfilled or self._is_cut.item() or self._reached[0].tobytes() != obs.tobytes():
            return False
        if added := self._writer._step_alone(action, reward, next_obs[0, ...], *ends):
            self._reached[0], self._has_ended = next_obs.copy(), ends[0] or ends[1]
        return added

    def cut(self, episodes: Array) -> None:
        """Where one of these episodes is open, the next step begins another."""
        self._is_cut |= np.isin(self._writer.episodes, episodes)

    def interrupt(self) -> None:
        self._writer.close()
        self._unfilled.clear()


def _parts(obs: Any) -> list[Array]:
    return list(obs.values()) if type(obs) is dict else [obs]

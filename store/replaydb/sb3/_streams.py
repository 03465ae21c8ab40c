"""Stable-Baselines3's loose transitions, written as episodes."""

from collections import OrderedDict
from typing import Any

import numpy as np
from gymnasium import spaces

from replaydb._core.arrays import Array
from replaydb._features.episodes.handle import Episodes

OWN_STREAMS = "sb3-"  # the start of their names, by which a buffer tells its steps from those of other writers
CAPACITIES = "sb3-capacity"  # of the state: the capacity that a buffer last gave to each set


class UsualStep:
    """What an algorithm with one environment passes to `add` nearly every time, which needs no converting."""

    def __init__(self, observations: spaces.Space[Any], action_dtype: Any, action_shape: Any) -> None:
        obs = observations.dtype, observations.shape
        forms = [obs, obs, (action_dtype, action_shape), (np.float32, ()), (bool, ())]
        self._forms = [(np.ndarray, np.dtype(dtype), (1, *(shape or ()))) for dtype, shape in forms]

    def holds(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> bool:
        """Whether the values have their usual types and shapes, and the episode goes on."""
        try:
            forms = [(type(given), given.dtype, given.shape) for given in (obs, next_obs, action, reward, done)]
            return forms == self._forms and not (done.item() or infos[0].get("TimeLimit.truncated"))
        except (AttributeError, LookupError, TypeError):
            return False


class Streams:
    """One writer for each environment.

    A transition that does not start where the last one ended begins a new episode. Stable-Baselines3 sums
    n-step returns over such a break, so `sequels` maps each broken episode to the ids of the steps after it.
    """

    def __init__(self, episodes: Episodes, n_envs: int, n_steps: int, capacity: int, timeout: float | None) -> None:
        self.sequels: OrderedDict[int, list[int]] = OrderedDict()
        self.usual: UsualStep | None = None
        self._writers = [episodes.writer(f"{OWN_STREAMS}{index}") for index in range(n_envs)]
        self._reached: list[Any] = [None] * n_envs  # the bytes of each open episode's last observation
        self._unfilled: list[list[list[int]]] = [[] for _ in range(n_envs)]
        self._sequel_length, self._capacity, self._timeout = n_steps - 1, capacity, timeout
        self._settings = episodes._encoder.current().settings

    def __len__(self) -> int:
        return len(self._writers)

    def with_exact_frames(self, obs: Any, terminal: Any) -> Any:
        """A terminal stack whose older frames are those of `obs`, since VecNormalize rounds and clips them."""
        if (depth := self._settings.frame_stack) == 1:
            return terminal
        if isinstance(obs, dict):
            return {key: self.with_exact_frames(obs[key], terminal[key]) for key in obs}
        axis = self._settings.stack_axis
        return np.concatenate([*np.split(obs, depth, axis)[1:], np.split(terminal, depth, axis)[-1]], axis)

    def start_from(self, index: int, obs: Any) -> None:
        writer = self._writers[index]
        episode = writer.episode
        if episode is not None and self._reached[index] == _bytes_of(obs):
            return
        if episode is not None and self._sequel_length:
            self._unfilled[index].append(self.sequels.setdefault(episode, []))
            if len(self.sequels) > self._capacity:
                self.sequels.popitem(last=False)
        self._reached[index] = None
        writer.reset(obs)

    def step(
        self, index: int, action: Any, reward: Any, next_obs: Any, terminated: bool, truncated: bool,
        fields: dict[str, Any] | None = None,
    ) -> None:  # fmt: skip
        step = self._writers[index].step(action, reward, next_obs, terminated, truncated, fields, timeout=self._timeout)
        self._reached[index] = _bytes_of(next_obs)
        if unfilled := self._unfilled[index]:
            for sequel in unfilled:
                sequel.append(step)
            ended = terminated or truncated
            unfilled[:] = [] if ended else [sequel for sequel in unfilled if len(sequel) < self._sequel_length]

    def carry_on(self, obs: Array, action: Array, reward: Any, next_obs: Array) -> bool:
        """Add a step in the middle of the first stream's episode, if it starts where the last one ended."""
        writer = self._writers[0]
        if self._unfilled[0] or writer.episode is None or self._reached[0] != obs.tobytes():
            return False
        writer.step(action, reward, next_obs, timeout=self._timeout)
        self._reached[0] = next_obs.tobytes()
        return True

    def cut(self, episodes: set[int]) -> None:
        """Where one of these episodes is open, the next step begins another."""
        for index, writer in enumerate(self._writers):
            if writer.episode in episodes:
                self._reached[index] = None

    def interrupt(self) -> None:
        for writer, unfilled in zip(self._writers, self._unfilled, strict=True):
            writer.close()
            unfilled.clear()


def _bytes_of(obs: Any) -> Any:
    return [part.tobytes() for part in obs.values()] if type(obs) is dict else obs.tobytes()

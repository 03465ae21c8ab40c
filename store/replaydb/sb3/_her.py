"""HerReplayBuffer: Stable-Baselines3's hindsight replay, on an episode set."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy

from replaydb._client.batch import Batch
from replaydb._core import arguments
from replaydb._core.arrays import Array
from replaydb._core.errors import Empty, InvalidInput, InvalidType
from replaydb._core.rows.fields import nest
from replaydb._features.episodes.hindsight import ACHIEVED, DESIRED, Hindsight
from replaydb.sb3._buffer import ReplayBuffer, seed

_INFO = "info"  # the field that holds each step's info, under `copy_info_dict`


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """Give it as `replay_buffer_class`, in place of Stable-Baselines3's class of the same name.

        buffer = {"path": "run.duckdb", "n_sampled_goal": 4, "goal_selection_strategy": "future"}
        model = DQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=buffer)

    Only episodes that have ended are sampled, and one that a kill interrupted counts as ended.

    Args:
        env: Its first environment's `compute_reward` gives the rewards for new goals.
        n_sampled_goal: How many transitions of a batch get a new goal, for each that keeps its own.
        goal_selection_strategy: "future", "final" or "episode", as in `replaydb.Hindsight`.
        copy_info_dict: Whether to store each step's info, and pass it to `compute_reward`.
        options: `path`, and the others of `replaydb.sb3.ReplayBuffer` except `n_steps`.

    Raises:
        InvalidInput: If observations are not dicts with "achieved_goal" and "desired_goal" of one shape.
        Empty: From `sample`, until an episode has ended.
    """

    _has_n_step_returns = False

    def __init__(
        self, buffer_size: int, observation_space: spaces.Dict, action_space: spaces.Space[Any], env: VecEnv,
        device: torch.device | str = "auto", n_envs: int = 1, optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True, n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future", copy_info_dict: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        _check_goals(observation_space)
        if options.get("n_steps") not in (None, 1):
            raise InvalidInput("HerReplayBuffer has no n-step returns. Leave out n_steps.")
        self.env = env
        self.n_sampled_goal = arguments.whole("n_sampled_goal", n_sampled_goal)
        self.her_ratio = 1 - 1 / (self.n_sampled_goal + 1)
        self.goal_selection_strategy = _strategy(goal_selection_strategy)
        self.copy_info_dict = arguments.flag("copy_info_dict", copy_info_dict)
        super().__init__(
            buffer_size, observation_space, action_space, device, n_envs, optimize_memory_usage,
            handle_timeout_termination, **options,
        )  # fmt: skip

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"env": None}  # `load_replay_buffer` sets it again

    # Writing

    def _fields_of(self, infos: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]] | None:
        if not self.copy_info_dict:
            return None
        return [{_INFO: {key: value for key, value in info.items() if key != "terminal_observation"}} for info in infos]

    def truncate_last_trajectory(self) -> None:
        """End the open episodes as interrupted, so that they can be sampled."""
        if self._streams is not None:
            self._streams.interrupt()

    # Sampling

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Transitions of episodes that have ended, whoever wrote them. The last of the batch have new goals."""
        n = self._start_sampling(batch_size)
        relabelled = int(self.her_ratio * n)
        batch = self._draw(n, relabelled)
        rewards = batch["reward"].astype(np.float32).reshape(-1, 1)
        if relabelled:
            rewards[-relabelled:] = self._new_rewards(batch, relabelled)
        return self._tensors(batch, self._normalize_reward(rewards, env), None, env)

    def _draw(self, n: int, relabelled: int) -> Batch:
        """With new goals. Their rewards are left at zero, since Hindsight's function is given no infos."""
        strategy: Any = self.goal_selection_strategy.name.lower()
        hindsight = Hindsight(
            lambda achieved, _: np.zeros(len(achieved)), strategy=strategy, share=relabelled / max(n, 1)
        )
        try:
            return self.episodes.sample(n, rng=seed(), hindsight=hindsight, timeout=self._timeout)
        except Empty:
            raise Empty(
                f"No episode of {self._place} has ended yet, so there are no goals to take. Set learning_starts "
                "above the longest episode's length times the number of environments."
            ) from None

    def _new_rewards(self, batch: Batch, count: int) -> Array:
        """Of the last `count` transitions, as a column."""
        if self.env is None:
            raise InvalidInput("The buffer needs an environment to compute rewards. Call set_env(env) first.")
        achieved, desired = (self._goals(key, batch["next_obs"][key][-count:]) for key in (ACHIEVED, DESIRED))
        infos = _infos(batch, count) if self.copy_info_dict and _INFO in batch else [{} for _ in range(count)]
        (returned,) = self.env.env_method("compute_reward", achieved, desired, np.array(infos), indices=[0])
        if np.size(returned) != count:
            raise InvalidInput(
                f"The environment's compute_reward was given {count} goals, so it must return {count} numbers; got "
                f"shape {np.shape(returned)}. Reduce over a goal's own axes only."
            )
        return np.reshape(returned, (count, 1))

    def _goals(self, key: str, stored: Array) -> Array:
        """In the dtype and shape that the stock buffer would pass on."""
        return stored.astype(self.observation_space[key].dtype).reshape(-1, *self.obs_shape[key])


def _check_goals(space: spaces.Space[Any]) -> None:
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    if ACHIEVED not in parts or DESIRED not in parts or parts[ACHIEVED].shape != parts[DESIRED].shape:
        raise InvalidInput(
            f"Hindsight replay needs a Dict observation space with {ACHIEVED!r} and {DESIRED!r} of one shape; got "
            f"{arguments.brief(space)}. For other environments, use replaydb.sb3.ReplayBuffer."
        )


def _strategy(given: GoalSelectionStrategy | str) -> GoalSelectionStrategy:
    if isinstance(given, GoalSelectionStrategy):
        return given
    if not isinstance(given, str):
        raise InvalidType(f"goal_selection_strategy must be a name, such as 'future'; got {arguments.brief(given)}.")
    arguments.one_of("goal_selection_strategy", given.lower(), tuple(KEY_TO_GOAL_STRATEGY))
    return KEY_TO_GOAL_STRATEGY[given.lower()]


def _infos(batch: Batch, count: int) -> list[dict[str, Any]]:
    """Of the last `count` transitions, each with the keys that its own step had."""
    columns = [(path[1:], values, batch.present(*path)) for path, values in batch._raw.items() if path[0] == _INFO]
    return [
        nest((path, values[row]) for path, values, present in columns if present[row])
        for row in range(len(batch) - count, len(batch))
    ]

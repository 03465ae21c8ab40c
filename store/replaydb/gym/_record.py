"""Wrappers that record every transition of an environment as episodes."""

from collections.abc import Iterable
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from replaydb._client.waiting import DEFAULT_TIMEOUT
from replaydb._core import arguments
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._features.episodes.handle import Episodes
from replaydb.gym._references import Reference, followed
from replaydb.gym._spaces import batch_copier, copier, info_fields, same_in, with_final_observations

Info = dict[str, Any]


def _autoreset_wrappers(env: gymnasium.Env[Any, Any]) -> list[gymnasium.wrappers.Autoreset[Any, Any]]:
    """Those around one environment. While a wrapper's `autoreset` is true, the next step is only a reset."""
    found = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            found.append(env)
        env = env.env
    return found


def _mode_of(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Some classes write the mode into a `metadata` that all their instances share, so the attribute goes first."""
    base = env.unwrapped
    declared = env.metadata.get("autoreset_mode")
    if declared == base.metadata.get("autoreset_mode"):  # otherwise a wrapper has changed the mode
        declared = getattr(base, "autoreset_mode", declared)
    return AutoresetMode(declared or AutoresetMode.NEXT_STEP)


def _checked(episodes: Episodes) -> Episodes:
    if not isinstance(episodes, Episodes):
        raise InvalidType(f"episodes must come from db.episodes(name); got {arguments.brief(episodes)}.")
    return episodes


def _no_observation(stream: str) -> InvalidInput:
    return InvalidInput(f"Stream {stream!r} has no observation to step from. Call reset().")


def _info_keys(info: Iterable[str]) -> tuple[str, ...]:
    if isinstance(info, str) or not isinstance(info, Iterable):
        raise InvalidType(f"info must be a list of keys, such as ['lives']; got {arguments.brief(info)}.")
    return tuple(arguments.label("A key of info", key) for key in info)


def _check_not_recorded(env: Any, episodes: Episodes) -> None:
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        if isinstance(env, RecordEpisodes | RecordVectorEpisodes) and repr(env._episodes) == repr(episodes):
            raise InvalidInput(
                f"The environment already records to {episodes!r}, which would get each step twice. Wrap it once, or "
                "record to another set."
            )
        env = env.env


class RecordEpisodes(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """A wrapper that writes every transition of `env` to an episode set, and changes nothing that it returns.

    >>> import gymnasium
    >>> with replaydb.gym.RecordEpisodes(gymnasium.make("CartPole-v1"), db.episodes("cartpole")) as env:
    ...     obs, info = env.reset()
    ...     outcome = env.step(0)
    >>> len(db["cartpole"])
    1

    Args:
        episodes, stream: The episode set, and the name of this environment in it.
        info: The keys of each step's info to keep as fields.
        timeout: The seconds that a step waits for a rate limit, before it raises Timeout.
    """

    def __init__(
        self, env: gymnasium.Env[Any, Any], episodes: Episodes, stream: str = "env", *, info: Iterable[str] = (),
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:  # fmt: skip
        if not isinstance(env, gymnasium.Env):
            raise InvalidType(
                f"env must be a gymnasium.Env; got {arguments.brief(env)}. For a VectorEnv, use RecordVectorEpisodes."
            )
        self._keys, episodes = _info_keys(info), followed(episodes)
        self._writer = _checked(episodes).writer(stream)
        self._copy_obs, self._timeout = copier("obs", env.observation_space), arguments.seconds("timeout", timeout)
        self._obs: Any = None  # an episode begins with it at its first step, so a reset alone leaves no empty one
        _check_not_recorded(env, episodes)
        self._copy_action = copier("action", env.action_space)
        self._episodes, self._autoresets = episodes, _autoreset_wrappers(env)
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, episodes=Reference.to(episodes), stream=stream, info=self._keys, timeout=timeout,
            _disable_deepcopy=True,
        )  # fmt: skip
        gymnasium.Wrapper.__init__(self, env)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._interrupt()
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs = self._copy_obs(obs)
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        if self._autoresets and any(wrapper.autoreset for wrapper in self._autoresets):
            self._interrupt()
            outcome = self.env.step(action)
            self._obs = self._copy_obs(outcome[0])
            return outcome
        taken, writer = self._copy_action(action), self._writer  # first, since an environment may clip it in place
        obs, reward, terminated, truncated, info = self.env.step(action)
        before, self._obs = self._obs, None
        if before is None:
            raise _no_observation(writer.stream)
        try:
            self._obs, fields = self._copy_obs(obs), {key: info.get(key) for key in self._keys} or None
            if writer.episode is None:
                writer.reset(before)
            writer.step(taken, reward, self._obs, bool(terminated), bool(truncated), fields, timeout=self._timeout)
        except BaseException:
            writer.close()  # the environment has moved on, so the next step must not join the last one stored
            raise
        return obs, reward, terminated, truncated, info

    def _interrupt(self) -> None:
        self._obs = None
        self._writer.close()

    def close(self) -> None:
        """Mark the open episode as interrupted, and close the environment. The store stays open."""
        try:
            self._interrupt()
        finally:
            self.env.close()


class RecordVectorEpisodes(VectorWrapper):
    """A wrapper that writes every transition of the vector environment `env`, in any autoreset mode.

    `episodes`, `info` and `timeout` are as in `RecordEpisodes`. The streams are named `stream` with "-0", "-1"...

    >>> import gymnasium
    >>> envs = replaydb.gym.RecordVectorEpisodes(gymnasium.make_vec("CartPole-v1", 4), db.episodes("cartpole"))
    >>> obs, infos = envs.reset()
    >>> outcome = envs.step(np.zeros(4, int))
    >>> envs.close()
    >>> len(db["cartpole"])
    4
    """

    def __init__(
        self, env: VectorEnv[Any, Any, Any], episodes: Episodes, stream: str = "env", *, info: Iterable[str] = (),
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:  # fmt: skip
        if not isinstance(env, VectorEnv):
            raise InvalidType(
                f"env must be a gymnasium.vector.VectorEnv; got {arguments.brief(env)}. "
                "For one environment, use RecordEpisodes."
            )
        super().__init__(env)
        self._keys, self._mode = _info_keys(info), _mode_of(env)
        self._writer = _checked(episodes).vector_writer(env.num_envs, stream=stream)
        self._copy_obs = batch_copier("obs", env.single_observation_space)
        self._copy_actions = batch_copier("action", env.single_action_space)
        for recorded in (env, *getattr(env.unwrapped, "envs", ())):
            _check_not_recorded(recorded, episodes)
        self._episodes, self._timeout = episodes, arguments.seconds("timeout", timeout)
        self._obs: Any = None  # an episode begins with it at its first step, so a reset alone leaves no empty one
        self._resetting = np.zeros(env.num_envs, bool)  # whose next step is only a reset

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        mask = (options or {}).get("reset_mask")  # first, since Gymnasium takes it out of the dict
        obs, infos = self.env.reset(seed=seed, options=options)
        before, self._obs = self._obs, self._copy_obs(obs)
        if mask is None or before is None or not self._obeyed(mask := np.asarray(mask, bool), before):
            mask = np.ones(self.num_envs, bool)
        self._resetting = self._resetting & ~mask
        self._writer.close(mask=mask)
        return obs, infos

    def _obeyed(self, mask: Any, before: Any) -> bool:
        """Whether a reset left the environments outside its mask where they were. Natively vectorised ones may not."""
        return isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv) or same_in(~mask, before, self._obs)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        taken, writer = self._copy_actions(actions), self._writer  # first, since an environment may clip them in place
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        try:
            before, self._obs, stepping = self._obs, None, ~self._resetting
            flags = np.asarray(terminated, bool), np.asarray(truncated, bool)
            ended = flags[0] | flags[1]
            if self._mode is AutoresetMode.NEXT_STEP:
                self._resetting = ended
            self._obs = led_to = self._copy_obs(obs)
            if before is None:
                raise _no_observation(writer.stream)
            if (replaced := ended & (self._mode is AutoresetMode.SAME_STEP)).any():
                space = self.env.single_observation_space
                led_to = with_final_observations(self._copy_obs(obs), infos, replaced, space)
            fields = info_fields(infos, self._keys, replaced) if self._keys else None
            writer.reset(before, mask=stepping & (writer.episodes < 0))
            writer.step(taken, rewards, led_to, *flags, fields, mask=stepping, timeout=self._timeout)
        except BaseException:
            writer.close()  # the environments have moved on, so their next steps must not join the last ones stored
            raise
        return obs, rewards, terminated, truncated, infos

    def close(self, **options: Any) -> None:
        """Mark the open episodes as interrupted, and close the environments with `options`. The store stays open."""
        try:
            self._obs = None
            self._writer.close()
        finally:
            self.env.close(**options)

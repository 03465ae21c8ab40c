"""Finding out when an environment resets without being told to, or when it was told not to."""

from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv


def autoreset_wrappers(env: gymnasium.Env[Any, Any]) -> list[gymnasium.wrappers.Autoreset[Any, Any]]:
    """Those around one environment. While a wrapper's `autoreset` is true, the next step is only a reset."""
    found = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            found.append(env)
        env = env.env
    return found


def mode_of(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Some classes write the mode into a `metadata` that all their instances share, so the attribute goes first."""
    base = env.unwrapped
    declared = env.metadata.get("autoreset_mode")
    if declared == base.metadata.get("autoreset_mode"):  # otherwise a wrapper has changed the mode
        declared = getattr(base, "autoreset_mode", declared)
    return AutoresetMode(declared or AutoresetMode.NEXT_STEP)


def always_obeys_reset_mask(env: VectorEnv[Any, Any, Any]) -> bool:
    """Natively vectorised environments may ignore the option, and reset everything."""
    return isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)

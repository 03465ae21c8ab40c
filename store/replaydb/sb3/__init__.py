"""A replay buffer for Stable-Baselines3's off-policy algorithms."""

from replaydb._core.extras import needs_extra

with needs_extra("sb3", "stable_baselines3", "gymnasium", "torch"):
    from replaydb.sb3._buffer import ReplayBuffer

ReplayBuffer.__module__ = __name__  # saved models name the class, so it must be by its public name

__all__ = ["ReplayBuffer"]

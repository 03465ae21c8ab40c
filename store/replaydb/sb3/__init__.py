"""Replay buffers for Stable-Baselines3's off-policy algorithms."""

from replaydb._core.extras import needs_extra

with needs_extra("sb3", "stable_baselines3", "gymnasium", "torch"):
    from replaydb.sb3._buffer import ReplayBuffer
    from replaydb.sb3._her import HerReplayBuffer

# Saved models name the class, so it must be by its public name.
ReplayBuffer.__module__ = HerReplayBuffer.__module__ = __name__

__all__ = ["HerReplayBuffer", "ReplayBuffer"]

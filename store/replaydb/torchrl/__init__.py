"""A replay buffer for TorchRL."""

from replaydb._core.extras import needs_extra

with needs_extra("torchrl", "torchrl", "tensordict", "torch"):
    from replaydb.torchrl._buffer import ReplayBuffer

ReplayBuffer.__module__ = __name__  # pickles name the class, so it must be by its public name

__all__ = ["ReplayBuffer"]

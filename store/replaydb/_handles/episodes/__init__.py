"""An episode set, its writers, and the shapes in which its steps are read."""

from replaydb._handles.episodes.episode_set import Episodes

# Handles pickled by earlier releases name their class here.
__all__ = ["Episodes"]

"""An episode set's live state: its rows, the links between them, and what windows and goals are drawn from."""

from replaydb._engine.kinds.episodes.collection import LiveEpisodes

__all__ = ["LiveEpisodes"]

"""What only episode sets need."""

from typing import Literal

from replaydb._protocol.base import (
    Count,
    Write,
)


class MarkEpisode(Write):
    episode: Count
    stream: str
    status: Literal["open", "interrupted"]


EpisodeWrite = MarkEpisode

"""What a Minari dataset holds beyond the columns of its steps."""

from typing import Any

import msgspec

from replaydb._files.chunk import FieldPath

# Fields of an episode's first step. REST is its options, its other metadata and the infos that fit no column.
SEED, REST = ("minari", "seed"), ("minari", "rest")


class About(msgspec.Struct, omit_defaults=True):
    """Stores keep it as JSON, so members may only be added."""

    observation_space: str | None = None  # as Minari serializes them
    action_space: str | None = None
    metadata: dict[str, Any] = {}  # the environment's spec, the authors and so on
    reward_dtype: str | None = None
    short_infos: set[FieldPath] = set()  # those with no entry for the reset
    has_infos: bool = True
    has_statistics: bool = False  # the episodes' metadata sums up their rewards
    has_open_ends: bool = False  # some episodes end with neither flag

    @staticmethod
    def decode(data: bytes | None) -> "About":
        return msgspec.json.decode(data or b"{}", type=About)

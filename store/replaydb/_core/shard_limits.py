"""How a collection's limits are divided among shards, and what the shards' files are called."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from replaydb._core.errors import InvalidInput
from replaydb._core.settings import Settings

MAX_SHARDS = 1000
DIVIDED = ("budget", "capacity", "min_size", "pool_capacity", "max_codes")
FILE_NAME = re.compile(r"shard-(\d{4})-of-(\d{4})\.duckdb")

_NEVER_ZERO = ("budget", "capacity", "pool_capacity")


def file_name(number: int, count: int) -> str:
    return f"shard-{number:04}-of-{count:04}.duckdb"


def share(settings: Mapping[str, Any], number: int, count: int) -> dict[str, Any]:
    """One shard's part of these settings. The parts add up exactly."""
    if settings.get("samples_per_insert") is not None:
        raise InvalidInput("samples_per_insert needs one counter, which shards lack. Omit it, or use `replaydb serve`.")
    if settings.get("group_by") is not None or settings.get("grouped") or settings.get("evict") == "none":
        raise InvalidInput("Groups, group_by and evict='none' need one queue, which shards lack. Use `replaydb serve`.")
    limits = {name: settings[name] for name in DIVIDED if settings.get(name) is not None}
    for name, limit in limits.items():
        if name in _NEVER_ZERO and limit < count:
            raise InvalidInput(f"{name}={limit} cannot be divided among {count} shards. Give at least {count}.")
    return {**settings, **{name: limit // count + (number < limit % count) for name, limit in limits.items()}}


def total(parts: Sequence[int | None]) -> int | None:
    return None if None in parts else sum(filter(None, parts))


def whole(parts: Sequence[Settings]) -> Settings:
    """The first part's settings, with the limits added up."""
    return msgspec.structs.replace(parts[0], **{name: total([getattr(p, name) for p in parts]) for name in DIVIDED})

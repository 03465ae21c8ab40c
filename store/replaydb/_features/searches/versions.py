"""Versions of a search's evaluator. In code, "" stands for none, which SQL shows as NULL.

A search files each action under a key: its digest, mixed with the version. So the same action under two versions has
two results, claims, ids and places in the queue. The first 8 bytes stay, and with them the shard. Keys are part of the
file format, where they stand in the columns called `digest`.
"""

import hashlib
from functools import lru_cache

import numpy as np

from replaydb._core.actions import DIGEST_BYTES, digest
from replaydb._core.arrays import Array
from replaydb._core.niches import NO_NICHE
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import VERSION, Settings
from replaydb._core.sql_text import literal


@lru_cache(maxsize=256)
def _salt(version: str) -> int:
    """Its first digit is fixed, so that no key has the stem of a digest."""
    return int("8" + hashlib.sha256(version.encode()).hexdigest()[1:16], 16)


def mixed(digest: bytes, version: str) -> bytes:
    """The key of a digest, or the digest of a key."""
    return (int.from_bytes(digest) ^ _salt(version)).to_bytes(DIGEST_BYTES) if version else digest


def key_of(action: bytes, version: str) -> bytes:
    return mixed(digest(action), version) if version else digest(action)


def own_niches(keys: Array, versions: list[str]) -> Array:
    """The keys of some results' niches, changed so that no two versions share one. They stay odd."""
    salts = np.array([_salt(version) & ~1 for version in versions], np.uint64).view(np.int64)
    return np.where(keys == NO_NICHE, NO_NICHE, keys ^ salts)


def latest(settings: Settings) -> str:
    return settings.versions[-1] if settings.versions else ""


def versions_of(rows: Rows) -> list[str]:
    if VERSION not in rows.layout.number:
        return [""] * len(rows)
    return [version.decode() for version in rows.stored(VERSION)]


def condition(column: str, version: str) -> str:
    return f"{column} = {literal(version)}" if version else f"{column} IS NULL"

"""Scores as integers that sort best first, so that one ordering serves every dtype and goal."""

import math
import struct

import numpy as np

from replaydb._core.arrays import Array

UNRANKED = 2**63 - 1  # a NaN or absent score: never best, and the worst of all


def merits(scores: Array, absent: Array, goal: str) -> Array:
    if len(scores) == 1 and scores.dtype.kind == "f":
        return np.array([UNRANKED if absent.item() else _merit(scores.item(), goal)], np.int64)
    if scores.dtype.kind == "f":
        absent = absent | np.isnan(scores)
        ascending = _flip_negatives((scores.astype(np.float64) + 0.0).view(np.int64))  # + 0.0 clears -0.0
    elif scores.dtype == np.uint64:
        ascending = (scores ^ np.uint64(2**63)).view(np.int64)
    else:
        ascending = scores.astype(np.int64)
    best_first = np.minimum(~ascending if goal == "max" else ascending, UNRANKED - 1)
    return np.where(absent, UNRANKED, best_first)


def _merit(score: float, goal: str) -> int:
    """The same for one float, at a fifth of numpy's cost."""
    if math.isnan(score):
        return UNRANKED
    bits = int.from_bytes(struct.pack("<d", score + 0.0), "little", signed=True)
    ascending = bits ^ ((bits >> 63) & (2**63 - 1))
    return ~ascending if goal == "max" else ascending


def scores_of(merit: Array, goal: str, dtype: str) -> Array:
    """The scores, as float64, from which these merits were made."""
    ascending = ~merit if goal == "max" else merit
    if dtype.startswith("float"):
        scores = _flip_negatives(ascending).view(np.float64)
    else:
        scores = (ascending.view(np.uint64) ^ np.uint64(2**63) if dtype == "uint64" else ascending).astype(float)
    return np.where(merit == UNRANKED, np.nan, scores)


def _flip_negatives(bits: Array) -> Array:
    flipped: Array = bits ^ ((bits >> 63) & (2**63 - 1))
    return flipped

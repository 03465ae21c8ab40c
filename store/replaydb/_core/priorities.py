"""What a priority may be."""

from typing import Any

import numpy as np

from replaydb._core.arrays import Array, highest, lowest
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows import bfloat16


def checked_priorities(given: Any, count: int) -> Array:
    """One float64 for each of `count` rows, from as many numbers or from one for all."""
    try:
        priorities = np.asarray(bfloat16.widened(given), np.float64)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InvalidType(f"priorities must be numbers: {error}") from None
    priorities = priorities.reshape(-1) if priorities.ndim else priorities.repeat(count)
    if len(priorities) != count:
        raise InvalidInput(f"There must be one priority for each row; got {len(priorities)} for {count}.")
    if count and not 0 <= lowest(priorities) <= highest(priorities) <= 1e30:
        wrong = priorities[~((priorities >= 0) & (priorities <= 1e30))][0]
        raise InvalidInput(f"Each priority must be from 0 to 1e30; got {wrong}. Give the size of an error, abs(td).")
    return priorities


def priorities_for(ids: Array, given: Any) -> Array:
    """The same, flat, for ids of any shape."""
    priorities = checked_priorities(given, ids.size)
    if ids.ndim > 1 and (shape := np.shape(given)) and shape[: ids.ndim] != ids.shape:
        raise InvalidInput(f"priorities must have the shape of ids, {ids.shape}; got {shape}.")
    return priorities

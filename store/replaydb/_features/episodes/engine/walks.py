"""Walking from step to step, many windows at a time."""

from collections.abc import Callable

import numpy as np

from replaydb._core.arrays import Array

Gaps = Callable[[Array], Array]  # for each position, how far ahead the next step is, or 0 if there is none

_BROKEN = -1
_CALL_COST = 500  # numpy's overhead for one call, in rows
_LARGEST_WALK = 2**22  # positions held at once


def follow(starts: Array, steps: int, gaps: Gaps) -> tuple[Array, Array]:
    """Each start and the steps after it, the last repeated, and how many are distinct."""
    window = np.empty((len(starts), steps), np.int64)
    window[:, 0] = reached = starts
    if steps == 1:
        return window, np.ones(len(starts), np.int64)
    for column in range(1, steps):
        window[:, column] = reached = reached + gaps(reached)
    return window, (window != window[:, -1:]).sum(axis=1) + 1


def can_follow(starts: Array, steps: int, gaps: Gaps, usable: Array, *, whole: bool) -> Array:
    """Which windows lie on `usable` positions only and, if they must be `whole`, have all their steps."""
    hops = steps - 1
    walking, leaping = hops * (len(starts) + _CALL_COST), hops.bit_length() * (len(usable) + _CALL_COST)
    if walking > leaping or steps * len(starts) > _LARGEST_WALK:
        return _can_leap(starts, hops, gaps, usable, whole)
    window, lengths = follow(starts, steps, gaps)
    qualifies = np.asarray(usable.take(window).all(axis=1))
    return qualifies & (lengths == steps) if whole else qualifies


def _can_leap(starts: Array, hops: int, gaps: Gaps, usable: Array, whole: bool) -> Array:
    """For many windows, or long ones, it is quicker to hop once from everywhere and then keep doubling the stride."""
    everywhere = np.arange(len(usable))
    ahead = everywhere + gaps(everywhere)
    sound = usable.take(ahead) & (ahead > everywhere) if whole else usable.take(ahead)
    stride = np.append(np.where(sound, ahead, _BROKEN), _BROKEN)  # the last entry is where _BROKEN itself leads
    reached = np.where(usable.take(starts), starts, _BROKEN)
    for bit in range(hops.bit_length()):
        if bit:
            stride = stride.take(stride)
        if hops >> bit & 1:
            reached = stride.take(reached)
    qualifies: Array = reached != _BROKEN
    return qualifies

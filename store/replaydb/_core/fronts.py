"""Pareto fronts. A point is a row of numbers with no NaN, and lower is better in every column."""

import numpy as np

from replaydb._core.arrays import Array


def costs(values: Array, goals: list[str]) -> Array:
    """Objectives, a column each, as points."""
    points: Array = values * np.array([1.0 if goal == "min" else -1.0 for goal in goals])
    return points


def dominated_by(point: Array, points: Array) -> Array:
    return np.asarray((point <= points).all(axis=1) & (point < points).any(axis=1))


def is_dominated(point: Array, points: Array) -> bool:
    return bool(((points <= point).all(axis=1) & (points < point).any(axis=1)).any())


def front_of(points: Array) -> Array:
    """The offsets of the points that no other dominates, ordered by their columns. Equal points are all on it."""
    order = np.lexsort(points.T[::-1])
    if points.shape[1] == 2 and len(order):
        return _front_in_a_plane(points, order)
    front = []
    while len(order):  # in this order, only an earlier point can dominate
        front.append(order[0])
        order = order[1:][~dominated_by(points[order[0]], points[order[1:]])]
    return np.array(front, np.int64)


def _front_in_a_plane(points: Array, order: Array) -> Array:
    ordered = points[order]
    improves = np.append(True, ordered[1:, 1] < np.minimum.accumulate(ordered[:-1, 1]))
    is_first = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))  # of a run of equal points
    front: Array = order[improves[is_first][is_first.cumsum() - 1]]
    return front

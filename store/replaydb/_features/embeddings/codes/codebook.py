"""The Lloyd-Max codebook for one coordinate of a random unit vector."""

import numpy as np

from replaydb._features.embeddings.codes.arrays import Doubles, Singles

_GRID_POINTS = 4097
_QUADRATURE_POINTS = 48
_MAX_NEWTON_STEPS = 50
_TAIL_DEVIATIONS = 10.0


def lloyd_max_codebook(dim: int, bits: int) -> Singles:
    """Return the 2**bits ascending centroids of least squared error.

    A coordinate x has density proportional to (1 - x^2)^((dim - 3) / 2). The work is done in t = arcsin(x),
    whose density cos(t)^(dim - 2) has no poles, and on the positive half only.
    """
    if bits == 0:
        return np.zeros(1, np.float32)
    if dim == 1:  # the coordinate is -1 or 1
        return np.linspace(-1, 1, 2**bits, dtype=np.float32)
    last_angle = min(np.pi / 2, _TAIL_DEVIATIONS / np.sqrt(dim))
    centroids = _first_guess(dim, 2 ** (bits - 1), last_angle)
    for _ in range(_MAX_NEWTON_STEPS):
        step = _newton_step(centroids, dim, last_angle)
        centroids = centroids + step
        if np.abs(step).max() < 1e-9 * centroids[-1]:
            break
    return np.concatenate([-centroids[::-1], centroids]).astype(np.float32)


def _first_guess(dim: int, count: int, last_angle: float) -> Doubles:
    """Space centroids by the cube root of the density, which is optimal as their number grows."""
    angles = np.linspace(0, last_angle, _GRID_POINTS)
    spread = np.cumsum(np.cos(angles) ** (dim / 3))
    guess: Doubles = np.sin(np.interp((np.arange(count) + 0.5) / count, spread / spread[-1], angles))
    return guess


def _newton_step(centroids: Doubles, dim: int, last_angle: float) -> Doubles:
    """Move towards centroids that are their own cells' means. Lloyd's plain iteration crawls at 8 bits."""
    borders = (centroids[:-1] + centroids[1:]) / 2
    edges = np.concatenate([[0.0], np.arcsin(borders), [last_angle]])
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_POINTS)
    widths = np.diff(edges)[:, None] / 2
    angles = edges[:-1, None] + widths * (nodes + 1)
    masses = np.cos(angles) ** (dim - 2) * weights * widths
    cell_masses = masses.sum(axis=1)
    cell_means = (masses * np.sin(angles)).sum(axis=1) / cell_masses

    # A border moves half as far as either centroid beside it, and drags the means of both its cells.
    density = (1 - borders**2) ** ((dim - 3) / 2)
    drag_below = density * (borders - cell_means[:-1]) / cell_masses[:-1] / 2
    drag_above = density * (cell_means[1:] - borders) / cell_masses[1:] / 2
    own_drag = np.append(drag_below, 0) + np.append(0, drag_above)
    jacobian = np.diag(own_drag) + np.diag(drag_below, 1) + np.diag(drag_above, -1)
    return np.linalg.solve(np.eye(len(centroids)) - jacobian, cell_means - centroids).astype(np.float64)

"""Circle packing. The seed inflates soft circles from random places, shakes them, and keeps the best."""

import numpy as np


def pack(n: int) -> np.ndarray:
    """One row of (x, y, radius) for each of n circles in the unit square."""
    rng = np.random.default_rng(0)
    best_centres, best_radii = rng.random((n, 2)), np.zeros(n)
    for _ in range(5):
        centres, radii = relax(best_centres + rng.normal(0, 0.1, (n, 2)))
        radii = shrink(centres, radii)
        if radii.sum() > best_radii.sum():
            best_centres, best_radii = centres, radii
    return np.column_stack([best_centres, best_radii])


def relax(centres):
    """Descend with momentum: a fading pressure grows the circles, and every overlap pushes back."""
    radii = np.zeros(len(centres))
    velocity, growth = np.zeros_like(centres), np.zeros_like(radii)
    for pressure in np.geomspace(0.1, 0.0001, 500):
        apart = distances(centres)
        overlap = np.maximum(radii[:, None] + radii - apart, 0)
        low = np.maximum(radii[:, None] - centres, 0)
        high = np.maximum(radii[:, None] + centres - 1, 0)
        push = overlap / apart
        force = push.sum(1)[:, None] * centres - push @ centres + low - high
        squeeze = overlap.sum(1) + (low + high).sum(1)
        velocity = 0.9 * velocity + 0.1 * force
        growth = 0.9 * growth + 0.1 * (pressure - squeeze)
        centres, radii = centres + velocity, radii + growth
    return centres, radii


def shrink(centres, radii):
    """Radii that fit, with a margin for rounding."""
    radii = np.minimum(radii, np.minimum(centres, 1 - centres).min(1))
    room = (distances(centres) / (radii[:, None] + radii)).min(1)
    return radii * np.minimum(room, 1) - 1e-12


def distances(centres):
    """Between each two centres. No circle is its own neighbour."""
    points = centres.view(complex)
    apart = np.abs(points - points.T)
    np.fill_diagonal(apart, np.inf)
    return apart

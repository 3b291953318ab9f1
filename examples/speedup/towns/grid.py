"""Finds close pairs by sorting points into square cells."""

from collections import defaultdict

from .geometry import squared_distance


def neighbours(points, reach):
    """Every pair of indices i < j whose points are at most `reach` apart."""
    size = max(reach, 1000)  # a cell is no smaller than the reach, so the nine around a point are enough
    cells = defaultdict(list)
    for i, (x, y) in enumerate(points):
        cells[x // size, y // size].append(i)
    return [
        (i, j)
        for i, (x, y) in enumerate(points)
        for dx in (-1, 0, 1)
        for dy in (-1, 0, 1)
        for j in cells[x // size + dx, y // size + dy]
        if i < j and squared_distance(points[i], points[j]) <= reach**2
    ]

"""Distances, squared so that they stay whole numbers."""


def squared_distance(a, b):
    return (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2


def squared_width(points):
    """Between the farthest two points."""
    return max(squared_distance(a, b) for a in points for b in points)

"""Finds the towns on a map of houses."""

from .geometry import squared_width
from .grid import neighbours
from .groups import connected


def survey(houses: list[tuple[int, int]], reach: int) -> list[tuple[int, int]]:
    """Each town as (number of houses, squared distance between its farthest two), in descending order.

    Houses at most `reach` apart are in the same town. `reach` is not negative.
    """
    groups = connected(len(houses), neighbours(houses, reach))
    towns = [[houses[i] for i in group] for group in groups]
    return sorted(((len(town), squared_width(town)) for town in towns), reverse=True)

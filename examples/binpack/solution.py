"""Online bin packing. The seed is best fit."""

import numpy as np


def priority(item: float, bins: np.ndarray) -> np.ndarray:
    """Score each bin for the item. The first highest score wins.

    `bins` holds the room left in each open bin that the item fits, in order of opening, then one empty bin.
    """
    gap = bins - item
    return -gap

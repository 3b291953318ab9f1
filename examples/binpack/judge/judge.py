"""Online bin packing on Weibull 5k: the percentage of bins above the lower bound."""

import math

import numpy as np

CAPACITY = 100
ITEM_COUNT = 5000


def evaluate(candidate, case):
    """Pack one random stream of items."""
    items = draw_items(case.numpy_random).tolist()
    bin_count = pack(candidate.priority, items, CAPACITY)
    lower_bound = math.ceil(sum(items) / CAPACITY)
    return {
        "score": 100 * (bin_count / lower_bound - 1),
        "feedback": f"{bin_count} bins; the lower bound is {lower_bound}",
    }


def draw_items(rng):
    return (45 * rng.weibull(3, ITEM_COUNT)).astype(int).clip(1, CAPACITY)


def pack(priority, items, capacity):
    """Return the number of bins used. Items are passed one at a time, so `priority` cannot look ahead."""
    min_item_size = min(items, default=0)
    remaining = np.full(len(items) + 1, float(capacity))
    bin_count = 0
    # The first `open_count` bins can still take an item, and the next one is empty.
    open_count = 0
    for item in map(float, items):
        fitting_indices = (remaining[: open_count + 1] >= item).nonzero()[0]
        bin_index = fitting_indices[
            select_bin(priority(item, remaining[fitting_indices]), len(fitting_indices))
        ]
        if bin_index == open_count:
            bin_count += 1
            open_count += 1
        remaining[bin_index] -= item
        if remaining[bin_index] < min_item_size:
            remaining[bin_index:open_count] = remaining[bin_index + 1 : open_count + 1]
            open_count -= 1
    return bin_count


def select_bin(priorities, expected_count):
    """Return the index of the first highest priority. Raise ValueError unless there is a real number for each bin."""
    scores = np.asarray(priorities)
    if scores.shape != (expected_count,) or scores.dtype.kind not in "biuf":
        raise ValueError(
            f"priority must return {expected_count} real numbers, not {scores.dtype} {scores.shape}"
        )
    best_index = scores.argmax()
    if math.isnan(scores[best_index]):  # argmax stops at the first NaN, if there is one
        raise ValueError("priority returned NaN")
    return best_index

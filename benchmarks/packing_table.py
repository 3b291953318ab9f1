"""A fast equivalent of the `binpack` judge's `pack`, for a priority that scores each bin independently.

Every formula that `offline` derives from the example depends only on the item and on one bin's remaining
capacity, so 100 calls tabulate it, and compiled code packs from the table.
"""

import numba
import numpy as np

MAX_ITEM_SIZE = 100
INDEX_BITS = 16  # a key is a rank in the high bits and a bin's index in these, so the smallest key wins
NO_BIN = 1 << 30


def tabulate_priority(priority, capacity):
    """Return `table[item, remaining capacity]`. A row is NaN where `priority` fails for that item."""
    capacities = np.arange(capacity + 1.0)
    table = np.full((MAX_ITEM_SIZE + 1, capacity + 1), np.nan)
    for item in range(1, MAX_ITEM_SIZE + 1):
        try:
            row = np.asarray(priority(float(item), capacities[item:].copy()))
        except (ArithmeticError, TypeError, ValueError):
            continue
        if row.shape == capacities[item:].shape and row.dtype.kind in "biuf":
            table[item, item:] = row
    return table


def rank_priorities(table):
    """Return the rank of each entry in its row, shifted by INDEX_BITS. NaN has rank 0, and the highest value 1."""
    return _assign_ranks(table, np.argsort(-table, axis=1))


@numba.njit
def _assign_ranks(table, order):
    ranks = np.zeros(table.shape, np.int32)
    for item in range(len(table)):
        rank, previous = 0, np.nan
        for size in order[item]:
            priority = table[item, size]
            if size >= item and not np.isnan(priority):
                rank, previous = rank + (priority != previous), priority
                ranks[item, size] = rank << INDEX_BITS
    return ranks


@numba.njit
def count_bins(ranks, items):
    """Return the number of bins used. Raise ValueError on a NaN priority, as the judge does."""
    capacity = ranks.shape[1] - 1
    remaining = np.full(len(items) + 1, capacity, np.int32)  # of each bin, in order of opening
    # For each remaining capacity: the number of such bins, and the index of the first.
    counts, first_indices = np.zeros(capacity + 1, np.int32), np.full(capacity + 1, NO_BIN, np.int32)
    counts[capacity], first_indices[capacity] = len(remaining), 0
    for item in items:
        key, item_ranks, fitting_indices = np.int32(NO_BIN), ranks[item, item:], first_indices[item:]
        for offset in range(len(item_ranks)):
            key = min(key, np.int32(item_ranks[offset] + fitting_indices[offset]))
        if not key >> INDEX_BITS:
            raise ValueError("priority returned NaN")
        index = next_index = key % (1 << INDEX_BITS)
        size = remaining[index]
        remaining[index] -= item
        counts[size] -= 1
        while counts[size] and remaining[next_index] != size:
            next_index += 1
        first_indices[size] = next_index if counts[size] else NO_BIN
        counts[size - item] += 1
        first_indices[size - item] = min(first_indices[size - item], index)
    return first_indices[capacity]

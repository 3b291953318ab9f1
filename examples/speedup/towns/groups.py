"""Connected components."""


def connected(count, links):
    """The groups into which the links join the numbers below `count`."""
    group_of = {i: frozenset([i]) for i in range(count)}
    for i, j in links:
        if j not in group_of[i]:
            joined = group_of[i] | group_of[j]
            for member in joined:
                group_of[member] = joined
    return set(group_of.values())

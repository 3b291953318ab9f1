"""The speedup of `survey` over the initial program. Every timed call gets a new map, and its result is checked."""

from statistics import median

HOUSE_COUNT = 2000
CALL_COUNT = 3


def evaluate(candidate, case):
    """Score the median of CALL_COUNT ratios, so that one interrupted call does not count."""
    reach = case.random.randint(60, 120)
    ratios, durations_ms = [], []
    for _ in range(CALL_COUNT):
        houses = generate_map(case.random)
        expected, reference_seconds = case.reference.timed("survey", houses, reach)
        answer, seconds = candidate.timed("survey", houses, reach)
        if answer != expected:
            raise ValueError(f"survey gave a wrong answer for {HOUSE_COUNT} houses and a reach of {reach}")
        ratios.append(reference_seconds / seconds)
        durations_ms.append(1000 * seconds)
    return {"score": median(ratios), "milliseconds": median(durations_ms)}


def generate_map(rng):
    """Cluster 75% of the houses around 60 centres, and distribute the rest uniformly."""
    points = [(rng.randrange(10_000), rng.randrange(10_000)) for _ in range(60 + HOUSE_COUNT // 4)]
    centres, houses = points[:60], points[60:]
    for x, y in rng.choices(centres, k=HOUSE_COUNT - len(houses)):
        houses.append((round(rng.gauss(x, 100)), round(rng.gauss(y, 100))))
    rng.shuffle(houses)
    return houses

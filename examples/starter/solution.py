"""The seed: the program that evolution starts from."""


def estimate(x: float) -> float:
    """Roughly sin(x), for x between 0 and pi/2."""
    return 1.0 * x - 0.2 * x * x

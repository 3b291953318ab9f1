goal: >-
  Place 26 circles in the unit square so that the sum of their radii is as large as possible.
  `pack(26)` returns one (x, y, radius) of floats for each. Circles may touch each other and the sides,
  but the check is exact: an overlap as small as a rounding error fails. Only a result that repeats counts,
  so seed any randomness and do not stop by the clock.
evolvable: [solution.py]
contract: [pack]
requirements: [numpy]
judge: {public_cases: 1, holdout_cases: 1, min_gain: 1.0e-7}  # one exact problem; a smaller gain is rounding
limits: {seconds: 5}
search: {generations: 60}

goal: >-
  Pack a stream of 5,000 items into as few bins of capacity 100 as possible. Sizes are whole numbers
  from a Weibull distribution (scale 45, shape 3), and each item is placed before the next is seen.
  The score is the percentage of bins above the lower bound.
evolvable: [solution.py]
contract: [priority]
imports: [math, numpy]
requirements: [numpy]
judge: {direction: minimize, public_cases: 2, holdout_cases: 10}  # few, as each is 5,000 calls
search: {generations: 24, candidates: 24}

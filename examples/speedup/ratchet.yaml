goal: >-
  Make `towns.survey(houses, reach)` faster without changing any answer. It is timed on fresh maps of
  2,000 houses, most of them in clumps, with whole coordinates from about 0 to 10,000 and a reach from
  60 to 120. It must stay right for any integers, and return a plain list of tuples.
evolvable: [towns/*.py]
entry: towns/__init__.py
contract: [survey]
judge: {unit: speedup, public_cases: 2, holdout_cases: 12, min_gain: 0.17}  # 19% faster: beyond noise
limits: {seconds: 10}
search: {generations: 10}

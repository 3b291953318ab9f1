goal: >-
  Improve the search policy, so that a fixed budget of candidates gets further on small problems
  of many kinds: regression, rules, heuristics, controllers and plain constants.
evolvable: [policies/strategy.py, policies/prompts.py, policies/tests/test_*.py]
judge: {public_cases: 2, holdout_cases: 30, max_holdout_cases: 30}  # a case is seven searches
search: {generations: 12, candidates: 12}
# With a model, every other generation evolves the prompts, on at most half of the budget (budget.prompts_share).

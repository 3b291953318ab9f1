"""`speedup`: makes an experiment that speeds up one function of a Python project, with no judge to write."""

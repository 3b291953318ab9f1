"""The jobs of `doctor` and `audit`, and the profiler."""

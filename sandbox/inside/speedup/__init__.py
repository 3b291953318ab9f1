"""The built-in judge of `ratchet speedup`, and the code that it calls in the programs' containers."""

"""Pure statistics: steady state, pairs, the sequential test, loss curves, change points and noisy searches.

Nothing here reads a file or knows of a launch's evidence. verdict/ builds a gate's result on these functions.
"""

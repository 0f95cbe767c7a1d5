"""Compares two recordings, and says what made the candidate slower or larger. `assemble` is the way in."""

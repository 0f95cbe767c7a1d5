"""The reports of a whole matrix."""

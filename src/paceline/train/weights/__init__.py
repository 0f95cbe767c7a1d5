"""The weights: which there are, their first values and their files. The controller loads this file, so no JAX here."""

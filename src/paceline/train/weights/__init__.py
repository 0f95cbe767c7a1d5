"""The weights: which there are, their first values, checkpoints, and import and export.

The controller imports inventory.py and outputs.py, so neither they nor this file may import JAX.
"""

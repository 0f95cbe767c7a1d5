"""The folders of runs and searches on disk: their layout, their lock, and pruning."""

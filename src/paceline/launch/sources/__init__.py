"""The source that a launch runs: its private working folder, and the proof of what it imported."""

"""Bundles: a run packed into one archive with everything pinned, and its replay."""

"""Each arm's source: a git ref or the working tree, frozen when a run starts. The user's files are only read."""

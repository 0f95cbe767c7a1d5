"""The history of runs: its entries, imports from other tools, and trends."""

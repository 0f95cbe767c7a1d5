"""Loops over the gate: bisecting for the change that is to blame, and tuning for faster settings."""

"""Finds and times the steps of a program that logs none, among the calls of its jitted functions."""

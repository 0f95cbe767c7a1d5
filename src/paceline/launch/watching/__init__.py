"""Finds out how to time a program that was not written for Paceline, from one survey launch of each arm."""

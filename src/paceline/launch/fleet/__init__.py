"""Measures the nodes themselves: their devices and the links between them."""

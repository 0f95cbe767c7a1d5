"""The decoder and its layers, as pure functions of the weights. Start at decoder.py."""

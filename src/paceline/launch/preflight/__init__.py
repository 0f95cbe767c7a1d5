"""Sets up and checks every node before anything is launched, so that a bad node is named and not JAX."""

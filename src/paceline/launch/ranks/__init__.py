"""The parts of a rank's plan that depend on its node."""

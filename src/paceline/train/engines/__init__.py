"""The two ways to run a training step: as one SPMD program, or as a pipeline."""

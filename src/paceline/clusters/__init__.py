"""Where a workload runs: this machine or Slurm, behind the interfaces in `base.py`."""

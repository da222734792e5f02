"""Runs many trials, in this process, in worker processes or on Slurm."""

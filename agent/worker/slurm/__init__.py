"""Submits runs to Slurm, and follows them there."""

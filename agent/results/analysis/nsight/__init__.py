"""Readers of the output of Nsight Systems and Nsight Compute."""

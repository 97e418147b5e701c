"""Reads the GPUs, CPUs and memory of this host."""

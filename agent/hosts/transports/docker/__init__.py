"""Containers as hosts, on a Docker or Podman engine."""

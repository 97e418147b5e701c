"""Gives a run the packages that its project declares: the host's own, or an environment built in `workdir`."""

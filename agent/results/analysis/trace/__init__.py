"""Analysis of a timeline that torch.profiler or Nsight Systems recorded."""

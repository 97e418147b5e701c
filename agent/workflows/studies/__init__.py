"""Groups of runs that answer one question: batches, sweeps, comparisons and verifications."""

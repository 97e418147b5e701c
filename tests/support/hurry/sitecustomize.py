"""On a run's PYTHONPATH, shortens the kit's timing loops, for tests that do not judge the timings."""

import os

if "GPU_EXPERIMENT_RUN" in os.environ:
    from gpuexp import timing

    timing.WARM_S = timing.MIN_S = timing.REST_S = 0
    timing.BLOCK_S = 0.001
    timing.TARGET_DEVIATION = 99
    timing.RACE_ROUNDS = 6

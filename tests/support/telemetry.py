"""Writes a run's telemetry as the worker does, from a function of the second."""

from agent.worker.devices.telemetry import BUDGET_BYTES, GPU_COLUMNS, NODE_COLUMNS, Journal

BEGAN_AT = 1_000_000
HEALTHY_NODE = {"cpu_cores": 3, "memory_mib": 30_000, "workers": 4, "busy_workers": 1, "io_wait": 0}
HEALTHY_GPU = {
    "utilization_pct": 95,
    "memory_used_mib": 14_000,
    "power_w": 290,
    "temperature_c": 70,
    "clock_mhz": 1400,
    "memory_clock_mhz": 1200,
    "throttle": 4,
    "memory_total_mib": 40_000,
    "power_limit_w": 300,
    "slowdown_c": 90,
    "ecc": True,
    "ecc_corrected": 0,
    "ecc_uncorrected": 0,
    "remap_pending": False,
    "remap_failed": False,
    "pcie_width": 16,
    "pcie_max_width": 16,
}


def write_telemetry(folder, seconds, node=lambda at: {}, gpus=(lambda at: {},), budget=BUDGET_BYTES, **start):
    """`node` and each of `gpus` give what differs from a healthy reading."""
    start = {"type": "start", "at": BEGAN_AT, "node": "n1", "cores": 8, "memory_total_mib": 32_768, **start}
    start |= {"columns": list(NODE_COLUMNS), "gpu_columns": list(GPU_COLUMNS)}
    start["gpus"] = [{"index": index, "uuid": None, "name": "Test GPU", "mig": None} for index in range(len(gpus))]
    (path := folder / "telemetry/0.jsonl").unlink(missing_ok=True)
    journal = Journal(path, budget, start)
    for at in range(1, seconds + 1):
        journal.add(at, HEALTHY_NODE | node(at), [HEALTHY_GPU | gpu(at) for gpu in gpus])
    journal.flush()
    return path

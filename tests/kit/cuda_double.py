"""A stand-in for `torch.cuda` on CPU tensors.

Its graphs record operators and replay them on the same tensors, so stale inputs go stale as on a GPU.
Its clock, once `simulate_time` is called, lets the kernels given to `launch` finish later than their launch.
"""

import contextlib
import warnings
from collections import deque
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from gpuexp import graphs, head_start, streams, timing
from gpuexp.backend import Cuda

QUEUE_DEPTH, GRAPH_LAUNCH_S = 1024, 1e-5
# On CUDA these wait for the device, or copy from pageable memory.
NOT_CAPTURABLE = ("_local_scalar_dense", "bincount", "nonzero", "unique", "masked_select", "equal", "lift_fresh")


def leaves(result):
    return [result] if isinstance(result, torch.Tensor) else tree_flatten(result)[0]


class Capture(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert not any(name in str(operator) for name in NOT_CAPTURABLE), f"a capture may not hold {operator}"
        result = operator(*arguments, **(keywords or {}))
        self.graph.steps.append((operator, arguments, keywords or {}, result))
        return result


class Graph:
    def __init__(self, cuda):
        self.cuda, self.steps, self.launches = cuda, [], []

    @contextlib.contextmanager
    def capturing(self):
        with self.cuda.collecting() as self.launches, Capture(self):
            yield

    @torch.no_grad()
    def replay(self):
        with self.cuda.collecting():
            for operator, arguments, keywords, result in self.steps:
                fresh = operator(*arguments, **keywords)
                for old, new in zip(leaves(result), leaves(fresh)):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
        if self.launches:
            self.cuda.launch(sum(kernel_s for kernel_s, _ in self.launches), GRAPH_LAUNCH_S)


class CudaDouble:
    def __init__(self, monkeypatch):
        self.monkeypatch, self.calls = monkeypatch, []
        self.host_s = self.device_s = 0.0
        self.queue, self.collected, self.sync_debug = deque(maxlen=QUEUE_DEPTH), None, 0
        self.properties = SimpleNamespace(name="Double", total_memory=16e9, major=8, minor=6, multi_processor_count=1)
        replacements = {
            "synchronize": self.synchronize,
            "Event": self.event,
            "Stream": lambda: self.stream("side"),
            "current_stream": lambda: self.stream("current"),
            "stream": lambda stream: self.within(f"on {stream.name}", contextlib.nullcontext()),
            "CUDAGraph": lambda: Graph(self),
            "graph": lambda graph, pool, stream: self.within(f"capture on {stream.name}", graph.capturing()),
            "graph_pool_handle": object,
            "_sleep": lambda cycles: self.device_s and self.launch(cycles / head_start.CYCLES_PER_S),
            "get_sync_debug_mode": lambda: self.sync_debug,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug", mode),
            "memory_reserved": lambda: 0,
            "memory_allocated": lambda: 0,
            "max_memory_allocated": lambda: 2**40,
            "reset_peak_memory_stats": lambda: None,
            "mem_get_info": lambda: (2**24, 2**25),
            "device_count": lambda: 1,
            "empty_cache": lambda: None,
            "get_device_properties": lambda index: self.properties,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
        monkeypatch.setattr(timing, "sleep", self.rest)
        graphs._side_stream.cache_clear()
        streams._stream.cache_clear()
        self.backend = Cuda()
        self.backend.device = torch.device("cpu")

    def simulate_time(self):
        for module in (timing, head_start):
            self.monkeypatch.setattr(module, "perf_counter", lambda: self.host_s)

    def rest(self, seconds):
        self.host_s += seconds

    def launch(self, kernel_s, launch_s=1e-5):
        if self.collected is not None:
            return self.collected.append((kernel_s, launch_s))
        self.host_s = max(self.host_s, self.queue[0] if len(self.queue) == QUEUE_DEPTH else 0) + launch_s
        self.device_s = max(self.device_s, self.host_s) + kernel_s
        self.queue.append(self.device_s)

    @contextlib.contextmanager
    def collecting(self):
        """Launches are listed instead of made."""
        outer, self.collected = self.collected, []
        try:
            yield self.collected
        finally:
            self.collected = outer

    def synchronize(self, device=None):
        self.host_s = max(self.host_s, self.device_s)

    def item(self):
        self.synchronize()
        if self.sync_debug == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def event(self, enable_timing):
        event = SimpleNamespace()

        def record():
            simulated = self.device_s > 0
            event.at = max(self.device_s, self.host_s) if simulated else timing.perf_counter()
            event.done_at = event.at if simulated else 0

        def elapsed_time(end):
            assert end.done_at <= self.host_s, "the event has not completed"
            return (end.at - event.at) * 1e3

        event.record, event.elapsed_time = record, elapsed_time
        return event

    def stream(self, name):
        return SimpleNamespace(name=name, wait_stream=lambda other: self.calls.append(f"{name} waits for {other.name}"))

    @contextlib.contextmanager
    def within(self, what, context):
        self.calls.append(what)
        with context:
            yield

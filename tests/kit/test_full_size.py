"""Each experiment at its full size on a model of an A16 and of an H100: its memory, and what bounds its timings.

Large operators are hollow: they give read-only pages of the right shape, which cost neither time nor RAM. Values are
then meaningless, so gates are ignored. Host tensors are counted too, which errs on the safe side.

Each operator costs the host one launch and the GPU its roofline, which flatters the GPU, again on the safe side.
The kit's own timer then times that. These are models: none of their figures is a measurement.

`run --dry-run` reads the memory counts from agent/workflows/peaks.json. Run this file to rewrite that.
"""

import json
import mmap
import os
import re
import resource
import sys
import weakref
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from host_bound import BY_NATURE
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from gpuexp import extension, ranks, timing
from gpuexp.backend import CACHE_BYTES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The given buffer is not writable"),
    pytest.mark.skipif(torch.__version__ < "2.5", reason="older torch has no FP16 or fused attention on a CPU"),
]

LARGE, WRITABLE_BYTES = 2**16, 4 * 2**30
FACTORIES = ("empty.", "rand.", "randn.", "zeros.", "ones.", "full.", "new_zeros.", "new_empty.")
MARGIN, A16_BUDGET, H100_BUDGET = 1.2, 12e9, 76e9
PEAKS, REWRITE = Path(__file__).parents[2] / "agent/workflows/peaks.json", "GPU_EXPERIMENT_TEST_REWRITE_PEAKS"
DRIFT = 0.05  # The garbage collector decides when a cycle's tensors are freed.
# Fewer steps hold the same tensors.
SHORT = {
    "gpu_benchmark": {"sustain_s": 0},
    "gpu_micro_benchmark": {"launches": 2},
    "gpu_cuda_graph_deep": {"ops": (1, 3)},
    "gpu_spec_decode_efficiency": {"steps": 2, "new_tokens": 4, "ks": (8,), "temperatures": (1,)},
    "gpu_grad_reduce_step": {"micro_batches": 2},
    "gpu_training_practice_v2": {"steps": 20},
    "gpu_llm_inference": {"new_tokens": 3},
    **{f"gpu_{name}": {"steps": 2} for name in ("quant_accuracy", "model_distillation", "mini_train", "moe_routing")},
}
# Timed eagerly on an H100, these would be a loss, the ratio of the launches, and the host's rate.
AS_THE_GPU_WOULD = {
    "gpu_prefix_caching": {"time_saving_pct": 0},
    "gpu_model_distillation": {"student_speedup": 2.2},
    "gpu_inference_sim": {"single_tok_s": 1000},
}
SOURCES = {
    path.stem: path.read_text("utf-8") for path in sorted(Path(__file__).parents[2].glob("experiments/[!v]*/gpu_*.py"))
}


LAUNCH_S, KERNEL_S, COLLECTIVE_LAUNCH_S = 6.8e-6, 2e-6, 3e-5


class Card(NamedTuple):
    memory_bytes: float
    half_flops: float
    single_flops: float
    bytes_per_s: float
    bus_bytes_per_s: float
    link_bytes_per_s: float


A16, H100 = Card(15e9, 18e12, 4.5e12, 200e9, 16e9, 16e9), Card(80e9, 989e12, 67e12, 3350e9, 64e9, 450e9)


def kernel_seconds(card, name, inputs, outputs):
    if any(hasattr(each.untyped_storage(), "is_host") for each in inputs):
        return KERNEL_S + inputs[0].nbytes / card.bus_bytes_per_s
    flops = 0
    if name.split(".")[0] in ("mm", "bmm", "addmm", "baddbmm"):
        flops = 2 * outputs[0].numel() * inputs[-2 if name.endswith(".default") else 0].shape[-1]
    elif "attention" in name:  # Causal, so half the square.
        flops = (5 if "backward" in name else 2) * inputs[0].numel() * inputs[2].shape[-2]
    elif name.startswith(("embedding.", "index.", "index_copy_")):  # Only the chosen rows move.
        inputs, outputs = inputs[1:], inputs[1:] if "copy" in name else outputs * 2
    rate = card.single_flops if flops and inputs[0].dtype == torch.float32 else card.half_flops
    return max(KERNEL_S, flops / rate, sum(each.nbytes for each in {*inputs, *outputs}) / card.bytes_per_s)


def tensors(tree):
    if isinstance(tree, dict):
        return tensors(list(tree.values()))
    if isinstance(tree, (list, tuple)):
        return [tensor for branch in tree for tensor in tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def layout_of(tree):
    """A hashable form of an operator's arguments, with all that decides the shapes and types of its results."""
    if isinstance(tree, (list, tuple)):
        return tuple(map(layout_of, tree))
    if isinstance(tree, torch.Tensor):
        return tree.shape, tree.stride(), tree.dtype
    return type(tree), tree


def is_large(tensor):
    """Or a view of a large one. Token ids and indices stay real."""
    elements = max(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())
    return elements > LARGE and tensor.device.type == "cpu" and tensor.dtype != torch.long


def stand_in_for(meta):
    if meta.numel() <= LARGE or meta.dtype == torch.long:
        return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype).fill_(1)
    pages = mmap.mmap(-1, meta.untyped_storage().nbytes(), mmap.MAP_PRIVATE, mmap.PROT_READ)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=meta.dtype).set_(storage, 0, meta.shape, meta.stride())


class Hollow(TorchDispatchMode):
    def __init__(self, launch=lambda *_: None):
        super().__init__()
        self.launch = launch
        self.live, self.held, self.peak = set(), 0, 0
        self.meta_results = {}  # torch works most of them out in Python, slowly.

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        sizes = [each for each in arguments[:2] if isinstance(each, list) and operator.__name__.startswith(FACTORIES)]
        if sizes and torch.Size(sizes[0]).numel() > LARGE:
            result = self.hollow(operator, arguments, keywords | {"device": torch.device("cpu")})
        elif operator.is_view or not any(map(is_large, tensors((arguments, keywords)))):
            result = operator(*arguments, **keywords)
        else:
            result = self.hollow(operator, arguments, keywords)
        if not operator.is_view and not operator.__name__.startswith(("empty", "_unsafe_view", "_local_scalar")):
            self.launch(operator.__name__, tensors((arguments, keywords)), tensors(result))
        for storage in (tensor.untyped_storage() for tensor in tensors(result) if tensor.device.type == "cpu"):
            if id(storage) not in self.live:
                self.count(id(storage), storage.nbytes())
                weakref.finalize(storage, self.count, id(storage), -storage.nbytes())
        return result

    def count(self, key, change):
        self.live ^= {key}
        self.held += change
        self.peak = max(self.peak, self.held)

    def hollow(self, operator, arguments, keywords):
        def meta(x):
            if isinstance(x, torch.Tensor):
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
            return torch.device("meta") if isinstance(x, torch.device) else x

        if operator.__name__.startswith("equal"):
            return True
        if operator.__name__.startswith("_local_scalar_dense"):
            return operator(*arguments)
        if operator._schema.is_mutable:
            return keywords.get("out", arguments[0]) if operator._schema.returns else None
        if operator.__name__.startswith("index.") and arguments[1][0].dtype == torch.bool:
            return stand_in_for(meta(arguments[0]).flatten())
        call = operator, layout_of((arguments, list(keywords.items())))
        if call not in self.meta_results:
            self.meta_results[call] = operator(*tree_map(meta, arguments), **tree_map(meta, keywords))
        return tree_map(lambda x: stand_in_for(x) if isinstance(x, torch.Tensor) else x, self.meta_results[call])


@pytest.fixture(autouse=True)
def bounded_memory():
    """An operator that escapes being hollowed then fails its test, instead of filling the RAM with a GPU's data."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (WRITABLE_BYTES, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)


@pytest.fixture
def peak(bench, cuda, hurry, monkeypatch):
    def timer(backend, work, *options):
        with cuda.collecting() as launches:
            work()
        launches = launches or [(0, LAUNCH_S)]  # Work on the host alone, such as saving a file, takes time too.
        return timing.Timer(backend, lambda: [cuda.launch(*each) for each in launches], *options)

    def pinned(tensor):
        tensor.untyped_storage().is_host = True
        return tensor

    def as_one_of_two_ranks(lab, function, processes, **arguments):
        lab.rank, lab.world, lab.kind, lab.label, lab.label_zh = 0, 2, "nccl", "", ""
        return function(lab, **arguments)

    cuda.simulate_time()
    monkeypatch.setattr(timing, "BLOCK_S", 0.01)
    monkeypatch.setattr("gpuexp.lab.Timer", timer)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pinned)
    monkeypatch.setattr(extension, "find_nvcc", lambda: None)
    monkeypatch.setattr(ranks, "on_ranks", as_one_of_two_ranks)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)

    def peak(name, card):
        def launch(*operation):
            if cuda.collected is not None:
                cuda.launch(kernel_seconds(card, *operation), LAUNCH_S)

        def collective(*arguments, **_):
            cuda.launch(1e-5 + tensors(arguments)[0].nbytes / card.link_bytes_per_s, COLLECTIVE_LAUNCH_S)

        def all_to_all(out, source, *_):
            collective(out.copy_(source))

        for key, each in {"all_reduce": collective, "all_gather": collective, "all_to_all_single": all_to_all}.items():
            monkeypatch.setattr(torch.distributed, key, each)
        monkeypatch.setattr(cuda.backend, "flush_cache", lambda: cuda.launch(CACHE_BYTES / card.bytes_per_s, LAUNCH_S))
        cuda.properties.total_memory = card.memory_bytes
        with Hollow(launch) as mode:
            bench.run(name, bench.lab(cuda.backend, "full", bench.defaults(name, "full")), **SHORT.get(name, {}))
        assert bench.findings and "out of memory" not in [skip["reason"] for skip in bench.records("skip")]
        assert {key for key, each in bench.findings.items() if each.get("host_bound")} <= BY_NATURE.get(name, set())
        return mode.peak

    return peak


def on_file(name, key, counted_bytes):
    """The figure that the service has, which is first replaced if this is a rewrite."""
    peaks = json.loads(PEAKS.read_text())
    if os.environ.get(REWRITE):
        peaks["experiments"].setdefault(name, {})[key] = counted_bytes
        PEAKS.write_text(json.dumps(peaks, indent=1) + "\n")
    return peaks["experiments"][name][key]


@pytest.mark.parametrize("name", SOURCES)
def test_full_fits_an_a16_and_times_its_gpu(peak, name):
    counted = peak(name, A16)

    assert counted * MARGIN < A16_BUDGET
    assert on_file(name, "peak_bytes", counted) == pytest.approx(counted, rel=DRIFT)


@pytest.mark.parametrize(
    "name", [name for name, text in SOURCES.items() if re.search(r"lab\.(time|race)|probe|gemm", text)]
)
def test_full_fits_an_h100_and_times_its_gpu(bench, peak, name):
    counted = peak(name, H100)

    # An extra point that does not fit is skipped, but a sized default must fit the smallest card that gets it.
    assert counted * MARGIN < (38e9 if "sized(" in SOURCES[name] else H100_BUDGET)
    if re.search(r"grow=True|extra_points|sized\(", SOURCES[name]):
        assert on_file(name, "with_extra_points_bytes", counted) == pytest.approx(counted, rel=DRIFT)
    for key, least in AS_THE_GPU_WOULD.get(name, {}).items():
        assert bench.findings[key]["value"] > least


def test_eager_steps_are_host_bound_on_an_h100(peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)

    with pytest.raises(AssertionError, match="time_saving_pct"):
        peak("gpu_prefix_caching", H100)


def test_the_count_follows_allocations_and_frees():
    with Hollow() as mode:
        x = torch.randn(2**20)
        for _ in range(5):
            x = x * 2

    assert (mode.peak, mode.held) == (2 * 2**22, 2**22)


if __name__ == "__main__":
    PEAKS.write_text(json.dumps({"format": 1, "torch": torch.__version__, "experiments": {}}))
    os.environ[REWRITE] = "1"
    sys.exit(pytest.main([__file__, "-m", "slow"]))

"""The catalog's gates pass on right code, and catch a line that is broken in a copy. Both hold in a GPU's types too."""

import json
import os
import shutil
import sys
from contextlib import closing

import pytest

from support import CHECKOUT
from support.forks import Fork, ForkServer

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("GPU_EXPERIMENT_TEST_SEEDS", 3)))
# Added to the copy's timing.py and ranks.py.
HURRY = "\nWARM_S = BLOCK_S = MIN_S = REST_S = 0\nTARGET_DEVIATION, RACE_ROUNDS = 99, 2\n"
FORK_RANKS = """
import functools, types, support.forks
subprocess = types.SimpleNamespace(**vars(subprocess))
subprocess.Popen = functools.partial(support.forks.Fork, {address!r})
"""
# The file, the line as it is and as it is broken, the experiment, and words of a gate that must fail.
FAULTS = [
    ("attention", ".tril(keys - queries)", ".tril()", "prefix_caching", "completion logits"),
    ("attention", "kv.repeat_interleave(heads // kv.shape[1], dim=1)", "kv.repeat(1, heads // kv.shape[1], 1, 1)",
     "gqa_decode", "equal naive"),
    ("attention", "is_causal=visible is None", "is_causal=False", "kernel_tuning", "SDPA equals"),
    ("model", "torch.arange(start, end,", "torch.arange(end - start,", "inference_sim", "cached logits"),
    ("model", "cache.length = end", "cache.length = end - 1", "llm_inference", "greedy tokens"),
    ("model", "self.length = min(self.length, length)", "self.length = min(self.length, length, 9)",
     "kv_offload", "restored cache"),
    ("model", "if self.recompute_every and", "if False and", "gradient_checkpoint", "really run again"),
    ("memory", "untyped_storage().nbytes()", "numel()", "training_practice", "equals the formula"),
    ("adam", "self.masters or self.weights", "self.weights", "training_practice", "mixed state"),
    ("training", "model(tokens[:, :-1],", "model(tokens[:, 1:],", "quant_accuracy", "learns"),
    ("training", 'self.optimizer.load_state_dict(state["optimizer"])', "pass", "training_practice_v2", "resumed"),
    ("training", "= self.rate * rate_factor", "= 0.0", "model_distillation", "teacher learns"),
    ("tokens", "tokens[at] = self._table", "_ = self._table", "mini_train", "FP32 learns"),
    ("paging", "references[table.blocks[-1]] > 1", "references[table.blocks[-1]] > 2", "paged_attention", "fork"),
    ("paging", "< lengths[", "<= lengths[", "paged_attention", "garbage"),
    ("prefix", "node = node.children[key]\n            path.append(node)\n            self._by_age.pop(node, None)",
     "path.append(node.children[key])\n            self._by_age.pop(path[-1], None)", "prefix_cache_workload",
     "different prefixes"),
    ("scheduler", "self.waiting.appendleft(job)", "pass", "scheduler_sim", "finishes once"),
    ("scheduler", "job.table.release()\n                self", "job.request.output < 9 or job.table.release(); self",
     "scheduler_sim", "conserved"),
    ("speculative", "(target[:, :-1] - draft).clamp_min(0)", "target[:, :-1]",
     "speculative_decode", "follow the target"),
    ("speculative", "text.index_copy_(0, known + kept, following)", "pass",
     "spec_decode_efficiency", "greedy speculation"),
    ("quant", ".round().clamp", ".trunc().clamp", "quant_accuracy", "half a step"),
    ("quant", "(packed & 15, packed >> 4)", "(packed >> 4, packed & 15)", "quant_inference", "packing"),
    ("moe", "top / top.sum(dim=-1, keepdim=True)", "top", "moe_sim", "sum to one"),
    ("moe", "part[:capacity]", "part[: capacity - 1]", "moe_routing", "kept plus dropped"),
    ("collectives", "return 2 * self.all_gather_s", "return self.all_gather_s", "distributed_sim", "ring"),
    ("pipeline", "max(clocks[stage], ready)", "clocks[stage]", "multigpu_sim", "bubbles"),
    ("ranks", "self.rank, self.world, self.kind = rank,", "self.rank, self.world, self.kind = 0,", "distributed_sim",
     "known answer"),
    ("parallel", "context.reduce(summed)", "pass", "megatron_tp_bench", "input's gradient"),
    ("parallel", "(len(batches) * self.world)", "len(batches)", "grad_reduce_step", "whole batch's"),
    ("parallel", "first = dist.get_rank() * outgoing.shape[1]", "first = 0", "moe_routing", "per-token reference"),
    ("roofline", "torch.mm(a, right, out=out)", "torch.mm(a, b, out=out)", "profiling_a16", "GEMM equals float64"),
    ("gpu_multigpu_sim", "replica.weights.copy_(torch.cat(gathered(own)))", "pass", "multigpu_sim", "plain Adam"),
    ("gpu_comm_compute_overlap", "async_op=ahead) if reduce", "async_op=ahead) if reduce > ahead",
     "comm_compute_overlap", "overlapped buckets"),
    ("gpu_model_distillation", "F.kl_div(guess, target,", "F.kl_div(target, guess,", "model_distillation", "objective"),
    ("gpu_lora_serving", "b[chosen]", "b[chosen * 0]", "lora_serving", "gathered"),
    ("gpu_micro_benchmark", "range(launches)", "range(launches - 1)", "micro_benchmark", "launch count"),
    ("gpu_cuda_streams", "zip(buffers, buffers[1:])", "zip(buffers[1:], buffers[2:])",
     "cuda_streams", "right products"),
    ("gpu_training_latency_model", "2 * x * width * a * b", "x * width * a * b", "training_latency_model", "by hooks"),
]  # fmt: skip


@pytest.fixture(scope="session")
def torch_forks():
    """Has loaded torch, and nothing of the kit, which each test copies. Optimisers import `_dynamo`."""
    # By default glibc hands each large tensor back to the kernel, and its successor then faults in page by page.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
    with closing(ForkServer(["-c", "import pytest, torch, torch._dynamo"], env)) as server:
        yield server


@pytest.fixture
def root(tmp_path, torch_forks):
    root = shutil.copytree(CHECKOUT / "experiments", tmp_path / "experiments")
    for name, ending in {"timing": HURRY, "ranks": FORK_RANKS.format(address=torch_forks.address)}.items():
        with (root / f"gpuexp/{name}.py").open("a") as source:
            source.write(ending)
    return root


@pytest.fixture
def gates(root, torch_forks):
    def gates(name, types, seeds):
        """Returns the exit status, and the gates of all seeds."""
        (experiment,) = root.glob(f"*/gpu_{name}.py")
        records, kit = root / "records", CHECKOUT / "tests/kit"
        command = [experiment, "--device=cpu", f"--records={records}", f"--seed={seeds[0]}"]
        if types == "gpu":
            command = [kit / "gpu_types.py", experiment, records, *seeds]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (root, kit, kit.parent)))}
        process = Fork(torch_forks.address, [sys.executable, *command], env=env)
        try:
            status = process.wait(600)
        finally:
            process.kill()
        written = map(json.loads, records.read_text().splitlines())
        return status, [record for record in written if record["type"] == "gate"]

    return gates


@pytest.mark.parametrize("name", sorted(path.stem[4:] for path in CHECKOUT.glob("experiments/[!v]*/gpu_*.py")))
def test_right_code_passes_in_a_gpus_types(gates, name):
    status, found = gates(name, "gpu", SEEDS)

    assert [gate for gate in found if not gate["passed"]] == []
    assert status == 0
    assert len(found) >= len(SEEDS)


@pytest.mark.parametrize("types", ["fp32", "gpu"])
@pytest.mark.parametrize(("file", "right", "wrong", "name", "gate"), FAULTS, ids=[f"{f[0]}-{f[3]}" for f in FAULTS])
def test_a_gate_catches(root, gates, file, right, wrong, name, gate, types):
    (broken,) = root.glob(f"*/{file}.py")
    assert broken.read_text().count(right) == 1
    broken.write_text(broken.read_text().replace(right, wrong))

    status, found = gates(name, types, SEEDS[:1])

    assert status == 1
    assert any(gate in each["name"] for each in found if not each["passed"])

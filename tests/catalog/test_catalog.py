"""The whole catalog through the command line, on today's torch and on 2.0; its runner; and its page.

These runs hurry their timing loops. The real loops run in the main job and in parts 1 and 3 of the acceptance.

`python tests/catalog/test_catalog.py` rewrites docs/catalog.md from the experiments' sources.
"""

import ast
import json
import re
import subprocess
import sys

import pytest

from gpuexp.__main__ import GROUPS, catalog
from gpuexp.signature import as_typed, read_signature
from support import CHECKOUT, HURRY
from support.acceptance import rehearse

# The findings of each experiment on a CPU. `=` gives an exact value; `~` and `%` mark simulated and modelled ones.
FINDINGS = {
    "benchmark": "peak_tflops fp32_tflops bandwidth_gb_s %ridge_point",
    "cuda_graph_deep": "trace_speedup trace_saved_us_per_op %padding_waste_pct=23.84",
    "cuda_streams": "serial_ms %ideal_speedup",
    "kernel_tuning": "layernorm_speedup softmax_speedup addmm_speedup strided_time_ratio sdpa_speedup",
    "micro_benchmark": "dispatch_us %break_even_elements",
    "profiling_a16": "attention_tflops %median_roofline_pct matmul_time_pct",
    "gqa_decode": "gqa_speedup kv_reduction_pct=87.5 expanded_speedup kv_read_gb_s",
    "inference_sim": "peak_tok_s single_tok_s batching_ratio knee_batch",
    "kv_offload": "resident_ms recompute_ms %kv_bytes_per_token=524288",
    "llm_inference": "ttft_ms tpot_ms prefill_tok_s kv_bytes_per_token=1024 %decode_bandwidth_pct %prefill_compute_pct",
    "lora_serving": "merged_speedup merge_ms adapter_params=12288 %merge_payback_calls batched_speedup "
    "~adapter_hit_pct",
    "model_distillation": "compression_ratio=3.300 student_speedup teacher_loss scratch_loss distilled_loss",
    "paged_attention": "gather_overhead_pct ~paged_waste_pct=2.841 ~contiguous_waste_pct=49.902",
    "prefix_cache_workload": "~multi_turn_hit_pct=80.44 ~multi_turn_token_hit_pct=88.54 ~system_prompt_hit_pct "
    "~zipf_hit_pct ~evictions",
    "prefix_caching": "time_saving_pct token_saving_pct=70.0",
    "quant_accuracy": "per_tensor_error per_channel_error kv_int8_cosine attention_error int8_added_loss "
    "int4_added_loss",
    "quant_inference": "int8_speedup int4_speedup int4_bits_per_weight=4.125",
    "scheduler_sim": "~max_concurrent=78 ~continuous_speedup ~ttft_p99_ms ~tpot_p99_ms ~preemptions",
    "spec_decode_efficiency": "wall_speedup acceptance_pct draft_cost_ratio verify_cost_ratio %predicted_speedup "
    "%break_even_draft_cost=0.511",
    "speculative_decode": "%best_k=3 %best_speedup=1.747 %tokens_per_round=2.533 ~tv_distance",
    "grad_reduce_step": "optimizer_ms optimizer_memory_pct=75.0 gloo_reduce_pct gloo_accumulation_speedup "
    "%accumulation_saving_pct",
    "gradient_checkpoint": "activation_saving_pct time_overhead_pct",
    "megatron_tp_bench": "gloo_efficiency_pct allreduces_per_block=4 shard_efficiency_pct %nvlink_efficiency_pct "
    "%pcie_efficiency_pct",
    "mini_train": "fp32_loss bf16_loss underflow_pct scaled_underflow_pct bf16_speedup",
    "moe_routing": "imbalance_ratio balanced_imbalance_ratio dropped_pct %compute_to_comm_ratio gloo_all_to_all_ms",
    "moe_sim": "active_dense_time_ratio total_dense_time_ratio active_expert_pct=25.0 %expected_experts_touched=7.199",
    "training_latency_model": "%prediction_gap_pct step_ms %predicted_step_ms backward_forward_ratio %ridge_point",
    "training_practice": "bytes_per_param=16 fp32_bytes_per_param=16 bf16_bytes_per_param=8 %max_params "
    "activation_bytes_per_token",
    "training_practice_v2": "final_loss train_tok_s %mfu_pct data_time_pct optimizer_time_pct checkpoint_ms "
    "%entropy_floor_loss=1.2130",
    "comm_compute_overlap": "gloo_overlap_speedup gloo_hidden_pct ~bucket_speedup=1.391 ~exposed_ms=15.0",
    "distributed_sim": "gloo_bus_gb_s gloo_latency_us %gloo_fit_gap_pct %allreduce_ms=81.737",
    "multigpu_sim": "%nvlink_comm_pct=3.574 %pcie_comm_pct=25.77 %zero1_bytes_per_param=5.5 "
    "%zero2_bytes_per_param=3.75 %zero3_bytes_per_param=2.0 ~bubble_pct=15.79 ~gpipe_peak_microbatches=16 "
    "~one_f_one_b_peak_microbatches=4 gloo_zero1_state_ratio=0.500",
}
# Each is skipped, with its reason, when the timings that it needs are unclear.
MAY_BE_SKIPPED = {"break_even_elements", "merge_payback_calls", "gloo_fit_gap_pct"}
WITH_SETTINGS = [
    ("gqa_decode", "kv_heads=4", "kv_reduction_pct=75.0"),
    ("speculative_decode", "draft_cost=0.05", "best_k=6 best_speedup=2.353 tokens_per_round=3.059"),
    ("speculative_decode", "acceptance=0.9", "best_k=8 best_speedup=2.784 tokens_per_round=6.126"),
    ("scheduler_sim", "seq_len=513", "max_concurrent=75"),
    ("scheduler_sim", "seq_len=4096", "max_concurrent=9"),
    ("prefix_caching", "group=16", "token_saving_pct=75.0"),
    ("prefix_cache_workload", "turns=8", "multi_turn_hit_pct=68.82 multi_turn_token_hit_pct=78.75"),
    ("grad_reduce_step", "micro_ms=1.33 reduce_ms=0.97", "accumulation_saving_pct=39.54"),
    ("training_latency_model", "peak_tflops=14.7 bandwidth_gb_s=170", "ridge_point=86.47"),
    ("training_practice", "memory_gb=15", "max_params=937500000"),
]
CHINESE = re.compile("[\u4e00-\u9fff]")


def assert_exact(run, words):
    found = {finding["key"]: finding["value"] for finding in run["findings"]}
    for key, value in re.findall(r"(\w+)=(\S+)", words):
        assert f"{found[key]:.{len(value.partition('.')[2])}f}" == value if "." in value else found[key] == int(value)


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    """The acceptance runs the whole catalog on today's torch, so its archive serves here too."""
    return rehearse(tmp_path_factory.mktemp("acceptance"), "PART=2", PYTHONPATH=str(HURRY))


@pytest.mark.slow
@pytest.mark.xdist_group("rehearsal")
@pytest.mark.parametrize("name", FINDINGS)
def test_each_experiment_gives_its_findings_and_a_note(rehearsal, name):
    (path,) = rehearsal.folder.glob(f"notebook/runs/*[0-9]-{name.replace('_', '-')}-????????/run.json")

    assert rehearsal.results[f"gates[gpu_{name}]"] == "passed"
    assert rehearsal.status == 0
    assert_whole(rehearsal.folder, json.loads(path.read_bytes()), name, "## How to read this")


@pytest.mark.slow
@pytest.mark.parametrize("name", FINDINGS)
def test_each_experiment_does_so_on_old_torch_and_in_chinese(user, conda, name):
    user.profile("local", python=str(conda / "envs/myconda/bin/python"), env={"PYTHONPATH": str(HURRY)})

    run = user.json("run", f"gpu_{name}", "--lang", "zh")

    assert run["environment"]["torch"].startswith("2.0.")
    assert_whole(user.root, run, name, "## 如何解读")


def assert_whole(root, run, name, heading):
    bases = {"": "measured", "~": "simulated", "%": "modelled"}
    expected = {key: bases[mark] for mark, key in re.findall(r"(?:^| )([~%]?)(\w+)", FINDINGS[name])}
    found = {finding["key"]: finding["basis"] for finding in run["findings"]}
    assert {key: expected[key] for key in MAY_BE_SKIPPED & expected.keys()} | found == expected
    assert_exact(run, FINDINGS[name])
    assert run["gates"]
    assert run["conclusions"]
    assert all(each["title"] for each in run["findings"])
    assert all(each["title_zh"] for each in run["findings"])
    assert all(CHINESE.search(each["text_zh"]) for each in run["conclusions"])
    note, folder = (root / run["note"]).read_text("utf-8"), root / run["dir"]
    assert ".png)" in note
    assert "No plot" not in note
    assert "无法作图" not in note
    assert heading in note
    assert "Warning" not in (folder / "log.txt").read_text("utf-8")
    assert list(folder.glob("files/*")) == []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings", "values"), WITH_SETTINGS)
def test_a_setting_reaches_its_exact_value(user, name, settings, values):
    user.profile("local", env={"PYTHONPATH": str(HURRY)})

    assert_exact(user.json("run", f"gpu_{name}", *(f"--set={pair}" for pair in settings.split())), values)


@pytest.mark.slow
def test_parameters_out_of_range_or_at_odds_are_refused_with_the_reason(user):
    assert "above the maximum" in user.error("run", "gpu_speculative_decode", "--set", "acceptance=70")["message"]

    run = user.json("run", "gpu_gqa_decode", "--set", "kv_heads=3", status=1)

    assert "kv_heads (3) must divide heads (16)" in json.dumps(run["advice"]) and not run["findings"]


@pytest.mark.slow
def test_the_runner_needs_only_torch_continues_past_a_failure_and_resumes(tmp_path, conda):
    def runner(*words):
        command = [conda / "envs/myconda/bin/python", CHECKOUT / "experiments/gpuexp", tmp_path, *words]
        return subprocess.run(command, capture_output=True, text=True)

    def states():
        summary = json.loads((tmp_path / "summary.json").read_text())["experiments"]
        return [entry["state"] for entry in summary.values()]

    on_cpu = ("--device=cpu", "--size=quick", "gpu_scheduler_sim")
    assert "--device cpu" in runner().stderr  # It never falls back to the CPU.
    assert runner(*on_cpu, "gpu_speculative_decode", "--timeout=0.01").returncode == 1
    assert states() == ["timed_out"] * 2

    assert runner(*on_cpu).returncode == 0
    records = (tmp_path / "gpu_scheduler_sim.jsonl").stat()
    assert "2 of 2 succeeded" in runner(*on_cpu, "gpu_speculative_decode").stdout and states() == ["succeeded"] * 2
    assert (tmp_path / "gpu_scheduler_sim.jsonl").stat().st_mtime_ns == records.st_mtime_ns and records.st_size
    assert "another size" in runner("--device=cpu").stderr


def page():
    lines = [
        "# The catalog\n",
        "Generated from the experiments' sources. [Methods](reference/catalog-methods.md) has their shared rules.\n",
    ]
    sources = {name: (path, ast.parse(path.read_bytes())) for name, path in catalog().items()}
    for group in GROUPS:
        lines.append(f"## {group.capitalize()}\n")
        for name, (path, module) in sources.items():
            if path.parent.name == group:
                lines += section(name, path, module)
    return "\n".join(lines)


def section(name, path, module):
    signature = read_signature(module)
    calls = (node for node in ast.walk(module) if isinstance(node, ast.Call))
    (method,) = (call.keywords[0].value.value for call in calls if ast.unparse(call.func) == "lab.explain")
    settings = []
    for key, each in signature.parameters.items():
        quick = "" if each.quick == each.default else f" (quick `{as_typed(each.quick)}`)"
        settings.append(f"`{key}={as_typed(each.default)}`{quick}")
    return [
        f"### [{name}](../{path.relative_to(CHECKOUT)})\n",
        f"**{signature.question}** {signature.question_zh}\n",
        f"{method}\n",
        f"Parameters: {', '.join(settings)}.\n",
    ]


def test_list_reads_from_a_files_head_what_the_whole_file_says(user):
    listed = {entry["name"]: entry for entry in user.json("list")}
    for path in (path for group in GROUPS for path in (CHECKOUT / "experiments" / group).glob("gpu_*.py")):
        whole, entry = read_signature(ast.parse(path.read_bytes())), listed.pop(path.stem)
        assert (entry["question"], entry["topics"]) == (whole.question, list(whole.topics))
        assert list(entry["parameters"]) == list(whole.parameters)
    assert {entry["group"] for entry in listed.values()} == {"validation"}


def test_the_page_is_current_and_the_catalog_whole():
    assert sorted(catalog()) == sorted(f"gpu_{name}" for name in FINDINGS) and len(FINDINGS) == 32
    assert (CHECKOUT / "docs/catalog.md").read_text("utf-8") == page(), f"Run: {sys.executable} {__file__}"


if __name__ == "__main__":
    (CHECKOUT / "docs/catalog.md").write_text(page(), "utf-8")

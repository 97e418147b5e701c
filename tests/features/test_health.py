"""`validate` from the command line to its verdict, on a CPU and with planted faults."""

import json
import shutil

import pytest

from support import CHECKOUT


def statuses(run):
    return {check["name"]: check["status"] for check in run["checks"]}


@pytest.mark.slow
def test_a_cpu_is_validated_and_what_it_cannot_show_is_no_pass(user):
    run = user.json("validate", "--minutes", 0.05, "--lang", "zh")

    assert run["verdict"] == "UNKNOWN"
    assert statuses(run) == {
        **dict.fromkeys(("preflight", "gemm_result", "soak", "leak"), "PASS"),
        **dict.fromkeys(("throttling", "bandwidth", "memory_integrity"), "UNKNOWN"),
        **dict.fromkeys(("pcie", "power", "temperature", "ecc"), "SKIP"),
    }
    assert json.loads(user.read(f"{run['dir']}/validation.json"))["checks"] == run["checks"]
    assert "总评：UNKNOWN" in user.read(run["note"])
    assert user.read(run["note"]).count(".png)") == 4
    assert "**UNKNOWN**" in user.read("MEMORY.md")


def test_a_duration_out_of_range_is_refused(user):
    assert "--minutes must be" in user.error("validate", "--minutes", 5000)["message"]


SLOWER = "fast, gemm = gemm, lambda: [fast() for _ in range(1 + 9 * (time.time() > began_at + 8))]"
# The part, a statement, what is put before it, and the check that must change.
PLANTED = {
    "a flipped bit": ("memory_integrity", "    faults = []", "pieces[0][5] ^= 1 << 40", "memory_integrity=FAIL"),
    "a wrong address": ("memory_integrity", "    faults = []", "pieces[0].copy_(pieces[1])", "memory_integrity=FAIL"),
    "a wrong copy": ("bandwidth_sweep", "    if not lab.gate", "target[0, 0] = 2", "bandwidth=FAIL"),
    "a slowdown": ("sustained_gemm", "        for at_s,", SLOWER, "throttling=WARN"),
    "a leak": (
        "soak",
        "        held[1:] =",
        "tokens.kept = getattr(tokens, 'kept', 0), torch.ones(2**23)",
        "leak=WARN",
    ),
    "a NaN": ("soak", "        tallies = torch", "self.inputs[0, -1, 0] = torch.nan", "soak=FAIL"),
    "a finite wrong product": ("soak", "        tallies = torch", "self.inputs[0, -1, 0] += 1", "soak=FAIL"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_reaches_the_verdict(user, fault):
    name, right, wrong, expected = PLANTED[fault]
    source = (CHECKOUT / f"experiments/validation/gpu_{name}.py").read_text()
    assert source.count(right) == 1
    user.write("faulty.py", source.replace(right, f"{right[: -len(right.lstrip())]}{wrong}\n{right}").encode())
    (check, status), short = expected.split("="), ["--set", "minutes=0.001"] * (name == "soak")

    run = user.json("run", "faulty.py", *short, status=int(status == "FAIL"))

    assert statuses(run)[check] == status == run["verdict"]
    assert not run["advice"]
    assert fault != "a flipped bit" or "byte 40, XOR 0x10000000000" in user.read(run["note"])


@pytest.mark.slow
def test_each_gpu_has_its_own_checks_and_a_crash_or_hang_fails_only_its_own(user):
    folder = shutil.copytree(CHECKOUT / "experiments/validation", user.root / "copy")
    two = "import gpuexp.cards\ngpuexp.cards.selections = lambda lab: [{'CARD': '0'}, {'CARD': '1'}]\n"
    for name, right, wrong in (
        ("validate", "from gpuexp.cards", f"{two}from gpuexp.cards"),
        ("validate", 'sweep.py", SPARE_S', 'sweep.py", 45'),
        ("bandwidth_sweep", "CPU_MIB = 1024", "CPU_MIB = __import__('time').sleep(600 * int(os.environ['CARD']))"),
        ("soak", "ROWS, REPEATS = 40, 8", "ROWS, REPEATS = 40, 8 // int(os.environ['CARD'])"),
    ):
        text = (path := folder / f"gpu_{name}.py").read_text()
        path.write_text(text.replace(right, wrong).replace("annotations\n", "annotations\nimport os\n"))

    run = user.json("run", "copy/gpu_validate.py", "--set", "minutes=0.02", status=1)

    failed = {check["name"]: check["evidence"] for check in run["checks"] if check["status"] == "FAIL"}
    assert "ZeroDivisionError" in failed.pop("gpu0_soak")
    assert "had not ended" in failed.pop("gpu1_bandwidth")
    assert not failed
    assert statuses(run)["gpu1_soak"] == "PASS"
    assert len(run["checks"]) == 22

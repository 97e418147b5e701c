"""From a validation's records and telemetry to its checks, its verdict and its report."""

import math
import tomllib
from pathlib import Path

from agent.core.files import write_atomically
from agent.core.run import Check, CheckStatus, Run
from agent.results.health.checks import CHECKS, Card, judge
from agent.results.records import Observation
from agent.results.telemetry import Node

WORST_FIRST: tuple[CheckStatus, ...] = ("FAIL", "UNKNOWN", "WARN", "PASS")


def run_checks(observations: list[Observation], node: Node | None, is_gpu: bool, disturbed: bool) -> list[Check]:
    """A whole validation has every check for every GPU; a part that ran alone has only its own."""
    planned = next((one.facts.get("cards") for one in observations if one.part == "plan"), None)
    count, checks = min(planned, 64) if isinstance(planned, int) else 1, []
    actions = tomllib.loads(Path(__file__).with_name("actions.toml").read_text("utf-8"))
    for index in range(count):
        own = [one for one in observations if one.card == index]
        card = Card(
            name=next((one.device for one in reversed(own) if one.device), ""),
            is_gpu=is_gpu,
            disturbed=disturbed,
            seen={one.part: one.facts for one in own if one.part != "crash"},
            crashes={str(one.facts.get("source")): str(one.facts.get("problem")) for one in own if one.part == "crash"},
            sensors=node.gpus[index] if node and index < len(node.gpus) else None,
            began_at=node.began_at if node else 0,
            last_at=max((one.at for one in own), default=math.inf),
        )
        for check, part in CHECKS.items():
            if planned or part in card.seen:
                status, en, zh = judge(check, part, card)
                name = f"gpu{index}_" * (count > 1) + check.__name__
                action, action_zh = actions[check.__name__].values() if status in ("WARN", "FAIL") else (None, None)
                checks.append(
                    Check(name=name, status=status, evidence=en, evidence_zh=zh, action=action, action_zh=action_zh)
                )
    return checks


def record_verdict(run: Run, folder: Path) -> None:
    """From the run's checks. Also writes the report as JSON."""
    statuses = {check.status for check in run.checks}
    run.verdict = next((status for status in WORST_FIRST if status in statuses), "UNKNOWN")
    # Here a failed gate is the hardware's fault, and its check says what to do.
    run.advice = [advice for advice in run.advice if advice.rule != "gate_failed"]
    fields = {"format", "id", "host", "device", "verdict", "checks", "findings", "usage", "environment", "started_at"}
    write_atomically(folder / "validation.json", run.model_dump_json(include=fields, indent=1) + "\n")

"""Answers a trigger with the service alone. The person typed it, so no guard applies."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from agent.core import catalog
from agent.core.errors import UsageError
from agent.core.events import Progress
from agent.core.run import Run, State
from agent.core.store import RunStore
from agent.interfaces.chat import topics
from agent.interfaces.chat.triggers import Trigger, is_chinese, parse
from agent.notes.figures import figure
from agent.notes.index import load_index
from agent.service import Service

EXAMPLES = '"gpu test", "gpu benchmark", "A16 benchmark", "run gpu experiment cuda graph" and "跑GPU实验 cuda graph"'


@dataclass
class Answer:
    reply: str
    runs: list[Run] = field(default_factory=list)
    usage: dict[str, int] = field(default_factory=dict)
    failed: bool = False  # A trigger's run did not succeed.

    def as_json(self) -> dict[str, Any]:
        return {"reply": self.reply, "runs": [run.as_json() for run in self.runs], "usage": self.usage}


class Shortcut:
    """One message, read as a trigger."""

    def __init__(self, service: Service, message: str, hosts: list[dict[str, Any]]) -> None:
        self._service, self._zh = service, is_chinese(message)
        self._names = [host["name"] for host in hosts]
        self._cards = (
            _hosts_by_card(service, hosts) if "benchmark" in unicodedata.normalize("NFKC", message).lower() else {}
        )
        self.trigger = parse(message, self._names, self._cards)

    def _t(self, en: str, zh: str) -> str:
        return zh if self._zh else en

    async def answer(self, progress: Progress, has_model: bool) -> Answer | None:
        """None if the message needs a model."""
        trigger = self.trigger
        if trigger is None or not (trigger.leads or (trigger.held_back and not has_model)):
            return None
        host, words = self._host(trigger)
        entries = await self._service.experiments() if words or trigger.kind == "experiment" else []
        choices, sure = self._choices(trigger, words, entries)
        if words and not (choices and sure) and has_model:
            return None
        if trigger.held_back:
            opening = self._t("Nothing was run. To run one, say:", "没有运行任何实验。如需运行，请说：")
            return Answer(self._offer(opening, choices or entries or await self._service.experiments()))
        if len(choices) == 1 and sure:
            run = await self._service.run(choices[0]["name"], host, lang="zh" if self._zh else None, progress=progress)
            return Answer(self._summary(run, trigger, host), [run], failed=run.state is not State.SUCCEEDED)
        if choices:
            return Answer(self._offer(self._t("Nothing was run. Did you mean:", "没有运行任何实验。你是指："), choices))
        if words:
            known = f"Experiments: {', '.join(entry['name'] for entry in entries)}. Hosts: {', '.join(self._names)}."
            raise UsageError("unknown_experiment", f"No experiment, file or host matches {' '.join(words)!r}.", known)
        state = self._state(await self._service.check(host))
        return Answer(
            state if trigger.kind == "test" else self._offer(f"{state}\n{self._t('Say:', '请说：')}", entries)
        )

    def _host(self, trigger: Trigger) -> tuple[str | None, list[str]]:
        """The host that the message names, and its other words."""
        named = [word for word in trigger.words if word in self._names]
        if len(set(named)) > 1:
            raise UsageError("ambiguous_host", f"The message names several hosts: {', '.join(named)}.", "Name one.")
        host = named[0] if named else self._cards.get((trigger.card or "").lower())
        return host, [word for word in trigger.words if word not in named]

    def _choices(
        self, trigger: Trigger, words: list[str], entries: list[topics.Entry]
    ) -> tuple[list[topics.Entry], bool]:
        if not words:
            return [{"name": "gpu_benchmark", "question": ""}] if trigger.kind == "benchmark" else [], True
        name = words[0] if (is_file := words[0].lower().endswith(tuple(catalog.SUFFIXES))) else f"{words[0]}.py"
        if len(words) == 1 and (is_file or os.path.isfile(name)):
            if catalog.find(self._service.workspace, name).by_model:
                hint = f"Read it, then type: gpu-experiment run {name}"
                raise UsageError("not_allowed", f"A model wrote {name}, so a trigger does not run it.", hint)
            return [{"name": name, "question": ""}], True
        found, sure = topics.candidates(words, entries)
        # "gpu test cuda" more likely asks whether CUDA works than for the one experiment with that word.
        return found, sure and not (trigger.kind == "test" and len(words) == 1 and words[0].isalpha())

    def _offer(self, opening: str, entries: list[topics.Entry]) -> str:
        phrase = self._t("run gpu experiment", "跑GPU实验")
        lines = (
            f"  {phrase} {e['name']}    {self._t(e['question'], e.get('question_zh') or e['question'])}"
            for e in entries
        )
        return "\n".join([opening, *(line.rstrip() for line in lines)])

    def _state(self, report: dict[str, Any]) -> str:
        devices = ", ".join(f"{gpu['name']} ({gpu['state']})" for gpu in report["gpus"])
        devices = devices or self._t(
            f"no GPU, so it uses its {report['device'].upper()}", f"没有 GPU，将使用 {report['device'].upper()}"
        )
        versions = f"Python {report['python']}, torch {report['torch'] or '–'}"
        line = self._t(
            f"Host {report['host']} is {report['state']}: {devices}. {versions}.",
            f"主机 {report['host']} 可用（{report['state']}）：{devices}。{versions}。",
        )
        return "\n".join([line, *report["constraints"], *report["warnings"]])

    def _summary(self, run: Run, trigger: Trigger, host: str | None) -> str:
        lines = [f"{run.experiment} · {run.device.name} · {run.host} · {run.state}"]
        if trigger.card and host is None:
            card = trigger.card.upper()
            lines.append(
                self._t(
                    f"No host is known to have an {card}, so the default host ran it.",
                    f"没有已知的 {card} 主机，已在默认主机上运行。",
                )
            )
        if run.state is State.SUCCEEDED:
            lines += [self._t(remark.text, remark.text_zh or remark.text) for remark in run.conclusions]
            lines += [f"  {f.key} = {figure(f, run.lang)} ({f.basis})" for f in run.findings[:12]]
        lines += [self._t(remark.text, remark.text_zh or remark.text) for remark in run.warnings]
        lines += [
            f"{advice.evidence}\n{self._t(advice.action, advice.action_zh or advice.action)}" for advice in run.advice
        ]
        return "\n".join(lines + ([self._t(f"Note: {run.note}", f"笔记：{run.note}")] if run.note else []))


def _hosts_by_card(service: Service, hosts: list[dict[str, Any]]) -> dict[str, str]:
    """Hosts by name, else by the GPU that they last ran on, else by one that their constraints mention."""
    histories = load_index(RunStore(service.workspace)).experiments.values()
    runs = sorted((entry for history in histories for entry in history.recent), key=lambda entry: entry.order)
    last_gpu = {entry.host: entry.device.name for entry in runs if entry.device.kind == "cuda"}
    cards: dict[str, str] = {}
    for host in sorted(hosts, key=lambda host: (host["name"] in last_gpu, host["default"])):
        text = last_gpu.get(host["name"]) or " ".join(host.get("constraints", ()))
        cards |= dict.fromkeys(
            re.findall(r"\b(?:[a-z]{1,2}\d{1,3}[a-z]?|\d0\d0)\b", text.lower(), re.ASCII), host["name"]
        )
    return cards | {host["name"].lower(): host["name"] for host in hosts}

"""Trigger phrases, which are answered without a model and with the user's own rights.

A trigger is a phrase with nothing around it but filler, a host, and the name, topic or file of an experiment.
"""

import asyncio
import os
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from agent.core import catalog
from agent.core.errors import UsageError
from agent.core.events import Progress
from agent.core.messages import in_lang, message
from agent.core.run import Run, State
from agent.core.store import RunStore
from agent.notes.memory import load_index
from agent.notes.render import figure
from agent.service import Service

EXAMPLES = '"gpu test", "gpu benchmark", "A16 benchmark", "run gpu experiment cuda graph" and "跑GPU实验 cuda graph"'
Entry = dict[str, Any]  # One of `Service.experiments()`.

_FLAGS = re.IGNORECASE | re.ASCII  # With ASCII, a Chinese character beside a Latin word is a word boundary.
_PHRASE = (
    r"(?P<experiment>\brun(?: (?:an?|the|my))?[ _-]*gpu[ _-]*experiments?\b"
    r"|(?:跑|运行|做) ?(?:一下|一个|一次|个|下)? ?gpu ?[实實][验驗])"
    r"|(?P<benchmark>\b(?:gpu|(?P<card>CARDS))[ _-]*benchmarks?\b)"
    r"|(?P<test>\bgpu[ _-]*test\b)"
)
_FILLER = (
    r"\b(?:please|pls|kindly|hi|hey|ok|now|just|thanks?|let'?s|run|do|start|an?|the|my|for|me|i|you|we"
    r"|want to|again|on|about|with|of|using|host|called|named|experiments?)\b"
    "|请|可以|帮我|帮忙|麻烦|给我|替我|我想|我要|你好|你|现在|一下|一个|谢谢|吧|在|用|关于|的|实验|主机"
    "|再|重新|看看|试试|一次|一遍|[跑做来][个下]?|运行|执行|(?<![准能])测试?|上面|上(?!下)"
)
_QUESTION_OR_REFUSAL = (
    r"\?|\b(?:what(?:'s)?|how(?: to)?|why|when|which|whether|should|shall|can|could|would|will|does|did|is|are|was"
    r"|do (?:i|we|you|not)|don'?t|not|never|no(?: need to)?|stop|cancel|skip|without)\b|^ ?(?:about|关于) ?(?:the ?)?$"
    "|你(?:正?在|是)|怎[么样]样?|如何|为什么|是?什么|是否|能否|能不能|可不可以|要不要|多久|多少|吗|么|呢"
    "|先?(?:不要|不用|不必|不想|不需要|无需|(?<![区差级类分识])别|勿|不(?![同一]))|停止|取消"
)


@dataclass
class Answer:
    reply: str
    runs: list[Run] = field(default_factory=list)
    usage: dict[str, int] = field(default_factory=dict)
    failed: bool = False  # A trigger's run did not succeed.

    def as_json(self) -> dict[str, Any]:
        return {"reply": self.reply, "runs": [run.as_json() for run in self.runs], "usage": self.usage}


@dataclass(frozen=True)
class Trigger:
    kind: str  # experiment, benchmark or test.
    lang: str
    card: str | None  # The A16 of "A16 benchmark".
    hosts: list[str]
    words: list[str]  # The rest, which may name an experiment.
    is_first: bool  # No such word comes before the phrase.
    asks_or_refuses: bool
    forbids_runs: bool  # It opens with a question or a refusal, so not even the model may start a run.


def language_of(text: str) -> str:
    return "zh" if re.search(r"[\u4e00-\u9fff]", text) else "en"


def parse(text: str, hosts: Collection[str], cards: Collection[str] = ()) -> Trigger | None:
    """Find a trigger phrase. `cards` are the words that may replace "gpu" before "benchmark"."""
    text = " ".join(unicodedata.normalize("NFKC", text).replace("’", "'").split())
    match = re.search(_PHRASE.replace("CARDS", _any_of(["a16", *cards])), text, _FLAGS)
    if not match:
        return None
    before, asks_before = _words(text[: match.start()], hosts)
    after, asks_after = _words(text[match.end() :], hosts)
    is_first = all(word in hosts for word in before)
    return Trigger(
        kind=str(match.lastgroup),
        lang=language_of(text),
        card=match["card"],
        hosts=sorted(set(before + after) & set(hosts)),
        words=[word for word in before + after if word not in hosts],
        is_first=is_first,
        asks_or_refuses=asks_before or asks_after,
        forbids_runs=is_first and asks_before,
    )


def how_to_optimize(text: str) -> Answer | None:
    """Answer "optimize" or "优化" where there is no model, since only a model or a program can propose changes."""
    text = unicodedata.normalize("NFKC", text)
    if not re.search(r"\boptimi[sz]e\b|[优優]化(?!器)", text, _FLAGS):
        return None
    script, *edited = re.findall(r"[\w./-]+\.(?:py|cu|sh)\b", text, re.ASCII) or ["bench.py"]
    edits = " ".join(f"--edit {name}" for name in edited or ["FILE"])
    return Answer(message("chat.how_to_optimize", script=script, edits=edits).in_lang(language_of(text)))


def _any_of(words: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))


def _words(text: str, hosts: Collection[str]) -> tuple[list[str], bool]:
    """Return the words that are not filler, and whether the text asks or refuses."""
    by_lower = {host.lower(): host for host in hosts}
    # Paths, hosts and names like no_stop are set aside first, since they may contain any word.
    suffix = f"(?:{_any_of(catalog.SUFFIXES)})"
    path = rf""""[^"]+{suffix}"|'[^']+{suffix}'|[^\s,:;"'`()\[\]“”「」《》]+{suffix}\b"""
    name = rf"({path}|(?<![\w.-])(?:{_any_of(hosts)})(?![\w-])|\w+(?:[_-]\w+)+)"
    words, asks = [], False
    for index, part in enumerate(re.split(name, text, flags=_FLAGS)):
        if index % 2:
            words.append(by_lower.get(part.lower(), part.strip("\"'")))
        else:
            part, count = re.subn(_QUESTION_OR_REFUSAL, " ", part, flags=_FLAGS)
            words += re.findall(r"[A-Za-z0-9=]+|[^\W\x00-\x7f]+", re.sub(_FILLER, " ", part, flags=_FLAGS))
            asks |= count > 0
    return words, asks


async def hosts_by_card(service: Service) -> dict[str, str]:
    """Map a word like a16 to the host of that name, else to one whose last run or constraints name that GPU."""
    hosts, index = await service.hosts(), await asyncio.to_thread(load_index, RunStore(service.workspace))
    runs = sorted((run for history in index.experiments.values() for run in history.recent), key=lambda run: run.order)
    last_gpu = {run.host: run.device.name for run in runs if run.device.kind == "cuda"}
    cards = {}
    for host in sorted(hosts, key=lambda host: (host["name"] in last_gpu, host["default"])):
        text = last_gpu.get(host["name"]) or " ".join(host.get("constraints", ()))
        for card in re.findall(r"\b(?:[a-z]{1,2}\d{1,3}[a-z]?|\d0\d0)\b", text.lower(), re.ASCII):
            cards[card] = host["name"]
    return cards | {host["name"].lower(): host["name"] for host in hosts}


async def answer(
    service: Service, trigger: Trigger, cards: dict[str, str], progress: Progress, has_model: bool
) -> Answer | None:
    """Run what the trigger names, check its host, or list the choices. Return None if it takes a model."""
    if not trigger.is_first and (has_model or not trigger.asks_or_refuses):
        return None
    if len(trigger.hosts) > 1:
        raise UsageError("ambiguous_host", f"The message names several hosts: {', '.join(trigger.hosts)}.", "Name one.")
    host = trigger.hosts[0] if trigger.hosts else cards.get((trigger.card or "").lower())
    entries = await service.experiments()
    choices, is_certain = _choices(service, trigger, entries)
    if trigger.words and not is_certain and has_model:
        return None
    if trigger.asks_or_refuses:
        return Answer(_offer("chat.nothing_run", choices or entries, trigger.lang))
    if len(choices) == 1 and is_certain:
        run = await service.run(
            choices[0]["name"], host, lang="zh" if trigger.lang == "zh" else None, progress=progress
        )
        return Answer(_summary(run, trigger, host), [run], failed=run.state is not State.SUCCEEDED)
    if choices:
        return Answer(_offer("chat.did_you_mean", choices, trigger.lang))
    if trigger.words:
        hint = "`gpu-experiment list` shows the experiments, and `gpu-experiment host list` the hosts."
        raise UsageError(
            "unknown_experiment", f"No experiment, file or host matches {' '.join(trigger.words)!r}.", hint
        )
    state = _host_state(await service.check(host), trigger.lang)
    return Answer(state if trigger.kind == "test" else f"{state}\n{_offer('chat.offer', entries, trigger.lang)}")


def _choices(service: Service, trigger: Trigger, entries: list[Entry]) -> tuple[list[Entry], bool]:
    """Return the experiments that the trigger may mean, and whether they match by a file, a name or a topic."""
    words = trigger.words
    if not words:
        return [{"name": "gpu_benchmark"}] if trigger.kind == "benchmark" else [], True
    is_file = words[0].lower().endswith(tuple(catalog.SUFFIXES))
    name = words[0] if is_file else f"{words[0]}.py"
    if len(words) == 1 and (is_file or os.path.isfile(name)):
        if catalog.find(service.workspace, name).by_model:
            hint = f"Read it, then type: gpu-experiment run {name}"
            raise UsageError("not_allowed", f"A model wrote {name}, so a trigger does not run it.", hint)
        return [{"name": name}], True
    # A model must not be able to attract the user's trigger to its own code by its choice of name or topics.
    entries = [entry for entry in entries if not entry.get("by_model")]
    wanted = _squeezed("".join(words))
    named = [entry for entry in entries if _squeezed(entry["name"]) in (wanted, f"gpu{wanted}")]
    if named := named or [entry for entry in entries if _covers(words, [entry["name"], *entry.get("topics", ())])]:
        # "gpu test cuda" more likely asks whether CUDA works than for the one experiment with that word.
        return named, not (trigger.kind == "test" and len(words) == 1 and words[0].isalpha())
    return [entry for entry in entries if _covers(words, [entry["question"], entry.get("question_zh") or ""])], False


def _squeezed(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.lower())


def _covers(words: list[str], texts: list[str]) -> bool:
    """Return whether every word is in the texts. Latin words match whole, singular or plural, or run together."""
    known = set()
    for text in texts:
        parts = re.findall(r"[a-z0-9]+", text.lower())
        known |= {"".join(parts[at : at + n]).removesuffix("s") for at in range(len(parts)) for n in (1, 2, 3, 4)}
    joined = " ".join(map(_squeezed, texts))
    return all(word.removesuffix("s") in known if word.isascii() else word in joined for word in map(_squeezed, words))


def _offer(opening: str, entries: list[Entry], lang: str) -> str:
    lines = [message(opening).in_lang(lang)]
    for entry in entries:
        question = in_lang(lang, entry.get("question", ""), entry.get("question_zh"))
        lines.append(f"  {message('chat.phrase').in_lang(lang)} {entry['name']}    {question}".rstrip())
    return "\n".join(lines)


def _host_state(report: dict[str, Any], lang: str) -> str:
    gpus = ", ".join(f"{gpu['name']} ({gpu['state']})" for gpu in report["gpus"])
    state = message(
        "chat.host_free" if report["state"] == "free" else "chat.host_in_use",
        host=report["host"],
        devices=gpus or ("Slurm" if report["cluster"] else message("chat.no_gpu", device=report["device"].upper())),
        versions=f"Python {report['python']}, torch {report['torch'] or '–'}",
    )
    return "\n".join([state.in_lang(lang), *report["constraints"], *report["warnings"]])


def _summary(run: Run, trigger: Trigger, host: str | None) -> str:
    lang, lines = trigger.lang, [f"{run.experiment} · {run.device.name} · {run.host} · {run.state}"]
    if trigger.card and host is None:
        lines.append(message("chat.no_such_card", card=trigger.card.upper()).in_lang(lang))
    if run.state is State.SUCCEEDED:
        lines += [in_lang(lang, remark.text, remark.text_zh) for remark in run.conclusions]
        lines += [f"  {f.key} = {figure(f, run.lang)} ({f.basis})" for f in run.findings[:12]]
    lines += [in_lang(lang, remark.text, remark.text_zh) for remark in run.warnings]
    for advice in run.advice:
        lines += [in_lang(lang, advice.evidence, advice.evidence_zh), in_lang(lang, advice.action, advice.action_zh)]
    if run.note:
        lines.append(message("chat.note", path=run.note).in_lang(lang))
    return "\n".join(lines)

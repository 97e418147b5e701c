"""What a secret looks like, how it reaches a run without a file, and how it is masked. Clients share this."""

from __future__ import annotations

import binascii
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

SHORTEST = 4  # A shorter value is hidden only beside its name.
MAX_SEARCHED_BYTES = 16 * 2**20  # Of one file that a run wrote.
DISTINCT = 8  # A shorter value is hidden only where it stands alone, or it would garble words and figures.

_PASSWORD = re.compile(r"pass(word|wd|phrase)$|(^ssh|(db|user|smtp|proxy|admin)_)pass$")
_ABBREVIATED = re.compile(r"(^|_)pwd?$|^pass$")  # Not with a number: `cls_pw` is a weight.
_CREDENTIAL = re.compile(
    r"(^|_)(secret|apikey|(api|access|secret|private|auth|app|wandb|hf|openai)_?key)$|^token$"
    r"|(^|_)(hf|hub|huggingface|api|auth|access|bearer|refresh|session|github|gitlab|gh|slack|bot)_?token$"
)
_MAY_BE_ONE = re.compile(r"(token|secret|key|password|(^|_)(pass|auth|authorization|credentials?|pat))(_|$)")
_HARMLESS = re.compile(
    r"(^|_)(cache|hash|primary|public|gpg)_key|(checksum|hash|digest|md5|sha\d*|_ids?|_file|_path|_dir|_name)$"
)
_NO_VALUE = re.compile(r"(?i)(true|false|none|null|yes|no|\*+|)$|(\\?\*){3}|\$[\w{(]|<.*>$|\{\w*\}$")
_NUMBER_OR_PATH = re.compile(r"[\d.,e+-]+$|(~|\.{1,2})/|/([a-z]+(/|$)|$)")
_NO_TOKEN = re.compile(r"[<\[]|.*\s.*\s")
_RANDOM = re.compile(
    r"(?<![^\W_])(?=\d*[A-Za-z])((?=[A-Za-z]*\d)[^\W_]{16}|[^\W_]{24})|\w{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.ASCII
)

_SHAPES = {
    "HF_TOKEN": rb"hf_[A-Za-z0-9]{16,}",
    "GITHUB_TOKEN": rb"(?:gh[pousr]|github_pat)_\w{16,}",
    "WANDB_API_KEY": rb"wandb_v1_\w{16,}",
    "AWS_ACCESS_KEY_ID": rb"A[KS]IA[A-Z0-9]{16}",
    "API_KEY": rb"(?:sk-|glpat-|xox[abpr]-|nvapi-|xai-|pypi-|gsk_|rpa_|r8_|AIza)(?=[\w-]{0,99}[^\W_]{12})[\w-]{16,}",
    "JWT": rb"eyJ[\w-]{12,}\.eyJ[\w-]+\.[\w-]+",
    "WEBHOOK": rb"hooks\.slack\.com/services/[\w/]+|discord\.com/api/webhooks/[\w/-]+",
}
_SHAPE = b"(?<![A-Za-z0-9])(?:%b)" % b"|".join(b"(?P<%b>%b)" % (name.encode(), it) for name, it in _SHAPES.items())
_URL_PASSWORD = rb"://[^/\s:@]{0,200}:(?P<PASSWORD>[^/\s\"']{1,200})@|://(?P<TOKEN>[\w-]{24,200})@"
_BEARER = rb"(?:Authorization: \w+ |\bBearer (?=[\w.~+/=-]{0,99}[^\W_]{16}))(?P<TOKEN>[\w.~+/=-]{8,})"
_PEM = rb"(?P<PRIVATE_KEY>-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:[\w\s+/=:,\\]|-(?!-))*"
_PEM += rb"(?:-----END [A-Z ]*-----|-[-A-Z ]*\Z)?)"
_VALUE = rb"""(?:"(?P<a>(?:[^"\\\n]|\\.){1,4096})"|'(?P<b>[^'\n]{1,4096})'|(?P<c>%b{1,4096}))"""
_NAME = rb"(?<![\w.-])(?P<name>[\w.-]{1,120})"
# Each looks ahead for its value, so that `--set hf_token=X` is also searched from its second word.
_PRINTED = _NAME + rb"""(?=(?:\\?["'])?\]?(?: ?[=:]|\xef\xbc\x9a| )[ \t]{0,40}\\?%b)""" % (
    _VALUE % rb"""[^\s"',;&)}\\]"""
)
_TYPED = _NAME + rb"""(?=(?:["']?: ?|=| = |(?:\s|\\\n){1,40})%b)""" % (_VALUE % rb"""(?:\\.|[^\s"'`;&|<>)])""")
_LOGIN = (
    rb"\b(?:(?P<wandb>wandb) login(?: +--host[= ]\S+| +--\w+)* +|sshpass -p *|mysql\w*\b[^;&|\n]{0,200}? -p"
    rb"|login\b[^;&|\n]{0,200}? -[pk] +|curl\b[^;&|\n]{0,200}? (?:-u|--user) [^\s:]+:)"
) + _VALUE % rb"""[^\s"'`;&|<>)]"""
NEXT_ITEM = r",\s*[\w.]+[=:]"  # As in `token=X,dtype=float16`.

# Letters and digits become `a`. A dot stays, so that a long fraction is no word, and a dash, for a UUID's last part.
_CLASSES = bytes(b"a"[0] if bytes([byte]).isalnum() else byte if byte in b".-" else b" "[0] for byte in range(256))
# Without one of these at its start or just before it, a long word is a class's name or a hash.
_HINTS = (
    *b"token secret key pass auth cred _pat bearer :// hooks hf_ ghp_ gho_ ghu_ ghs_ ghr_ wandb_".split(),
    *b"akia asia sk- glpat xox nvapi xai- pypi- gsk_ rpa_ r8_ aiza eyj".split(),
)
_HINT = re.compile(b"|".join(_HINTS).replace(b"token", b"token(?!s|iz)"))
_LONGEST_LINE = 2**13

_CARRIER = "GPU_EXPERIMENT_SECRETS"
# Among the forwarded variables: the JSON of the real `argv` and `env`, and of the `values` that were withheld there.
WITHHELD = "GPU_EXPERIMENT_WITHHELD"
_HELD_BYTES = 2**14  # More than any secret with its name.


class Span(NamedTuple):
    start: int
    end: int
    name: str  # Fit for a variable.


def variable_for(name: str) -> str:
    """Turn an option's name into a variable's: `--hub-token` and `hubToken` both give HUB_TOKEN."""
    words = re.findall(r"[A-Za-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    return "_".join(words).upper().lstrip("0123456789_")


def is_password(name: str) -> bool:
    return bool(_PASSWORD.search(variable_for(name).lower()))


def is_secret(name: str, value: str) -> bool:
    """Whether an option or a variable with this name and value is a secret."""
    words, value = variable_for(name).lower(), value.strip()
    if _NO_VALUE.match(value) or _HARMLESS.search(words):
        return False
    if is_password(name):
        return True
    if _NUMBER_OR_PATH.match(value):
        return False
    if _ABBREVIATED.search(words):
        return name != "PWD"
    if _NO_TOKEN.match(value) or (words == "token" and len(value) < 6):  # `--token char` picks a tokeniser.
        return False
    is_likely = len(value) >= DISTINCT and words.endswith("token") and (name.isupper() or re.search(r"\d", value))
    return bool(_CREDENTIAL.search(words) or is_likely or (_MAY_BE_ONE.search(words) and looks_random(value)))


def looks_random(value: str) -> bool:
    return bool(_RANDOM.search(value))


def in_variables(variables: Mapping[str, str]) -> set[str]:
    """The secrets of an environment, such as a token or the password in a proxy's URL."""
    found = {value.strip() for name, value in variables.items() if is_secret(name, value)}
    for data in map(os.fsencode, variables.values()):
        found |= {os.fsdecode(data[start:end]) for start, end, _ in find(data)}
    return found


def as_printed(values: Iterable[str]) -> list[bytes]:
    """Return the forms in which the values may be printed: stripped, and as Python and JSON escape them."""
    words = {value.strip() for value in values if len(value.strip()) >= SHORTEST}
    words = {word for word in words if not re.fullmatch(r"[\d.]{,5}", word)}  # It could be any figure of the log.
    words |= {form[1:-1] for word in words for form in (repr(word), json.dumps(word))}
    return sorted(map(os.fsencode, words))


def find(data: bytes, known: Collection[bytes] = (), typed: bool = False) -> list[Span]:
    """Return where the secrets are, in order. In a `typed` command, a name alone is trusted further than in output."""
    spans = [span for value in known for span in _occurrences(data, value)]
    if list(_places(data, b" PRIVATE KEY")):
        spans += _named_groups(_PEM, data, 0, len(data))
    for start, end in [(0, len(data))] if typed else _suspect_lines(data):
        spans += _assigned(data, start, end, typed)
        spans += (span for shape in (_SHAPE, _URL_PASSWORD, _BEARER) for span in _named_groups(shape, data, start, end))
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if merged and span.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(span.end, merged[-1].end))
        else:
            merged.append(span)
    return merged


def holds(data: bytes, known: Collection[bytes]) -> bool:
    return any(next(_occurrences(data, value), None) for value in known)


def hide(data: bytes, spans: Iterable[Span], keep_length: bool = False) -> bytes:
    pieces, at = [], 0
    for start, end, _ in spans:
        pieces += [data[at:start], b"*" * (end - start if keep_length else 3)]
        at = end
    return b"".join([*pieces, data[at:]]) if pieces else data


def _occurrences(data: bytes, value: bytes) -> Iterator[Span]:
    if data.rfind(value) >= 0:
        alone = rb"%b(?<![\w./-].{%d})(?![\w/-]|\.\w)" % (re.escape(value), len(value))
        for match in re.finditer(alone if len(value) < DISTINCT else re.escape(value), data):
            yield Span(*match.span(), "SECRET")


def _places(data: bytes | bytearray, sign: bytes) -> Iterator[int]:
    """Yield where `sign` occurs, last first: CPython searches backwards two to five times faster."""
    at = len(data) if all(byte in data for byte in set(sign)) else 0
    while (at := data.rfind(sign, 0, at)) >= 0:
        yield at


def _suspect_lines(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the lines that could hold a secret. The patterns are a hundred times slower than these searches."""
    classes = bytearray(data).translate(_CLASSES)  # Twice as fast as for bytes.
    signs = (b"ssw", b"SSW", b"://") if b"@" in data else (b"ssw", b"SSW")
    places = [at for sign in signs for at in _places(data, sign)]
    starts = (at + 1 for sign in (b" " + b"a" * 20, b"-" + b"a" * 12) for at in _places(classes, sign))
    first = [0] if classes.startswith(b"a" * 20) else []
    first += islice(starts, 16)
    lower = data.lower() if first else b""
    # Where each line has a long id, it is quicker to look for the hints first.
    if len(first) < 16 or any(next(_places(lower, hint), None) is not None for hint in _HINTS):
        places += [at for at in (*first, *starts) if _HINT.search(lower, max(at - 60, 0), at + 4)]
    end = 0
    for at in sorted(places):
        if at >= end:
            start = max(data.rfind(b"\n", end, at), end, at - _LONGEST_LINE)
            end = data.find(b"\n", at) % (len(data) + 1)
            yield start, end


def _named_groups(pattern: bytes, data: bytes, start: int, end: int) -> Iterator[Span]:
    for match in re.compile(pattern).finditer(data, start, end):
        name = str(match.lastgroup)
        if not _NO_VALUE.match(os.fsdecode(match[name])):
            yield Span(*match.span(name), name)


def _assigned(data: bytes, start: int, end: int, typed: bool) -> Iterator[Span]:
    for match in re.compile(_TYPED if typed else _PRINTED).finditer(data, start, end):
        name, group = match["name"].decode(), str(match.lastgroup)
        if not re.search("(?i)token|secret|key|pass|pw|auth|cred|pat", name):
            continue
        value = os.fsdecode(match[group])
        if group == "c":  # In a list or a mapping it ends with its item, but a password may have any character.
            in_braces = b"{" in data[max(match.start() - 200, start) : match.start()]
            password_end = NEXT_ITEM + r"|}+$" if in_braces else NEXT_ITEM
            value = re.split(password_end if is_password(name) else r"[,}\]]", value)[0]
        between = data[match.end() : match.start(group)]
        has_sign = bool(between.strip(b" \t\n\\\"'"))
        is_given = has_sign or (not value.startswith("-") if name.startswith("--") else looks_random(value))
        if not typed:  # Prose and source code have such names too: `password = getpass()`.
            is_code = group == "c" and (re.match(r"[\w.]+[(\[]|[a-z_]+\.[a-z_]", value) or is_password(value))
            is_given = (looks_random(value) or (is_given and is_password(name))) and not is_code
        if is_given and is_secret(name, value):
            yield Span(match.start(group), match.start(group) + len(os.fsencode(value)), variable_for(name))
    for match in re.finditer(_LOGIN, data) if typed else ():
        if not _NO_VALUE.match(value := os.fsdecode(match[str(match.lastgroup)])) and not value.startswith("-"):
            yield Span(*match.span(str(match.lastgroup)), "WANDB_API_KEY" if match["wandb"] else "PASSWORD")


def packed(variables: dict[str, str]) -> dict[str, str]:
    """Pack the variables into one, so that a job's set-up, whose output is not masked, sees none by name."""
    return {_CARRIER: binascii.b2a_base64(json.dumps(variables).encode(), newline=False).decode()} if variables else {}


def unpack() -> dict[str, str]:
    """Take the packed variables out of this process's environment."""
    text = os.environ.pop(_CARRIER, None)
    return json.loads(binascii.a2b_base64(text)) if text else {}


class Masker:
    """Hides secrets in a stream that is cut anywhere, by holding back its unfinished line."""

    def __init__(self, values: Iterable[str]) -> None:
        self.known = as_printed(values)
        self._of_several_lines = [value for value in self.known if b"\n" in value or b"\r" in value]
        self.held = b""

    def whole(self, data: bytes) -> bytes:
        return hide(data, find(data, self.known))

    def feed(self, chunk: bytes) -> bytes:
        """Return what can be shown now. An empty chunk ends the stream."""
        data = self.held + chunk
        line = data.rfind(b"\n") + 1
        cut = max(line, data.rfind(b"\r", line) + 1, len(data) - _HELD_BYTES)
        return self._release(data, min(cut, _unfinished(data, self._of_several_lines)) if chunk else len(data), chunk)

    def pause(self) -> bytes:
        """Release the unfinished line of a stream that has gone quiet, so that a progress bar or a prompt shows."""
        return self._release(self.held, _unfinished(self.held, self.known), b"")

    def _release(self, data: bytes, cut: int, more: bytes) -> bytes:
        spans = find(data, self.known)
        for start, end, _ in reversed(spans):
            # A secret is kept with its name, and one that reaches the end, as a private key can, may continue.
            if start - 200 < cut < end or (more and start < cut and end == len(data)):
                earlier = max(data.rfind(b"\n", 0, start) + 1, start - 200)
                cut = min(cut, earlier) if len(data) - start < 4 * _HELD_BYTES else max(cut, end)
        self.held = data[cut:]
        return hide(data[:cut], [span for span in spans if span.end <= cut])


def _unfinished(data: bytes, values: list[bytes]) -> int:
    """Return where the data ends in the first part of one of the values, or its length if it does not."""
    starts = (
        at
        for value in values
        for at in range(max(len(data) - len(value) + 1, 0), len(data))
        if value.startswith(data[at:])
    )
    return min(starts, default=len(data))

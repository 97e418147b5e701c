"""The message catalogue: every sentence that goes into a note, in English and Chinese.

The code `compare.disturbed` names the table `[disturbed]` in compare.toml. Its `en` and `zh` are format strings.
"""

import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Message(NamedTuple):
    code: str
    en: str
    zh: str

    def in_lang(self, lang: str) -> str:
        return self.zh if lang == "zh" else self.en

    def said(self, lang: str) -> str:
        """The name by which templates, including users' own, call `in_lang`."""
        return self.in_lang(lang)


@cache
def _topic(name: str) -> dict[str, dict[str, str]]:
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text("utf-8"))


def message(code: str, /, **values: object) -> Message:
    """Fill in a message. A value that is itself a `Message` is inserted in the matching language."""
    topic, _, name = code.partition(".")

    def filled(lang: str) -> str:
        words = {key: value.in_lang(lang) if isinstance(value, Message) else value for key, value in values.items()}
        return _topic(topic)[name][lang].format_map(words)

    return Message(code, filled("en"), filled("zh"))


def joined(parts: list[Message], en: str = "; ", zh: str = "；") -> Message:
    """Join messages with each language's separator. The result has the first one's code."""
    code = parts[0].code if parts else ""
    return Message(code, en.join(part.en for part in parts), zh.join(part.zh for part in parts))


def marked(figure: str, host_bound: bool, lang: str = "en") -> str:
    return message("notes.host_bound", figure=figure).in_lang(lang) if host_bound else figure


def legend(lang: str = "en") -> str:
    return message("notes.host_bound_legend").in_lang(lang)


def in_lang(lang: str, en: str | None, zh: str | None) -> str:
    """Choose between the two languages of a stored text."""
    return (zh if lang == "zh" else None) or en or ""

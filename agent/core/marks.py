"""The mark beside a host-bound figure. Search uses it, so it must not import pydantic, which is slow to load."""

from agent.core.messages import message


def marked(figure: str, host_bound: bool, lang: str = "en") -> str:
    return message("notes.host_bound", figure=figure).in_lang(lang) if host_bound else figure


def legend(lang: str = "en") -> str:
    return message("notes.host_bound_legend").in_lang(lang)

"""How figures and text are written, and the templates that make Markdown of them: a workspace's own first."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from agent.core.errors import UsageError
from agent.core.messages import legend, marked, message
from agent.core.run import Agreement, Finding
from agent.core.secrets import known_secrets, masked
from agent.core.text import printable
from agent.core.workspace import Workspace, asset
from agent.results.records import Cell
from gpuexp.signature import as_typed
from gpuexp.units import digits, quantity, scale_for

if TYPE_CHECKING:
    from jinja2 import BytecodeCache

_SPECIAL = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|^[#>]|^[-+](?=\s)|^[-=](?=[-=]+$)")


def figure(item: Finding | Cell, lang: str = "en") -> str:
    """Format a finding or a cell, with its mark if it is host-bound."""
    value = item.value
    if value is None or isinstance(value, bool | str):
        return {None: "–", True: "✓", False: ""}.get(value, str(value))  # type: ignore[arg-type]
    return marked(quantity(value, item.unit), item.host_bound, lang)


def reached(best: Finding, lang: str = "en") -> str:
    """Say where a series had its best value."""
    return message(
        "notes.at_step" if best.axis else "notes.at_value", axis=best.axis, step=digits(best.step or 0)
    ).in_lang(lang)


def origin(item: Finding, lang: str = "en") -> str:
    """Say where a reported finding was read."""
    return (
        message("notes.at_line", source=item.source, line=item.line).in_lang(lang) if item.line else item.source or ""
    )


def both_figures(one: Agreement, lang: str = "en") -> list[str]:
    """Format the stored value and the rerun's."""
    sides = (one.stored, one.stored_host_bound), (one.rerun, one.rerun_host_bound)
    return [figure(Cell(value=value, unit=one.unit, host_bound=bound), lang) for value, bound in sides]


def spread(item: Finding | Cell) -> str:
    """Format the quartiles, in the unit in which `figure` writes the value."""
    if item.low is None or item.high is None or not isinstance(item.value, int | float):
        return ""
    divisor, _ = scale_for(item.value, item.unit)
    return ("–" if item.low >= 0 else " … ").join(digits(edge / divisor) for edge in (item.low, item.high))


def doubt(item: Finding | Cell) -> str:
    """Return "unclear" for a ratio whose quartiles span 1, "noisy" or "very noisy" for a wide spread, or ""."""
    if item.low is None or item.high is None or not isinstance(item.value, int | float):
        return ""
    if item.unit == "x" and item.low <= 1 <= item.high:
        return "unclear"
    width = item.high - item.low
    return "very noisy" if width > 0.25 * abs(item.value) else "noisy" if width > 0.1 * abs(item.value) else ""


class Markdown(str):
    """Text that is already safe to print. Whatever else a template prints is escaped."""


def _one_line(value: object) -> str:
    return " ".join(printable(str(value).replace("\r", " ")).split())


def escape(value: object) -> str:
    if isinstance(value, Markdown):
        return value
    return "" if value is None else _SPECIAL.sub(r"\\\g<0>", _one_line(value)).replace("<", "&lt;")


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, max(map(len, re.findall("`+", text)), default=0) + 1)


def code_span(value: object) -> Markdown:
    """Return an inline code span that is safe in a table too."""
    text = _one_line(value)
    if not text or "|" in text or "<" in text:  # A table cell ends at a bar even inside backticks.
        return Markdown(escape(text))
    fence = _fence(text, 1)
    return Markdown(f"{fence}{text}{fence}" if len(fence) == 1 else f"{fence} {text} {fence}")


def code_block(text: str, language: str = "text") -> Markdown:
    fence = _fence(text, 3)
    return Markdown(f"{fence}{language}\n{printable(text)}\n{fence}")


def _in_chinese(word: str) -> str:
    with suppress(KeyError):
        return message(f"words.{word}").zh
    return word


def _when(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _compiled_templates() -> "BytecodeCache | None":
    """Return a cache in a private temporary folder. Compiling the templates takes over 0.1 s of every run."""
    from jinja2.bccache import Bucket, FileSystemBytecodeCache

    class Cache(FileSystemBytecodeCache):
        def dump_bytecode(self, bucket: Bucket) -> None:
            with suppress(OSError):
                super().dump_bytecode(bucket)

    try:  # Jinja checks a template's source, but not the settings that this file compiles it with.
        return Cache(pattern=f"gpu-experiment-{os.stat(__file__).st_mtime_ns}-%s.cache")
    except (OSError, RuntimeError):
        return None


@cache
def preload() -> None:
    """Import Jinja and compile the patterns for secrets, which the first note of a process would wait for."""
    import jinja2.sandbox  # noqa: F401

    masked("warm-up", [], typed=True)


def renderer(workspace: Workspace, own_templates: bool = True) -> Callable[..., str]:
    """Return `render(template, page, lang, **variables)`, where `page` is the file that links start from."""
    import jinja2
    from jinja2.sandbox import SandboxedEnvironment

    secrets = known_secrets(workspace)

    def finalize(value: object) -> str:
        """Mask and escape a printed value. The host masks the log, but not records or file names."""
        if isinstance(value, Markdown):
            return Markdown(masked(value, secrets))
        return escape(masked(value, secrets))

    def in_its_language(write: Callable[..., object]) -> Callable[..., object]:
        """Make a filter that uses the page's language, unless it is given another."""
        return jinja2.pass_context(lambda page, *values, lang=None: write(*values, lang or page["lang"]))

    shipped = asset("notebook/templates")
    folders = [workspace.notebook / "templates", shipped] if own_templates else [shipped]
    environment = SandboxedEnvironment(
        loader=jinja2.FileSystemLoader(folders, "utf-8-sig"),
        undefined=jinja2.StrictUndefined,
        finalize=finalize,
        bytecode_cache=_compiled_templates(),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        code=code_span,
        block=code_block,
        figure=in_its_language(figure),
        both_figures=in_its_language(both_figures),
        reached=in_its_language(reached),
        origin=in_its_language(origin),
        marked=in_its_language(marked),
        spread=spread,
        doubt=doubt,
        quantity=quantity,
        when=_when,
        typed=as_typed,
    )

    def render(template: str, page: Path, lang: str, **variables: Any) -> str:
        def t(en: str, zh: str | None = None, lang: str = lang) -> str:
            return (zh or _in_chinese(en)) if lang == "zh" else en

        def link(target: str) -> Markdown:
            path = os.path.relpath(workspace.root / target, page.parent)
            return Markdown("".join(char if char.isalnum() else quote(char) for char in path))

        try:
            return environment.get_template(template).render(variables, lang=lang, t=t, link=link, legend=legend(lang))
        except Exception as error:  # A user's template can fail in any way that Python can.
            line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            hint = "Fix it in notebook/templates, or delete it to use the default template."
            raise UsageError("template", f"The template {template} failed{line}: {error}.", hint) from error

    return render

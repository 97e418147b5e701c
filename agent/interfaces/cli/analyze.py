"""`analyze`: advice from a file that a profiler or a GPU tool has saved."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.core.errors import UsageError
from agent.interfaces.cli.session import Session, command

if TYPE_CHECKING:
    from agent.results.analysis import Analysis


@command("analyze")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--flame", metavar="PNG", type=click.Path(path_type=Path), help="Draw a trace's flame graph there.")
@click.option("--lang", type=click.Choice(["en", "zh"]), default="en", help="The language of what is printed.")
def analyze_file(session: Session, file: Path, flame: Path | None, lang: str) -> None:
    """Say what is slow or wasted, from a GPU tool's saved output.

    FILE is a torch.profiler trace, an export of Nsight Compute or Nsight Systems, or the output of nvidia-smi,
    rocm-smi, amd-smi, seff or jobstats.
    """
    from agent.results.analysis import Limits, analyze

    if flame and (flame.suffix.lower() != ".png" or flame.is_dir()):
        raise UsageError("usage", f"{flame} is not the name of a PNG file.", "Write it as --flame flame.png.")
    analysis = analyze(file, Limits.of(session.workspace))
    if flame:
        from agent.core.files import write_atomically
        from agent.results.analysis.trace.flame import flame_graph

        if analysis.tree is None:
            raise UsageError("usage", f"{file} is not a trace, so it has no flame graph.", "Leave out --flame.")
        write_atomically(flame, flame_graph(analysis.tree))
    session.show(analysis.as_json(), lambda: show_analysis(analysis, lang))


def show_analysis(analysis: "Analysis", lang: str) -> None:
    """The advice comes last, where a terminal leaves it in sight."""
    from agent.interfaces.cli.output import say, table

    def paragraph(text: str, indent: str = "") -> None:
        say(textwrap.fill(text, 110, initial_indent=indent, subsequent_indent=indent, break_long_words=False))

    say(analysis.headline.said(lang), bold=True)
    for view in analysis.tables:
        if view.rows:
            say(f"\n{view.title.said(lang)}", fg="cyan", bold=True)
            table([column.said(lang) for column in view.columns], view.cells(lang))
    say("\n建议" if lang == "zh" else "\nAdvice", fg="cyan", bold=True)
    for rank, tip in enumerate(analysis.advice, 1):
        parts = (tip.rule, tip.place and " ".join(tip.place.split()), tip.gain and tip.gain.said(lang))
        say(f"{rank}. " + " · ".join(filter(None, parts)), fg="yellow", bold=True)
        paragraph(tip.evidence_zh if lang == "zh" else tip.evidence, "   ")
        paragraph(tip.action.said(lang), "   ")
    if not analysis.advice:
        say("各项规则均未发现需要修改之处。" if lang == "zh" else "No rule found anything to change.")
    for remark in analysis.remarks:
        say("")
        paragraph(remark.said(lang))


COMMANDS = (analyze_file,)

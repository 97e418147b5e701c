"""`analyze`. It does without the service, whose imports take longer than most files do to read."""

import textwrap
from pathlib import Path

import click

from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.messages import message
from agent.interfaces.cli.output import say, table
from agent.interfaces.cli.session import Session, command
from agent.results.analysis import Analysis, Limits, analyze
from agent.results.analysis.trace.summary import flame_graph


@command
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--flame", metavar="PNG", type=click.Path(path_type=Path), help="Save a trace's flame graph there.")
@click.option("--lang", type=click.Choice(["en", "zh"]), default="en", help="The language of the output.")
def analyze_command(session: Session, file: Path, flame: Path | None, lang: str) -> None:
    """Find what is slow or wasted, from a profiler's or GPU tool's saved output.

    FILE is a torch.profiler trace, a report of Nsight Compute, an export of it or of Nsight Systems, a file that
    `run --profile` saved, or the output of nvidia-smi, rocm-smi, amd-smi, seff or jobstats.
    """
    if flame and (flame.suffix.lower() != ".png" or flame.is_dir()):
        raise UsageError("usage", f"{flame} is not the name of a PNG file.", "Write it as --flame flame.png.")
    analysis = analyze(file, Limits.of(session.workspace))
    if flame:
        if analysis.tree is None:
            raise UsageError("usage", f"{file} is not a trace, so it has no flame graph.", "Leave out --flame.")
        write_atomically(flame, flame_graph(analysis.tree))
    session.show(analysis, lambda: _show(analysis, lang))


def _show(analysis: Analysis, lang: str) -> None:
    """Print the tables first, so that the advice stays on the screen."""
    say(analysis.headline.in_lang(lang), bold=True)
    for view in analysis.tables:
        if view.rows:
            say(f"\n{view.title.in_lang(lang)}", fg="cyan", bold=True)
            table([column.in_lang(lang) for column in view.columns], view.cells(lang))
    for file in analysis.sources:
        say(f"\n{file.title.in_lang(lang)}", fg="cyan", bold=True)
        say(file.listing)
    say(f"\n{message('cli.advice').in_lang(lang)}", fg="cyan", bold=True)
    for rank, tip in enumerate(analysis.advice, 1):
        parts = (tip.rule, tip.place and " ".join(tip.place.split()), tip.gain and tip.gain.in_lang(lang))
        say(f"{rank}. " + " · ".join(filter(None, parts)), fg="yellow", bold=True)
        _paragraph(tip.why.in_lang(lang), "   ")
        _paragraph(tip.action.in_lang(lang), "   ")
    if not analysis.advice:
        say(message("cli.no_advice").in_lang(lang))
    for remark in analysis.remarks:
        say()
        _paragraph(remark.in_lang(lang))


def _paragraph(text: str, indent: str = "") -> None:
    say(textwrap.fill(text, 110, initial_indent=indent, subsequent_indent=indent, break_long_words=False))

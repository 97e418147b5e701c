"""Why is it slow? Reads what profilers and GPU tools have saved, and ranks what to change."""

from pathlib import Path

from agent.results.analysis.report import Analysis, Limits, Tip

__all__ = ["Analysis", "Limits", "Tip", "analyze"]


def analyze(path: Path, limits: Limits | None = None) -> Analysis:
    from agent.results.analysis import detect  # Every run imports this package, and few need the parsers.

    return detect.analyze(path, limits or Limits())

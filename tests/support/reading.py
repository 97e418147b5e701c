"""Reads files and a log as the end of a run does, with no run."""

from types import SimpleNamespace

from agent.results.findings import findings_of
from agent.results.reading import Reading


def read(folder, files=(), log=None, patterns=None, keep=(), ranks=1):
    contents = {f"files/{name}": content for name, content in dict(files).items()}
    for name, content in (contents | ({} if log is None else {"log.txt": log})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    results = Reading(folder / "files", folder / "log.txt", patterns or {}, list(keep), ranks=ranks).read()
    findings, skipped = findings_of(results, [], list(keep))
    return SimpleNamespace(
        results=results,
        findings=findings,
        skipped=skipped,
        values={finding.key: finding.value for finding in findings if not finding.is_best},
        points=lambda key: list(zip(results.series[key].steps, results.series[key].values, strict=True)),
    )

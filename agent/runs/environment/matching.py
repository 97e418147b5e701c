"""Compares requirements with what a host has installed."""

from collections.abc import Iterable, Iterator, Mapping

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion

from agent.core.replies import Distribution, HostPython
from agent.runs.environment.manifest import canonical, name_of


def parsed(line: str) -> Requirement | None:
    try:
        return Requirement(line)
    except InvalidRequirement:  # Such as a bare URL, which uv understands.
        return None


def applies(requirement: Requirement, python: HostPython, extra: str = "") -> bool:
    return requirement.marker is None or requirement.marker.evaluate(python.markers | {"extra": extra})


def is_installed(requirement: Requirement, python: HostPython) -> bool:
    version = python.packages.get(canonical(requirement.name))
    if version is None or (requirement.url or "").startswith("file:"):  # A local package may have been edited.
        return False
    try:
        return requirement.specifier.contains(version, prereleases=True)
    except InvalidVersion:
        return not requirement.specifier


def unmet(lines: Iterable[str], python: HostPython, described: Mapping[str, Distribution]) -> Iterator[str]:
    for line in lines:
        if (requirement := parsed(line)) is None:
            if name_of(line) not in python.packages:
                yield line
        elif applies(requirement, python) and not _is_met(requirement, python, described):
            yield line


def _is_met(requirement: Requirement, python: HostPython, described: Mapping[str, Distribution]) -> bool:
    if not (is_installed(requirement, python) and requirement.extras):
        return is_installed(requirement, python)
    if (distribution := described.get(canonical(requirement.name))) is None:
        return False
    needs = [need for need in map(parsed, distribution.requires) if need and not applies(need, python)]
    needs = [need for need in needs if any(applies(need, python, extra) for extra in requirement.extras)]
    return all(is_installed(need, python) for need in needs)

"""Decides which Python a run gets. The host's own is kept for as long as it has what the script needs."""

import asyncio
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from agent.core.catalog import Script
from agent.core.errors import HostError, LabError, UsageError
from agent.core.messages import Message, message
from agent.core.profile import Profile
from agent.core.replies import Distribution, HostPython, Survey
from agent.core.slurm import Slurm
from agent.core.spec import RunSpec
from agent.runs.context import Context
from agent.runs.environment.manifest import canonical, name_of
from agent.runs.environment.requirements import FOR_NOTEBOOKS, Declared
from agent.runs.upload.bundle import Bundle, sources_of
from agent.runs.upload.references import Import, References, foreign_imports

# The first driver that runs each major version of CUDA.
_FIRST_DRIVER = {13: 580, 12: 525, 11: 450, 10: 410}
_BEFORE_TURING = re.compile(r"\b(G?[PV]100|P40?|M[46]0|GTX (9|10)\d\d|TITAN (V|Xp?))S?\b")  # CUDA 13 dropped these.
_SETS_UP_PACKAGES = re.compile(r"activate|\b(pip3?|uv|conda|mamba|poetry|pixi|spack|module|ml)\b|\bPATH=")
# Narrower, since a launcher has many words that only look like these.
_LAUNCHES_ITS_PYTHON = re.compile(
    r"""(?mx)^[^\#\n]*(
      \bactivate\b | /bin/python | \bpip3?\ install | ^\s*ml\s
    | \b(uv|conda|(micro)?mamba|poetry|pixi|spack|module|apptainer|singularity|docker)\ +(run|sync|install|load|exec)\b
    )"""
)


@dataclass(frozen=True)
class Provided:
    path: str | None = None  # On the host. None stands for the host's own Python.
    to_build: bool = False  # In a dry run.
    warning: Message | None = None


@dataclass(frozen=True)
class Accelerator:
    """What a torch must be built for."""

    kind: str  # cpu, mps, rocm or cuda.
    driver: str | None = None
    name: str = ""

    @classmethod
    def of(cls, survey: Survey, profile: Profile) -> "Accelerator":
        if survey.device != "cuda":
            return cls(survey.device)
        if survey.gpus and survey.gpus[0].vendor == "amd":
            return cls("rocm")
        if survey.gpus:
            return cls("cuda", survey.gpus[0].driver, survey.gpus[0].name or "")
        return cls("cuda", profile.driver)

    @property
    def cuda(self) -> int | None:
        """The newest major version of CUDA that its driver and its card run."""
        number = re.match(r"\d+", self.driver or "")
        newest = next((major for major, first in _FIRST_DRIVER.items() if number and int(number[0]) >= first), None)
        return min(newest, 12) if newest and _BEFORE_TURING.search(self.name) else newest

    @property
    def tag(self) -> str:
        return f"{self.kind}{self.cuda or ''}"


def may_install(declared: Declared, script: Script, spec: RunSpec, profile: Profile, request: Slurm | None) -> bool:
    """Whether an environment may be built. The worker must be able to see the Python that the run will get."""
    mode = spec.install or profile.install
    has_other_python = bool(request and (request.image or spec.modules is not None))
    has_other_python |= bool(_SETS_UP_PACKAGES.search(spec.setup or ""))
    if (spec.packages and mode == "never") or ((spec.packages or spec.install == "always") and has_other_python):
        cause = "installing is turned off" if mode == "never" else "its --setup, --module or image chooses its Python"
        hint = "Install them there yourself, or leave that setting out."
        raise UsageError("environment", f"No packages can be added to this run, since {cause}.", hint)
    if script.kind in ("shell", "command") and mode == "auto" and not spec.packages:
        has_other_python |= bool(_LAUNCHES_ITS_PYTHON.search(script.source.decode(errors="replace")))
    return bool(declared.lines or declared.problem) and mode != "never" and not has_other_python


@dataclass(frozen=True)
class Code:
    """What a run will execute."""

    script: Script
    spec: RunSpec
    files: Bundle
    import_path: list[str]
    by_model: bool


@dataclass(frozen=True)
class Chooser:
    context: Context
    profile: Profile
    survey: Survey
    python: HostPython
    declared: Declared
    code: Code
    dry_run: bool

    @property
    def _name(self) -> str:
        return f"{self.python.id}-{Accelerator.of(self.survey, self.profile).tag}"

    def _path(self, name: str) -> str:
        return f"{self.survey.workdir}/environments/{name}"

    async def choose(self) -> Provided:
        if self._name in self.python.built:
            return await self._reuse()
        is_forced = (self.code.spec.install or self.profile.install) == "always"
        if not (is_forced or self.declared.problem or self._unmet({})):
            return Provided()
        imports = await self._imports()
        described, missing = await self.context.on_host(
            self.profile,
            lambda host: asyncio.gather(
                host.describe_packages(sorted(self.declared.names)), host.missing_imports({it.top for it in imports})
            ),
        )
        unmet = self._unmet(described)
        if not (is_forced or self.declared.problem):
            if not unmet or self._lacks_modules():
                return Provided()
            is_used = bool(missing) or await asyncio.to_thread(self._is_used, unmet, imports, described)
            if not is_used:
                self.context.progress.notice_once(_unused(unmet, self.profile.name))
                return Provided()
        try:
            return await self._build(self._name, self.declared, imports)
        except LabError as error:
            cannot_start = any(it.is_certain and it.top in missing for it in imports)
            is_of_the_link = isinstance(error, HostError) and error.kind not in ("disk_full", "environment")
            if is_forced or self.code.spec.packages or cannot_start or is_of_the_link:
                raise
            warning = message("environment.not_built", problem=error.message)
            self.context.progress.notice_once(warning.en)
            return Provided(warning=warning)

    async def _reuse(self) -> Provided:
        """One that replaced the host's torch has only those of its other packages that the first script imported."""
        name = self._name
        if hidden := sorted(self.python.packages.keys() - self.python.built[name].keys()):
            imports = await self._imports()
            described = await self.context.on_host(self.profile, lambda host: host.describe_packages(hidden))
            modules = {it.top for it in imports}
            if lacking := sorted(name for name, one in described.items() if not modules.isdisjoint(one.modules)):
                wider = replace(self.declared, lines=[*self.declared.lines, *lacking])
                if (name := f"{name}-{wider.key[:8]}") not in self.python.built:
                    return await self._build(name, wider, imports)
        return Provided(self._path(name))

    async def _imports(self) -> list[Import]:
        return await asyncio.to_thread(foreign_imports, self.code.script, self.code.files, self.code.import_path)

    async def repeat(self, versions: Mapping[str, str]) -> Provided:
        """Give a rerun the `versions` of the run that it repeats, as far as that is possible."""
        from agent.runs.environment.matching import parsed

        for name, packages in {"": self.python.packages, **self.python.built}.items():
            if versions.items() <= packages.items():
                return Provided(self._path(name) if name else None)
        pins = [f"{name}=={version.partition('+')[0]}" for name, version in versions.items()]
        lines = [line for line in self.declared.lines if name_of(line) in ("", *versions)]
        pinned = replace(self.declared, lines=lines, constraints=list(filter(parsed, pins)))
        if (name := f"{self._name}-{pinned.key[:8]}") in self.python.built:
            return Provided(self._path(name))
        try:
            return await self._build(name, pinned, await self._imports())
        except UsageError as error:
            self.context.progress.notice(f"The run's own versions cannot be installed again. {error.message}")
            return await self.choose()

    async def _build(self, name: str, declared: Declared, imports: list[Import]) -> Provided:
        from agent.runs.environment.build import Build

        if declared.problem:
            raise declared.problem
        if self.dry_run:
            return Provided(to_build=True)
        accelerator = Accelerator.of(self.survey, self.profile)
        may_run_setup_py = not (self.code.script.by_model or (self.code.by_model and self.code.spec.packages))
        build = Build(self.context, self.profile, self.survey.workdir, self.python, accelerator, may_run_setup_py)
        await build.run(name, declared, imports)
        return Provided(self._path(name))

    def _lacks_modules(self) -> bool:
        """Whether a login node lacks some of the job's modules, so that its Python is not the job's."""
        wanted = self.profile.slurm.modules if self.profile.slurm else []
        return not all(any(f"{had}/".startswith(f"{name}/") for had in self.python.modules) for name in wanted)

    def _unmet(self, described: Mapping[str, Distribution]) -> list[str]:
        """Return the requirements that the host does not meet. An extra is unmet until its package is `described`."""
        from agent.runs.environment.matching import unmet

        return list(unmet(self.declared.lines, self.python, described))

    def _is_used(self, unmet: list[str], imports: list[Import], described: Mapping[str, Distribution]) -> bool:
        """Whether the script may use one of these: it names it, or a library that it imports can make use of it."""
        references = References(self.code.script, sources_of(self.code.files), self.code.spec.arguments)
        words = {it.top for it in imports} | references.words
        imported = {name for name, one in described.items() if not words.isdisjoint(one.modules)}
        used = {*map(canonical, words), *imported, *FOR_NOTEBOOKS, *map(name_of, self.code.spec.packages)}
        used.update(name_of(line) for name in imported for line in described[name].requires)
        return any(not used.isdisjoint(_names_for(line)) for line in unmet)


def _names_for(line: str) -> Iterator[str]:
    yield name_of(line)
    if repository := re.search(r"://.*/([\w-]+)(?:\.git)?(?:[@#].*)?$", line):
        yield canonical(repository[1])


def _unused(unmet: list[str], host: str) -> str:
    names = ", ".join(name_of(line) or "a URL" for line in unmet[:4]) + (" and more" if unmet[4:] else "")
    return (
        f"Host {host} does not have the required {names}, which the script does not seem to use. "
        "To build an environment anyway, add --install always."
    )

"""Resolves requirements on this machine, for a host's platform, with uv.

The host's own packages take part as stubs: wheels that hold only metadata, and that uv is told to prefer. So an
environment adds only what is missing, and can keep a torch that no index has, such as conda's or NVIDIA's.
"""

import asyncio
import configparser
import os
import re
import sys
import tomllib
import zipfile
from asyncio.subprocess import PIPE
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from packaging.version import InvalidVersion, Version
from uv import find_uv_bin

from agent.core.errors import UsageError
from agent.core.replies import Distribution, HostPython
from agent.core.secrets import masked
from agent.hosts.transports.base import run_locally
from agent.runs.environment.choice import Accelerator
from agent.runs.environment.manifest import name_of
from agent.runs.environment.matching import applies, is_installed, parsed
from agent.runs.environment.requirements import Declared

TIMEOUT_S = 900
Locked = dict[str, Any]  # One package of a pylock.toml (PEP 751).
_MANYLINUX = (17, 28, *range(31, 41))  # The glibc versions that uv can resolve for.
_COMES_WITH_TORCH = re.compile(r"nvidia-(?!ml-|dali|smi).*|cuda-(toolkit|bindings|pathfinder)|(pytorch-)?triton")
_RUNTIMES = {
    13: ["nvidia-cuda-runtime", "cuda-toolkit"],
    12: ["nvidia-cuda-runtime-cu12"],
    11: ["nvidia-cuda-runtime-cu11"],
}
_PIP_FILES = (
    "/etc/pip.conf",
    "~/.pip/pip.conf",
    "~/Library/Application Support/pip/pip.conf",
    "~/.config/pip/pip.conf",
)


@dataclass(frozen=True)
class Resolution:
    packages: list[Locked]  # Those to install.
    keeps_host: bool  # Whether the host's own packages stay visible beneath them.


def platform_of(python: HostPython) -> str:
    machine = python.markers["platform_machine"].replace("arm64", "aarch64")
    if python.markers["sys_platform"] == "darwin":
        return f"{machine}-apple-darwin"
    if python.glibc_minor is None:
        return f"{machine}-unknown-linux-musl"
    return f"{machine}-manylinux_2_{max((one for one in _MANYLINUX if one <= python.glibc_minor), default=17)}"


def pip_indexes() -> list[str]:
    """Return pip's index settings, such as a mirror, as lines of a requirements file. uv does not read them."""
    if any(name in os.environ for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_FIND_LINKS")):
        return []
    config = configparser.ConfigParser(interpolation=None, strict=False)
    own = os.environ.get("PIP_CONFIG_FILE", "")
    try:
        config.read([] if own == os.devnull else [*map(os.path.expanduser, _PIP_FILES), own], "utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        raise UsageError("environment", "pip.conf cannot be read.", "Check it with `pip config list`.") from error
    lines = []
    for key in ("index-url", "extra-index-url", "find-links", "no-index"):
        in_file = config.get("install", key, fallback=config.get("global", key, fallback=""))
        values = os.environ.get(f"PIP_{key.upper().replace('-', '_')}", in_file).split()
        if key != "no-index":  # pip passes over a folder that does not exist, and uv would stop.
            lines += [f"--{key} {value}" for value in values if "://" in value or os.path.exists(value)]
        elif values and config.BOOLEAN_STATES.get(values[0].lower()):
            lines.append("--no-index")
    return lines


class Resolver:
    def __init__(self, folder: Path, host: str, python: HostPython, declared: Declared, may_build: bool) -> None:
        """`folder` is empty, and the resolver's to write in."""
        self._folder, self._host, self._python, self._declared = folder, host, python, declared
        self._may_build = may_build
        has_index = any(re.match("-i|--index-url", line) for line in declared.options)
        self.indexes = [line for line in pip_indexes() if not (has_index and line.startswith("--index-url"))]
        self.indexes += declared.options
        self.only_wheels: set[str] = set()

    async def resolve(
        self, described: Mapping[str, Distribution], accelerator: Accelerator, imported: Iterable[str]
    ) -> Resolution:
        """`imported` are the host's packages that the script imports, whether or not the project declares them."""
        # Backports such as `dataclasses` would hide the standard library.
        lines = [line for line in self._declared.lines if name_of(line) not in sys.stdlib_module_names]
        stubs = await asyncio.to_thread(self._write_stubs, described)
        if "torch" not in stubs:
            return Resolution(await self._with_new_torch(lines, stubs, accelerator), keeps_host=True)
        kept = [f"torch=={stubs['torch']}", *(["numpy<2"] if Version(stubs["torch"]) < Version("2.3") else [])]
        try:
            # A lock or a freeze lists the CUDA libraries of another machine's torch.
            own = [line for line in lines if not _COMES_WITH_TORCH.fullmatch(name_of(line))]
            own += [
                name for name in map(name_of, set(lines) - set(own)) if name.endswith("triton") and name in imported
            ]
            return Resolution(await self.compile(own, kept, stubs), keeps_host=True)
        except UsageError as error:
            if not re.search(r"torch|numpy", error.message):
                raise
        # The host's other packages may be built for its torch, so none of them stays.
        return Resolution(await self._with_new_torch([*lines, *imported], {}, accelerator), keeps_host=False)

    async def _with_new_torch(self, lines: list[str], stubs: dict[str, str], accelerator: Accelerator) -> list[Locked]:
        """Resolve so that a torch, if one is needed, is a build that the host's driver runs."""
        newest = accelerator.cuda
        limits = [
            f"{name}<{major}" for major, names in _RUNTIMES.items() if newest and major > newest for name in names
        ]
        # PyTorch's own index has the other builds. A user who chose their indexes gets only those.
        is_default = not (self.indexes or any(name.startswith(("UV_DEFAULT_INDEX", "UV_INDEX")) for name in os.environ))
        problem = None
        try:
            packages = await self.compile(lines, limits, stubs)
            problem = self._wrong_torch(packages, accelerator)
        except UsageError as error:
            if not (limits and re.search(r"nvidia-cuda-runtime|cuda-toolkit", error.message)):
                raise
            packages, problem = [], self._no_torch(f"its GPU and driver {accelerator.driver} run CUDA up to {newest}")
        is_too_large = accelerator.kind == "cpu" and _cuda_of(packages)
        if is_default and ((problem and newest) or is_too_large):
            try:
                backend = {"UV_TORCH_BACKEND": "cpu" if is_too_large else "auto"}
                other = await self.compile(
                    lines, limits, stubs, backend | {"UV_CUDA_DRIVER_VERSION": accelerator.driver or "0"}
                )
                if not self._wrong_torch(other, accelerator):
                    return other
            except UsageError:
                pass  # What the usual index gave stands.
        if problem:
            raise problem
        return packages

    def _wrong_torch(self, packages: list[Locked], accelerator: Accelerator) -> UsageError | None:
        version = next((one.get("version", "") for one in packages if one["name"] == "torch"), None)
        if version is None or accelerator.kind in ("cpu", "mps"):
            return None
        if accelerator.kind == "rocm":
            return None if "rocm" in version else self._no_torch(f"torch {version} is not built for its AMD GPU")
        if accelerator.cuda is None:
            message = f"The driver of host {self._host} cannot be seen from here, so no torch can be chosen for it."
            hint = f'Set driver = "550.54" in hosts/{self._host}.toml, as nvidia-smi shows it on a compute node.'
            return UsageError("environment", message, hint)
        if (needed := _cuda_of(packages)) is None:
            return self._no_torch(f"torch {version} is not known to be built for its GPU")
        if needed > accelerator.cuda:
            return self._no_torch(
                f"torch {version} needs CUDA {needed}, too new for its GPU or driver {accelerator.driver}"
            )
        return None

    def _no_torch(self, why: str) -> UsageError:
        hint = "Allow the host's own torch in the requirements, or add an --extra-index-url with a build that fits."
        return UsageError("environment", f"No torch that the project allows runs on host {self._host}: {why}.", hint)

    def _write_stubs(self, described: Mapping[str, Distribution]) -> dict[str, str]:
        """Return each stub's version. Its local part keeps it apart from the same version on an index."""
        versions = {}
        (self._folder / "stubs").mkdir(exist_ok=True)
        for name, one in described.items():
            try:
                version = Version(self._python.packages.get(name, ""))
            except InvalidVersion:
                continue
            if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
                continue
            versions[name] = str(version) if version.local else f"{version}+host"
            # The host evidently works without those of a package's requirements that it does not meet.
            needs = [need for need in map(parsed, one.requires) if need and not need.url]
            needs = [need for need in needs if is_installed(need, self._python) or not applies(need, self._python)]
            extras = sorted(set(re.findall(r"""extra == ["']([\w.-]+)""", " ".join(map(str, needs)))))
            text = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {versions[name]}"]
            text += [*(f"Provides-Extra: {extra}" for extra in extras), *(f"Requires-Dist: {need}" for need in needs)]
            stem = f"{name.replace('-', '_')}-{versions[name]}"
            with zipfile.ZipFile(self._folder / f"stubs/{stem}-py3-none-any.whl", "w") as wheel:
                wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(text) + "\n")
        return versions

    async def compile(
        self,
        lines: Sequence[str],
        limits: Sequence[str] = (),
        stubs: Mapping[str, str] = {},
        env: Mapping[str, str] = {},
    ) -> list[Locked]:
        """Return the packages that the lines need, less those that the host has."""
        wanted, constraints, lock = (self._folder / name for name in ("in.txt", "constraints.txt", "pylock.toml"))
        wanted.write_text("\n".join([*self.indexes, *lines]), "utf-8")
        constraints.write_text("\n".join([*self._declared.constraints, *limits]), "utf-8")
        preferred = [{"name": name, "version": version} for name, version in stubs.items()]
        lock.write_text(tomlkit.dumps({"lock-version": "1.0", "created-by": "gpu-experiment", "packages": preferred}))
        version = self._python.markers["python_full_version"].rstrip("+")
        options: list[str | Path] = [wanted, "--output-file", lock]
        options += [f"--python-version={version}", f"--python-platform={platform_of(self._python)}"]
        # Our option would replace the variable.
        options += [f"--constraints={path}" for path in (constraints, *os.environ.get("UV_CONSTRAINT", "").split())]
        options += ["--find-links", self._folder / "stubs"] if stubs else []
        options += [f"--only-binary={name}" for name in self.only_wheels] if self._may_build else ["--no-build"]
        if any(line.startswith("--extra-index-url") for line in self.indexes):
            options.append("--index-strategy=unsafe-best-match")  # As pip, for which these lines were written.
        if said := await uv("pip", "compile", *options, cwd=self._declared.folder, env=env):
            raise self._unresolved(said)
        packages: list[Locked] = tomllib.loads(lock.read_text("utf-8")).get("packages", [])
        return [one for one in packages if stubs.get(one["name"], "none") != one.get("version")]

    def _unresolved(self, said: str) -> UsageError:
        version = self._python.markers["python_full_version"]
        message = (
            f"The requirements of {self._declared.origin} cannot be met on host {self._host} (Python {version}): {said}"
        )
        hint = "Correct the requirements, or add --install never to use the host's own packages."
        return UsageError("environment", message.replace("+host", ""), hint)


async def uv(*words: str | Path, cwd: Path, env: Mapping[str, str] = {}) -> str | None:
    """Run uv. Return what it said, if it failed."""
    quiet = {"UV_PYTHON_DOWNLOADS": "never", "UV_PYTHON": sys.executable, "NO_COLOR": "1"}
    try:
        command = [find_uv_bin(), *map(str, words), "--quiet"]
        done = await run_locally(command, TIMEOUT_S, cwd=cwd, env={**os.environ, **quiet, **env}, stderr=PIPE)
    except TimeoutError:
        return f"uv did not finish in {TIMEOUT_S // 60} minutes."
    said = " ".join(re.sub(r"(?m)^\s*(error|cause):", "", done.stderr.decode(errors="replace")).split())
    said = said.removeprefix("No solution found when resolving dependencies ")
    said = said if len(said) < 1500 else f"{said[:700]} … {said[-700:]}"
    return (masked(said, [], typed=True) or "uv failed.") if done.returncode else None


def _cuda_of(packages: list[Locked]) -> int | None:
    """Return the major version of CUDA that the torch among these is built for."""
    versions = {one["name"]: one.get("version", "") for one in packages}
    if "torch" not in versions:
        return None
    if tagged := re.search(r"\+cu(\d+)\d", versions["torch"]):
        return int(tagged[1])
    runtimes = (versions[name] for names in _RUNTIMES.values() for name in names if name in versions)
    return max((Version(version).major for version in runtimes), default=None)

"""Gets a wheel for each resolved package: from an index, or built here from its source."""

import asyncio
import hashlib
import json
import os
import platform
import re
import sys
import tarfile
import threading
import zipfile
from asyncio.subprocess import DEVNULL
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote, urlsplit

from agent.core.errors import UsageError
from agent.core.files import download, file_digest
from agent.core.replies import HostPython
from agent.core.workspace import cache_folder
from agent.hosts.transports.base import run_locally
from agent.runs.environment.resolve import TIMEOUT_S, Locked, uv

_COMPILED = (".c", ".cc", ".cpp", ".cu", ".pyx", ".rs", ".f", ".f90")


@dataclass
class Artifact:
    """A file that is known by its SHA-256. It is on this machine, at a URL, or both."""

    name: str
    digest: str
    bytes: int | None
    url: str | None = None
    path: Path | None = None

    @classmethod
    def at(cls, path: Path) -> "Artifact":
        return cls(path.name, file_digest(path), path.stat().st_size, path=path)


def runs_our_binaries(python: HostPython) -> bool:
    ours = (sys.platform, platform.machine(), platform.libc_ver()[0] == "glibc")
    return ours == (python.markers["sys_platform"], python.markers["platform_machine"], python.glibc_minor is not None)


class Wheels:
    def __init__(self, host: str, python: HostPython, indexes: list[str], lock_folder: Path) -> None:
        self._host, self._python, self._lock_folder = host, python, lock_folder
        self._cache = cache_folder() / "wheels"
        # uv leaves an index's password out of the URLs that it lists.
        urls = re.findall(r"https?://\S+", os.path.expandvars(" ".join([*indexes, *_uv_indexes()])))
        self._logins = {url.hostname: url.netloc.rpartition("@")[0] for url in map(urlsplit, urls) if url.username}

    async def listed(self, file: Locked) -> Artifact:
        """Describe a file of a pylock.toml. It is downloaded only if its index gives no digest."""
        url = file.get("url") or (self._lock_folder / file["path"]).resolve().as_uri()
        if url.startswith("file:"):
            return await asyncio.to_thread(Artifact.at, Path(unquote(urlsplit(url).path)))
        name, digest = unquote(Path(urlsplit(url).path).name), file.get("hashes", {}).get("sha256")
        artifact = Artifact(Path(name).name, digest or "", file.get("size"), url)
        if not digest or urlsplit(url).hostname in self._logins or "@" in urlsplit(url).netloc or "?" in url:
            return await asyncio.to_thread(Artifact.at, await self.local(artifact))  # No password goes to the host.
        return artifact

    async def local(self, artifact: Artifact) -> Path:
        """Return the file on this machine, downloading it into the cache if need be."""
        if artifact.path:
            return artifact.path
        url, stopped = str(artifact.url), threading.Event()
        path = self._cache / hashlib.sha256(f"{artifact.digest or url}".encode()).hexdigest()[:32] / artifact.name
        if not (artifact.digest and path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            login = urlsplit(url).netloc.rpartition("@")[0] or self._logins.get(urlsplit(url).hostname)
            try:
                problem = await asyncio.to_thread(download, url, path, artifact.digest, stopped.is_set, login)
            finally:
                stopped.set()
            if problem:
                message = f"{artifact.name} cannot be downloaded from {urlsplit(url).hostname}: {problem}."
                raise UsageError("environment", message, "Check this machine's connection, and try again.")
        return path

    async def has_compiled_code(self, package: Locked) -> bool:
        def names(path: Path) -> list[str]:
            if zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    return archive.namelist()
            with tarfile.open(path) as tar:
                return tar.getnames()

        source = await self.local(await self.listed(package["sdist"]))
        return any(name.lower().endswith(_COMPILED) for name in await asyncio.to_thread(names, source))

    async def wheel_of(self, package: Locked) -> Artifact:
        """uv lists only the wheels that fit the host."""
        if wheels := package.get("wheels"):
            return await self.listed(max(wheels, key=lambda wheel: "-none-any" not in str(wheel.get("url"))))
        if archive := package.get("archive") or package.get("sdist"):
            file = await self.listed(archive)
            return file if file.name.endswith(".whl") else await self._built(package, file.digest, file)
        return await self._built(package, json.dumps(package.get("vcs") or os.urandom(8).hex()), None)

    async def _built(self, package: Locked, identity: str, archive: Artifact | None) -> Artifact:
        folder = self._cache / hashlib.sha256(f"{identity} {sys.version}".encode()).hexdigest()[:32]
        if not any(folder.glob("*.whl")):
            folder.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=folder) as scratch:
                source = await self.local(archive) if archive else await self._checkout(package, Path(scratch))
                if said := await uv("build", "--wheel", source, "--out-dir", f"{scratch}/out", cwd=Path(scratch)):
                    raise self._no_wheel(package, f"building one on this machine failed: {said[-500:]}")
                for wheel in Path(scratch).glob("out/*.whl"):
                    wheel.rename(folder / wheel.name)
        wheel = next(folder.glob("*.whl"))
        if not (wheel.name.endswith("-none-any.whl") or self._is_like_this_machine()):
            raise self._no_wheel(package, "one that is built on this machine would not run there")
        return await asyncio.to_thread(Artifact.at, wheel)

    async def _checkout(self, package: Locked, scratch: Path) -> Path:
        if directory := package.get("directory"):
            return self._lock_folder / str(directory["path"])
        vcs, clone = package["vcs"], str(scratch / "clone")
        steps = (
            ["clone", "--quiet", "--", vcs["url"].removeprefix("git+"), clone],
            ["-C", clone, "checkout", "--quiet", vcs["commit-id"]],
            ["-C", clone, "submodule", "--quiet", "update", "--init", "--recursive"],
        )
        for words in steps:
            if (await run_locally(["git", *words], TIMEOUT_S, stderr=DEVNULL)).returncode:
                raise self._no_wheel(package, "its repository cannot be cloned on this machine")
        return Path(clone, vcs.get("subdirectory", ""))

    def _is_like_this_machine(self) -> bool:
        our_glibc = int(platform.libc_ver()[1].partition(".")[2] or 0)
        same_python = self._python.markers["python_version"] == "{}.{}".format(*sys.version_info)
        return runs_our_binaries(self._python) and same_python and (self._python.glibc_minor or 0) >= our_glibc

    def _no_wheel(self, package: Locked, why: str) -> UsageError:
        markers = self._python.markers
        host = f"{self._host} (Python {markers['python_version']}, {markers['platform_machine']})"
        name = f"{package['name']} {package.get('version', '')}".strip()
        hint = "Require a version that has one, or install it on the host yourself, where it is then kept."
        return UsageError("environment", f"{name} has no wheel for host {host}, and {why.rstrip('.')}.", hint)


def _uv_indexes() -> list[str]:
    return [value for name, value in os.environ.items() if name.startswith("UV_") and "INDEX" in name]

"""Builds an environment on a host: resolves it here, gets uv and the wheels there, and installs them."""

import asyncio
import time
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from uv import find_uv_bin

from agent.core.errors import UsageError
from agent.core.profile import Profile
from agent.core.replies import HostPython
from agent.core.text import counted, duration
from agent.hosts.client import BuildOrder, HostClient, WantedFile
from agent.runs.context import Context
from agent.runs.environment.choice import Accelerator
from agent.runs.environment.requirements import Declared
from agent.runs.environment.resolve import Resolution, Resolver
from agent.runs.environment.wheels import Artifact, Wheels, runs_our_binaries
from agent.runs.upload.references import Import
from gpuexp.units import quantity


@dataclass(frozen=True)
class Build:
    context: Context
    profile: Profile
    workdir: str
    python: HostPython
    accelerator: Accelerator
    may_run_setup_py: bool  # Building a package from source runs its code on this machine.

    async def run(self, name: str, declared: Declared, imports: list[Import]) -> None:
        began, progress, host = time.monotonic(), self.context.progress, self.profile.name
        self._require_python(declared)
        progress.step("check", f"building an environment on {host} for {declared.origin}; later runs reuse it")
        with TemporaryDirectory() as scratch:
            resolver = Resolver(Path(scratch), host, self.python, declared, self.may_run_setup_py)
            wheels = Wheels(host, self.python, resolver.indexes, Path(scratch))
            resolution = await self._resolve(resolver, wheels, imports)
            packages = await asyncio.gather(*map(wheels.wheel_of, resolution.packages))
            uv = await self._uv(
                Resolver(Path(scratch), host, self.python, replace(declared, constraints=[]), False), wheels
            )
        size = quantity(sum(one.bytes or 0 for one in packages), "bytes")
        kept = (
            "beside the host's own" if resolution.keeps_host else "apart from the host's own, whose torch does not fit"
        )
        progress.step("check", f"installing {counted(len(packages), 'package')} ({size}) {kept}")
        order = BuildOrder(
            name=name,
            uv=uv.digest,
            wheels={one.name: one.digest for one in packages},
            keeps_host=resolution.keeps_host,
            imports=sorted({it.name for it in imports if it.is_certain}),
        )

        async def install(client: HostClient) -> None:
            await self._send(client, wheels, [uv, *packages])
            await client.build_environment(self.workdir, order, progress.notice)

        await self.context.on_host(self.profile, install, patient=True)
        progress.step("check", f"the environment is ready, after {duration(time.monotonic() - began)}")

    def _require_python(self, declared: Declared) -> None:
        have = self.python.markers["python_full_version"].rstrip("+")
        try:
            fits = SpecifierSet(declared.python or "").contains(have, prereleases=True)
        except (InvalidSpecifier, TypeError) as error:
            raise UsageError("environment", "requires-python is malformed.", 'Write it like ">=3.10".') from error
        if not fits:
            message = f"The project needs Python {declared.python}, but host {self.profile.name} has {have}."
            hint = f"Choose another with `python` or `setup` in hosts/{self.profile.name}.toml."
            raise UsageError("environment", message, hint)

    async def _resolve(self, resolver: Resolver, wheels: Wheels, imports: list[Import]) -> Resolution:
        """Where the newest version would have to be compiled, take an older one that has a wheel for the host."""
        described = await self.context.on_host(self.profile, lambda client: client.describe_packages(None))
        modules = {it.top for it in imports}
        imported = [name for name, one in described.items() if not modules.isdisjoint(one.modules)]
        resolution, tried = await resolver.resolve(described, self.accelerator, imported), set[str]()
        while sources := [one for one in resolution.packages if "sdist" in one and one["name"] not in tried]:
            tried.add(name := sources[0]["name"])
            if not sources[0].get("wheels") and await wheels.has_compiled_code(sources[0]):
                resolver.only_wheels.add(name)
                try:
                    resolution = await resolver.resolve(described, self.accelerator, imported)
                except UsageError:
                    resolver.only_wheels.remove(name)
        return resolution

    async def _uv(self, resolver: Resolver, wheels: Wheels) -> Artifact:
        """Return this machine's uv, or else the wheel of the same version for the host."""
        if runs_our_binaries(self.python):
            return await asyncio.to_thread(Artifact.at, Path(find_uv_bin()))
        (package,) = await resolver.compile([f"uv=={version('uv')}"])
        return await wheels.wheel_of(package)

    async def _send(self, client: HostClient, wheels: Wheels, files: list[Artifact]) -> None:
        """The host downloads what it can reach, since its link is often the faster one. The rest goes from here."""
        wanted = [WantedFile(digest=one.digest, bytes=one.bytes, url=one.url) for one in files]
        lacking = await client.download_wheels(self.workdir, wanted, self.context.progress.notice)
        files = [one for one in files if one.digest in lacking]
        paths = dict(zip((one.digest for one in files), await asyncio.gather(*map(wheels.local, files)), strict=True))
        total, began = sum(path.stat().st_size for path in paths.values()), time.monotonic()

        def show(done_bytes: int) -> None:
            self.context.progress.transfer("packages", done_bytes, total, time.monotonic() - began)

        await (await client.put(self.workdir, paths, show))

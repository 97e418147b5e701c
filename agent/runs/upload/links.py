"""`--data`: which data a run wants, and where in its folder it is to appear."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from agent.core.catalog import Script
from agent.core.errors import UsageError
from agent.core.profile import Profile
from agent.core.replies import OWN
from agent.core.run import Data
from agent.core.workspace import Workspace
from agent.hosts.client import OF_A_PROJECT, DataPlace, HostClient
from agent.runs.context import Context
from agent.runs.upload import datasets
from agent.runs.upload.listing import Listing


@dataclass
class Wanted:
    origin: str  # As `--data` takes it.
    name: str
    at: list[str]
    folder: Path | None  # None for data that only the host has.
    host_path: str | None = None
    listing: Listing | None = None


def wanted(given: list[str], script: Script, workspace: Workspace) -> list[Wanted]:
    each = [_parse(text, script, workspace) for text in dict.fromkeys(given)]
    for number, one in enumerate(each):
        for other in each[:number]:
            if one.folder and other.folder and one.name == other.name and one.folder != other.folder:
                hint = "Push one with `push HOST DIR --name NAME`, and give --data NAME:PATH."
                raise UsageError("data", f"Two data folders are both named {one.name}.", hint)
            if os.path.commonpath([one.at[0], other.at[0]]) in (one.at[0], other.at[0]):
                message = f"The data at {one.at[0]} and at {other.at[0]} would overlap."
                raise UsageError("data", message, "Give one another place, with --data DIR:PATH.")
    return each


def _parse(text: str, script: Script, workspace: Workspace) -> Wanted:
    source, colon, place = text.rpartition(":") if ":" in text and not workspace.locate(text) else (text, "", "")
    folder = workspace.locate(source) if source else None
    if folder and not folder.is_dir():
        raise UsageError("data", f"{source} is not a folder.", "Give --data the folder that holds it.")
    path = folder or Path(source)
    inside = path.relative_to(script.folder) if path.is_relative_to(script.folder) else Path(path.name)
    if folder is None and (qualified := OF_A_PROJECT.fullmatch(source)):
        inside = Path(qualified["name"])
    at = PurePosixPath(place or inside)
    if at.is_absolute() or not at.parts or ".." in at.parts or PurePosixPath(script.entry).is_relative_to(at):
        hint = "Name a folder of data, and a place for it below the script's folder: --data DIR:PATH"
        raise UsageError("data", f"The data cannot be linked at {str(at)!r}.", hint)
    # A script reaches a folder beside its own as ../NAME.
    is_beside = not place and path.parent == script.folder.parent and path.name not in (OWN, "source")
    return Wanted(
        origin=(workspace.relative(folder) if folder else source) + colon + place,
        name=datasets.set_name(path),
        at=[str(at), f"../{path.name}"] if is_beside else [str(at)],
        folder=folder,
        host_path=source if folder is None and source.startswith("/") else None,
    )


async def find_on_host(client: HostClient, profile: Profile, one: Wanted, project: str) -> Data:
    if one.host_path and await client.path_exists(one.host_path):
        return Data(name=one.name, origin=one.origin, at=one.at, path=one.host_path)
    # A mistyped path must not be taken for the data set that has its last part for a name.
    by_name = one.origin.partition(":")[0].removeprefix("./").rstrip("/") == one.name
    held = await client.data_look(DataPlace(profile.workdir, one.name, project)) if by_name else None
    if held is None:
        message = f"There is no data folder {one.origin!r}, here or on host {profile.name}."
        raise UsageError("data", message, f"Check the path; `gpu-experiment check {profile.name}` lists its data sets.")
    if not held.intact:
        message = f"Files of the data set {one.name} on host {profile.name} have been changed or removed there."
        raise UsageError("data", message, "Push it again from its folder.")
    return Data(origin=one.origin, at=one.at, **held.model_dump(exclude={"intact", "fingerprint", "rescued"}))


async def send(context: Context, profile: Profile, one: Wanted) -> Data:
    assert one.folder
    pushed = await datasets.push(context, profile, one.name, one.folder, one.listing)
    context.progress.step("push", datasets.summary(pushed))
    return Data(origin=one.origin, at=one.at, **{key: pushed[key] for key in Data.model_fields if key in pushed})

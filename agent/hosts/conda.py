"""Finds conda on a host where only an interactive shell knows of it."""

import re
import shlex
from dataclasses import dataclass

from agent.hosts.transports.base import Transport, output_of

_ROOTS = r"""
_conda_roots() {
    {
        [ -n "${CONDA_EXE-}" ] && echo "${CONDA_EXE%/*/*}"
        _conda=$(type -P conda) && echo "${_conda%/*/*}"
        sed -n 's|.*["'"'"' ]\(/[^"'"'"' ]*\)/etc/profile.d/conda.sh.*|\1|p' ~/.bashrc ~/.zshrc ~/.bash_profile
        printf '%s\n' {~,/opt,/usr/local}/{miniconda3,anaconda3,miniforge3,mambaforge,miniconda,anaconda,conda}
        cat ~/.conda/environments.txt
    } 2>/dev/null | while IFS= read -r _root; do
        [ -f "$_root/etc/profile.d/conda.sh" ] && echo "$_root"
    done
}
"""
# `conda activate` needs a shell function, which .bashrc defines only behind its interactive guard.
DEFINE_CONDA = f"""{_ROOTS}
_root=$(_conda_roots | head -n 1)
[ -z "$_root" ] || . "$_root/etc/profile.d/conda.sh"
"""
_LIST = rf"""{_ROOTS}
_conda_roots | sed 's/^/conda-root\t/'
{{
    _conda_roots | while IFS= read -r root; do printf '%s\n' "$root" "$root"/envs/*; done
    printf '%s\n' ~/.conda/envs/* ~/micromamba/envs/*
    cat ~/.conda/environments.txt
}} 2>/dev/null | while IFS= read -r prefix; do
    for file in "$prefix"/lib/python3*/site-packages/torch/version.py; do
        [ -f "$file" ] && printf 'conda-env\t%s\t%s\t%s\n' "$(cd "$prefix" && pwd -P)" "$prefix" \
            "$(grep -m 1 '^__version__' "$file")"
    done
done
"""


@dataclass(frozen=True)
class Environment:
    name: str
    prefix: str
    torch: str
    setup: str


async def environments_with_torch(transport: Transport) -> list[Environment]:
    """List the environments, newest torch first. This needs no Python on the host's PATH."""
    lines = [line.split("\t") for line in (await output_of(transport, _LIST)).splitlines()]
    roots = [line[1] for line in lines if line[0] == "conda-root" and len(line) == 2]
    found: dict[str, Environment] = {}
    for _, real, prefix, assignment in (line for line in lines if line[0] == "conda-env" and len(line) == 4):
        version = assignment.partition("=")[2].strip(" '\"")
        found.setdefault(real, _environment(prefix, version, roots))
    return sorted(found.values(), key=lambda env: [int(n) for n in re.findall(r"\d{1,9}", env.torch)[:3]], reverse=True)


def _environment(prefix: str, torch: str, roots: list[str]) -> Environment:
    parent, _, name = prefix.rpartition("/")
    if prefix in roots:
        name, root, target = "base", prefix, "base"
    elif parent.removesuffix("/envs") in roots:
        root, target = parent.removesuffix("/envs"), name
    elif roots:
        root, target = roots[0], prefix
    else:
        return Environment(name, prefix, torch, f'export PATH={shlex.quote(prefix + "/bin")}:"$PATH"')
    return Environment(name, prefix, torch, shlex.join(["source", f"{root}/bin/activate", target]))

"""`host add`, `list` and `use`."""

import shutil
import tomllib

import pytest

from agent.core.errors import LabError
from support import eventually
from support.sshd import PASSWORD, UID, free_port, keygen


def lay_out_conda(box, **torch_versions):
    """The files by which conda is found. The slow tier does the same with a real one."""
    box.write("miniconda3/etc/profile.d/conda.sh", "conda() { PATH=~/miniconda3/envs/$2/bin:$PATH; }\n")
    box.write("miniconda3/bin/activate", '. ~/miniconda3/etc/profile.d/conda.sh; conda activate "$@"\n')
    for name, version in torch_versions.items():
        box.write(f"miniconda3/envs/{name}/bin/python", f'#!/bin/sh\nWHICH={name} exec {box.python} "$@"\n', 0o755)
        if version:
            box.write(
                f"miniconda3/envs/{name}/lib/python3.9/site-packages/torch/version.py", f"__version__ = '{version}'"
            )


def which_environment(user):
    user.write("which.py", "import os; print(os.environ['WHICH'])")
    return user.read(f"{user.json('run', 'which.py')['dir']}/log.txt").strip()


@pytest.mark.parametrize("config", ["", pytest.param("IdentityFile ~/.ssh/missing", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_password_is_typed_once_and_the_next_rental_is_the_same_command(user, box, config):
    """With a config that asyncssh cannot apply, it all goes through the system's ssh."""
    user.write("../home/.ssh/config", config)
    lay_out_conda(box, bare=None, old="2.9.1+cu117", myconda="2.10.0")
    answers = [("Password for", PASSWORD), ("Which conda", ""), ("Install a key", "")]
    shown = user.converse("host", "add", "a16", box.line, "--device", "cpu", answers=answers)
    assert "myconda: torch 2.10.0 (in use)" in shown
    assert "bare" not in shown
    user.type("host", "use", "a16")
    assert which_environment(user) == "myconda"
    assert (user.home / ".ssh/gpu-experiment").stat().st_mode & 0o077 == 0

    user.write("hosts/a16.toml", user.read("hosts/a16.toml") + '# Mine.\nconstraints = ["no Triton"]\n')
    shutil.rmtree(box.home / ".ssh")
    keygen(box.state / "host_key")
    box.port = free_port()
    box.restart()
    user.converse("host", "add", "a16", box.line, answers=[("Password for", PASSWORD), ("Install a key", "y")])

    assert which_environment(user) == "myconda"
    assert "# Mine." in user.read("hosts/a16.toml")
    assert "s3cret" not in user.read("hosts/a16.toml")
    (listed,) = [host for host in user.json("host", "list") if host["default"]]
    assert (listed["name"], listed["port"], listed["constraints"]) == ("a16", box.port, ["no Triton"])


def test_without_a_terminal_flags_decide_and_no_key_is_installed_unasked(user, box):
    lay_out_conda(box, old="2.0.0", new="2.5.1")
    add = ("host", "add", "far", box.line, "--password-env", "BOX_PASSWORD", "--device", "cpu")

    assert "old" in user.error(*add, "--conda", "olde")["hint"]
    added = user.json(*add, "--conda", "old")

    assert [(found["name"], found["torch"]) for found in added["environments"]] == [("new", "2.5.1"), ("old", "2.0.0")]
    assert added["setup"].endswith("activate old")
    assert not (box.home / ".ssh").exists()
    assert user.json(*add, "--install-key")["key"] == user.json(*add, "--install-key")["key"] == "~/.ssh/gpu-experiment"
    assert (box.home / ".ssh/authorized_keys").read_text().count("ssh-ed25519") == 1


def test_conda_activate_works_though_only_interactive_shells_define_it(user, box):
    lay_out_conda(box, myconda="2.0.0")
    box.write(".bashrc", "case $- in *i*) ;; *) return;; esac\n. ~/miniconda3/etc/profile.d/conda.sh\n")
    user.profile("box", setup="conda activate myconda", python="python")
    user.type("host", "use", "box")

    assert which_environment(user) == "myconda"


def test_a_box_that_is_off_can_be_added_from_the_a16_example(user):
    port = free_port()

    added = user.json("host", "add", "a16", f"ssh -p {port} root@127.0.0.1", "--like", "a16")

    assert (added["reachable"], added["problem"]["kind"]) == (False, "offline")
    profile = tomllib.loads(user.read("hosts/a16.toml"))
    assert (profile["address"], profile["port"], profile["env"]) == ("127.0.0.1", port, {"HF_HUB_OFFLINE": "1"})


def test_runpods_proxy_is_refused_by_name_with_the_line_to_use(user):
    user.write("../home/.ssh/config", "ProxyCommand false")  # Whatever happens, no connection is made.
    refusal = user.error("host", "add", "pod", "ssh made-up@ssh.runpod.io -i ~/.ssh/id_ed25519")
    assert refusal["kind"] == "terminal_only"
    assert "SSH over exposed TCP" in refusal["hint"]
    assert not (user.root / "hosts/pod.toml").exists()


async def test_runpods_proxy_is_named_behind_an_alias_too(user, service):
    user.write("../home/.ssh/config", "Host pod\nHostName ssh.runpod.io\nProxyCommand false")
    user.profile("pod", address="pod")

    with pytest.raises(LabError, match=r"only opens a terminal.*host add pod"):
        await service.exec("true", "pod")


@pytest.mark.parametrize("client", ["asyncssh", pytest.param("openssh", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("says", "kind"),
    [
        ("Error: Your SSH client has no PTY", "terminal_only"),
        pytest.param("Log in as ubuntu, not as root", "shell", marks=pytest.mark.slow),
    ],
)
def test_a_host_that_runs_no_command_is_quoted(user, box, client, says, kind):
    box.restart(ForceCommand=f"echo {says}")

    added = user.json("host", "add", "box", box.line, "--client", client)

    assert (added["reachable"], added["problem"]["kind"]) == (False, kind)
    assert says in added["problem"]["message"]
    refusal = user.error("check", "box", status=3)
    assert says in refusal["message"]
    assert ("exposed TCP" in refusal["hint"]) == (kind == "terminal_only")


def boot(box, volume=None, runpod=True, container=True):
    """Start the box with a root folder of its own. A container's home is new each time; only the volume is kept."""
    root, layer, disk = (box.state / name for name in ("root", "layer", "volume"))
    script = f"""
        mkdir -p {root} {layer} {disk}; chmod 777 {disk}
        mount -t tmpfs -o mode=755 none {root}
        for top in bin sbin lib lib64 usr etc dev proc run var tmp; do
            [ ! -e /$top ] || {{ mkdir {root}/$top; mount --rbind /$top {root}/$top; }}
        done
    """
    if container:
        script += f"""
            mount -t tmpfs none {layer}; mkdir {layer}/upper {layer}/work; chown {UID} {layer}/upper
            mount -t overlay -o lowerdir={box.home},upperdir={layer}/upper,workdir={layer}/work none {root}{box.home}
        """
    if volume:
        script += f"mkdir -p '{root}{volume}'; mount --bind {disk} '{root}{volume}'\n"
    script += f"cd {root}; mkdir old; pivot_root . old; umount -l /old; cd /"
    box.restart(prepare=script, **{"SetEnv": "RUNPOD_POD_ID=made-up"} if runpod else {})


def test_a_run_on_a_pod_can_be_fetched_after_a_stop(user, box):
    boot(box, "/workspace")
    assert "workdir: /workspace/.gpu-experiment/box" in user.type("host", "add", "box", box.line).stdout
    user.write("job.py", "open('weights.txt', 'w').write('kept')")
    run = user.json("run", "job.py", "--host", "box", "--detach")
    eventually(lambda: list(box.state.glob("volume/.gpu-experiment/box/runs/*/.run/exit.json")))

    boot(box, "/workspace")

    assert user.json("wait", run["id"])["state"] == "succeeded"
    assert user.read(f"{run['dir']}/files/weights.txt") == "kept"


def test_each_rental_gets_the_disk_that_it_keeps(user, box):
    default = "~/.gpu-experiment"
    for rental, disk, warned in [
        ({"volume": "/my data"}, "/my data", False),
        ({"volume": "/workspace", "runpod": False}, "/workspace", False),
        ({}, None, True),
        ({"volume": "/lambda/nfs/mine", "runpod": False, "container": False}, "/lambda/nfs/mine", False),
        ({"volume": "/root/autodl-tmp", "runpod": False}, None, False),
        ({"volume": "/workspace", "runpod": False, "container": False}, None, False),
    ]:
        boot(box, **rental)

        added = user.json("host", "add", "box", box.line)

        assert added["workdir"] == (f"{disk}/.gpu-experiment/box" if disk else default), rental
        assert ["no volume" in warning for warning in added["warnings"]] == [True] * warned


def test_a_workdir_that_the_user_set_or_that_holds_runs_stays(user, box):
    boot(box, "/workspace")
    add = ("host", "add", "box", box.line)
    user.write("job.py", "print(1)")
    run = user.json("run", "job.py", "--host", "box")

    added = user.json(*add)
    assert added["workdir"] == "~/.gpu-experiment"
    assert "clean box" in added["warnings"][0]
    assert user.json("clean", "box")["removed"] == [run["id"]]
    assert user.json(*add)["workdir"] == "/workspace/.gpu-experiment/box"

    user.write("hosts/box.toml", user.read("hosts/box.toml").replace('"/workspace/.gpu-experiment/box"', '"~/mine"'))
    assert user.json(*add)["workdir"] == "~/mine"

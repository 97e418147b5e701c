"""A real OpenSSH server on loopback, in its own pid and mount namespaces.

Its account exists only inside them, and stopping it ends every process that it started, as a reboot would.
"""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from support import eventually, need, processes_with

USER, UID, PASSWORD = "renter", 54321, "s3cret 'pass\" $word"
# RFC 4226's test secret, and its first one-time code.
OTP_SECRET, OTP_CODE = "3132333435363738393031323334353637383930", "755224"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def keygen(path, passphrase="", kind="ed25519"):
    for file in (path, Path(f"{path}.pub")):
        file.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", path], check=True)
    return path


def lend_python(folder):
    """A test host may not reach the tests' own Python. Returns one that it can, given the mounts."""
    for name in ("base", "site"):
        (folder / name).mkdir()
    python = folder / "python-with-torch"
    python.write_text(
        f"#!/bin/sh\nexport OMP_NUM_THREADS=1 LD_LIBRARY_PATH={folder}/base/lib\n"
        f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}{folder}/site"\n'
        f'exec {folder}/base/bin/python{sysconfig.get_python_version()} "$@"\n'
    )
    python.chmod(0o755)
    return python, {sys.base_prefix: f"{folder}/base", sysconfig.get_path("purelib"): f"{folder}/site"}


def bind_script(mounts):
    return "".join(f"mount --bind {shlex.quote(source)} {target}\n" for source, target in mounts.items())


class Sshd:
    def __init__(self, state):
        need(os.geteuid() == 0, "root, to start OpenSSH")
        need(all(map(shutil.which, ("/usr/sbin/sshd", "tini", "unshare", "openssl"))), "openssh-server and tini")
        need(subprocess.run(["unshare", "--mount", "true"]).returncode == 0, "permission to make namespaces")
        self.state, self.home, self.port, self.process = state, state / "home", free_port(), None
        for name in ("home", "etc/pam.d"):
            (state / name).mkdir(parents=True)
        os.chown(self.home, UID, UID)
        keygen(state / "host_key")
        self.python, self._mounts = lend_python(state)

    @property
    def line(self):
        return f"ssh -p {self.port} {USER}@127.0.0.1"

    @property
    def profile(self):
        login = {"address": "127.0.0.1", "port": self.port, "user": USER, "password_env": "BOX_PASSWORD"}
        return {"kind": "ssh", **login, "python": str(self.python), "device": "cpu"}

    def write(self, name, text, mode=0o644):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        for part in (path, *path.relative_to(self.home).parents):
            os.chown(self.home / part, UID, UID)
        return path

    def start(self, shell="/bin/bash", one_time_code=False, prepare="", offline=False, **settings):
        """An `offline` server has a network of its own, with nothing in it. Its port is relayed through a file."""
        state = self.state
        hashed = subprocess.check_output(["openssl", "passwd", "-6", "-stdin"], input=PASSWORD, text=True).strip()
        (state / "etc/passwd").write_text(
            f"{Path('/etc/passwd').read_text()}{USER}:x:{UID}:{UID}::{self.home}:{shell}\n"
        )
        (state / "etc/shadow").write_text(f"{USER}:{hashed}:20000:0:99999:7:::\n")
        (state / "codes").write_text(f"HOTP {USER} - {OTP_SECRET}\n")
        pam = ["auth requisite pam_unix.so nodelay", "account required pam_permit.so", "session required pam_permit.so"]
        pam += [f"auth required pam_oath.so usersfile={state}/codes"] if one_time_code else []
        (state / "etc/pam.d/sshd").write_text("\n".join(pam) + "\n")
        # No SFTP and one session: the barest server that a rental site might run.
        settings = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": state / "host_key",
            "PidFile": "none",
            "StrictModes": "no",
            "MaxSessions": 1,
            "PasswordAuthentication": "yes",
            "KbdInteractiveAuthentication": "no",
            "UsePAM": "no",
            **settings,
        }
        (state / "config").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        # An overlay, because a bind mount on /etc/passwd is undone when any useradd replaces that file.
        script = f"mount -t overlay -o lowerdir={state}/etc:/etc none /etc\n{bind_script(self._mounts)}"
        sshd = f"exec tini -- /usr/sbin/sshd -D -e -f {state}/config"
        if offline:
            need(shutil.which("socat") and shutil.which("ip"), "socat and iproute2")
            inside = f"ip link set lo up\nsocat UNIX-LISTEN:{state}/relay,fork TCP:127.0.0.1:{self.port} &\n"
            inside += f"until [ -S {state}/relay ]; do sleep 0.01; done\n{sshd}"
            sshd = f"socat TCP-LISTEN:{self.port},bind=127.0.0.1,reuseaddr,fork UNIX-CONNECT:{state}/relay &\n"
            sshd += f"exec unshare --net sh -ec {shlex.quote(inside)}"
        script += f"{prepare}\nmkdir -p /run/sshd\n{sshd}"
        with (state / "log").open("w") as log:
            command = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-ec", script]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        eventually(lambda: "Server listening" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self

    @property
    def log(self):
        return (self.state / "log").read_text()

    def processes(self, text):
        """Those of this server's own that have `text` in their command line."""

        def namespace(pid, link="pid"):
            with suppress(OSError):
                return os.readlink(f"/proc/{pid}/ns/{link}")

        ours = namespace(self.process.pid, "pid_for_children")
        assert ours not in (None, namespace("self"))
        return [pid for pid in processes_with(text) if namespace(pid) == ours]

    def stop(self):
        if self.process:
            pid = self.process.pid
            with suppress(FileNotFoundError):
                for init in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                    os.kill(int(init), signal.SIGKILL)
            self.process.wait(30)
            self.process = None

    def restart(self, **options):
        self.stop()
        return self.start(**options)

"""`push` against scp and rsync, through one SSH server: a 1 GB file, and 10,000 files that have not changed.

Give it an SSH line that logs in by key: python benchmarks/transfer.py -p 22 -i ~/.ssh/id_ed25519 me@127.0.0.1
All that it writes on the host is in ~/gpu-experiment-benchmark, which it removes.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from racing import PEAK, race

REMOTE = "gpu-experiment-benchmark"


def main(folder: Path, address: str, port: int, key: Path) -> None:
    def call(*words: str) -> bytes:
        return subprocess.run(words, cwd=folder, check=True, capture_output=True).stdout

    def push(name: str) -> int:
        """Returns the client's peak memory in MB."""
        return int(call(sys.executable, "-c", PEAK, "push", "remote", name).split()[-1])

    def reset() -> None:
        call(*ssh, address, f"rm -rf {REMOTE} && mkdir {REMOTE}")

    options = ["-i", str(key), f"-oPort={port}", "-oUserKnownHostsFile=known", "-oStrictHostKeyChecking=accept-new"]
    ssh = ["ssh", *options]
    for name in ("hosts", "big", "small", *(f"many/{n}" for n in range(100))):
        (folder / name).mkdir(parents=True)
    profile = f'address = "{address}"\nport = {port}\nkey = "{key}"\ndevice = "cpu"\nworkdir = "~/{REMOTE}/work"'
    (folder / "hosts/remote.toml").write_text(profile)
    (folder / "small/file").write_bytes(os.urandom(10**7))
    with (folder / "big/file").open("wb") as file:
        file.writelines(os.urandom(10**7) for _ in range(100))
    for n in range(10_000):
        (folder / f"many/{n % 100}/{n}").write_bytes(os.urandom(1000))

    def rsync() -> None:
        call("rsync", "-a", "-e", shlex.join(ssh), "many", f"{address}:{REMOTE}/")

    try:
        rivals = {
            "scp": lambda: call("scp", "-O", *options, "big/file", f"{address}:{REMOTE}/"),
            "push": lambda: push("big"),
        }
        race("A 1 GB file", 5, rivals, reset)
        reset()
        print(f"Peak memory of push: {push('small')} MB for 10 MB, {push('big')} MB for 1 GB")
        race("10,000 new files", 3, {"rsync": rsync, "push": lambda: push("many")}, reset)
        rsync()
        race("10,000 unchanged files", 11, {"rsync": rsync, "push": lambda: push("many")})
    finally:
        call(*ssh, address, f"rm -rf {REMOTE}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", metavar="USER@ADDRESS")
    parser.add_argument("-p", dest="port", type=int, default=22)
    parser.add_argument("-i", dest="key", type=Path, required=True)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), given.address, given.port, given.key.expanduser().resolve())

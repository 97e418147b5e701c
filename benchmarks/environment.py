"""A project's environment: its first build beside venv and pip, and a later run beside an earlier revision's.

    python benchmarks/environment.py REVISION

It starts its own OpenSSH server, so it needs root and the tests' packages. Both sides download from the package index.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from racing import race

CHECKOUT = Path(__file__).parents[1]
sys.path.append(str(CHECKOUT / "tests"))
from support.sshd import PASSWORD, USER, Sshd  # noqa: E402

PYTHON = "/usr/bin/python3"
REQUIREMENTS = "transformers\nhydra-core\npandas\nmatplotlib\nscikit-learn\n"
TRAIN = "import hydra, matplotlib, pandas, sklearn, transformers"


def main(folder: Path, server: Sshd, revision: str) -> None:
    work, earlier, home = folder / "work", folder / "earlier", folder / "home"
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTHON"))}
    env |= {"HOME": str(home), "PASSWORD": PASSWORD, "PIP_CONFIG_FILE": os.devnull}
    call = partial(subprocess.run, cwd=work, env=env, check=True, capture_output=True)
    login = f'address = "{USER}@127.0.0.1:{server.port}"\npassword_env = "PASSWORD"\ndevice = "cpu"\n'
    files = {"requirements.txt": REQUIREMENTS, "train.py": TRAIN, "empty.py": "", "hosts/box.toml": login}
    for name, text in (files | {f"src/own/part_{n}.py": f"N = {n}\n" * 200 for n in range(100)}).items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(text)
    call("git init && git add src *.* && git -c user.name=a -c user.email=a@example.com commit -m a", shell=True)

    def run(code: Path, *words: str) -> None:
        path = {"PYTHONPATH": f"{code}:{code}/experiments"}
        call([sys.executable, "-m", "agent", "run", *words], env=env | path)

    def by_hand() -> None:
        call([PYTHON, "-m", "venv", folder / "venv"])
        call([folder / "venv/bin/pip", "install", "-r", "requirements.txt"])
        call([folder / "venv/bin/python", "train.py"])

    def forget() -> None:
        for path in (home / ".cache", folder / "venv", server.home / ".gpu-experiment"):
            shutil.rmtree(path, ignore_errors=True)

    ours = partial(run, CHECKOUT, "train.py", "--host", "box")
    race("A first run, with no cache", 3, {"venv and pip": by_hand, "run": ours}, forget)

    earlier.mkdir()
    call(f"git -C {CHECKOUT} archive {revision} | tar -xC {earlier}", shell=True)
    call([sys.executable, "-m", "compileall", earlier / "agent"])
    (built,) = server.home.glob(".gpu-experiment/environments/*/bin/python")
    (work / "hosts/ready.toml").write_text(f'{login}python = "{built}"')
    rivals = {
        revision: partial(run, earlier, "empty.py", "--host", "ready", "--name", "earlier"),
        "this": partial(run, CHECKOUT, "empty.py", "--host", "box"),
    }
    race("An empty script in a repository of 100 modules, with the environment built", 15, rivals)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        sshd = Sshd(Path(name, "box")).start()
        try:
            main(Path(name), sshd, sys.argv[1])
        finally:
            sshd.stop()

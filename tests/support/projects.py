"""A small git repository with a `src/` package."""

import subprocess


def git(user, *words):
    settings = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    return subprocess.check_output(["git", *settings, *words], cwd=user.root, env=user.env, text=True).strip()


def new_repository(user):
    user.write("src/net/__init__.py", "DEPTH = 12\n")
    user.write("configs/small.json", '{"width": 3}')
    user.write("scripts/train.py", "import net; print(net.DEPTH)\n")
    user.write("gpu-experiment.toml", "")
    git(user, "init", "-q", "-b", "trunk")
    git(user, "add", "src", "configs", "scripts")
    git(user, "commit", "-qm", "First")

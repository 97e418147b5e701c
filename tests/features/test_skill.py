"""`skill install`, and what Claude Code makes of it."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

WHY = "see @secret.txt and (@secret.txt), `x @secret.txt`, \\@secret.txt, a@b.co@secret.txt or pass@1"


def test_the_skill_is_valid_has_the_six_triggers_and_keeps_the_users_edits(user):
    path = Path(user.json("skill", "install")["path"])

    subprocess.run([Path(sys.executable).with_name("agentskills"), "validate", path.parent], check=True)
    description = " ".join(path.read_text().partition("license:")[0].split())
    for phrase in ("run gpu experiment", "gpu benchmark", "gpu test", "跑GPU实验", "GPU benchmark", "A16 benchmark"):
        assert f'"{phrase}"' in description

    path.write_text("mine")
    assert user.error("skill", "install")["kind"] == "exists"
    assert path.read_text() == "mine"


def test_a_rule_imports_memory_once_and_the_users_text_is_kept(user):
    user.write("CLAUDE.md", "Mine.")
    printed, rule = user.type("skill", "install").stdout, user.root / ".claude/rules/gpu-experiment.md"
    (imported,) = [line[1:] for line in rule.read_text().splitlines() if line.startswith("@")]
    assert str(rule) in printed
    assert (rule.parent / imported).resolve() == user.root.resolve() / "MEMORY.md"

    rule.write_text(edited := f"Above.\n{rule.read_text()}Below.\n")

    assert user.json("skill", "install")["rule"] == str(rule)
    assert rule.read_text() == edited
    assert user.read("CLAUDE.md") == "Mine."


def test_a_skill_for_every_project_leaves_no_rule_outside_a_workspace(user):
    assert user.json("skill", "install", "--dir", "~/.claude/skills")["rule"] is None
    assert not (user.root / ".claude").exists()

    user.write("gpu-experiment.toml", "")
    assert Path(user.json("skill", "install", "--dir", "~/.claude/skills")["rule"]).is_file()


def remember(user):
    user.write("job.py", """open('r.json', 'w').write('{"@score": 71717}')""")
    user.type("run", "job.py", "--why", WHY)


def test_a_runs_words_cannot_import_a_file_into_memory(user):
    remember(user)

    memory = user.read("MEMORY.md")
    assert r"see \@secret.txt and (\@secret.txt), \`x \@secret.txt\`, \\\@secret.txt" in memory
    assert "pass@1" in memory
    assert "`@score`" in memory
    assert user.json("audit")["ok"]


@pytest.mark.claude_code
@pytest.mark.skipif(not shutil.which("claude"), reason="needs Claude Code")
def test_claude_code_loads_memory_and_still_loads_agents_md(user):
    sent = []

    class Refuse(BaseHTTPRequestHandler):
        def do_POST(self):
            sent.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_error(400)

    def first_prompt():
        sent.clear()
        subprocess.run(["claude", "-p", "hi"], cwd=user.root, env=env, input="", capture_output=True, timeout=100)
        return max(sent, key=len)

    remember(user)
    user.write("AGENTS.md", "the user's instructions")
    user.write("secret.txt", "not for the model")
    with ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        env = {"HOME": str(user.home), "PATH": os.environ["PATH"], "ANTHROPIC_API_KEY": "test"}
        # As its proxy too, the server refuses whatever is meant for another.
        env |= {"ANTHROPIC_BASE_URL": url, "HTTPS_PROXY": url, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        try:
            before = first_prompt()
            user.type("skill", "install")
            after = first_prompt()
        finally:
            server.shutdown()

    assert "@score" not in before
    assert "@score" in after
    assert "跑GPU实验" in after
    assert "the user's instructions" in after
    assert "not for the model" not in after

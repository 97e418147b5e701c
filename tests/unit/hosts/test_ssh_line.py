"""Reading the SSH command that a rental site shows."""

import pytest

from agent.core.errors import UsageError
from agent.hosts.ssh_line import parse_ssh_line


@pytest.mark.parametrize(
    "line",
    [
        "ssh -p 2222 root@box.example",
        "$ ssh root@box.example -p2222 -L 8080:localhost:8080",
        "ssh -CNg -o StrictHostKeyChecking=no -o 'Port 2222' -l root box.example",
        "ssh ssh://root@box.example:2222",
        "root@box.example:2222",
        "“ssh -p 2222 root@box.example”",
        "\ufeffssh.exe −p 2222 \\\r\n  root＠box。example\r\n",
        "ｓｓｈ\u00a0–p ２２２２ root@box.example\n",
    ],
)
def test_ssh_lines_as_rental_sites_show_them(line):
    assert parse_ssh_line(line) == {"address": "box.example", "port": 2222, "user": "root"}


@pytest.mark.parametrize(
    "line", ["", "ssh -p", "ssh -p x a", "ssh a hunter2", "sshpass -p hunter2 ssh a", "ssh root:hunter2@a", "ssh 'a"]
)
def test_a_bad_ssh_line_is_refused_without_being_repeated(line):
    with pytest.raises(UsageError) as raised:
        parse_ssh_line(line)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (r"ssh -i C:\Users\me\key root@a", "Windows path"),
        ("ssh -o StrictHostKeyChecking=yes root@a", "put it in ~/.ssh/config"),
        ("ssh -P 2222 root@a", "takes -p"),
        ("ssh -p 1 root@a:2", "different ports"),
        ("ssh root@a 密码：hunter2", "holds a password"),
    ],
)
def test_an_ssh_line_that_would_be_misread_names_the_cause(line, said):
    with pytest.raises(UsageError, match=said):
        parse_ssh_line(line)

"""Reads the SSH command that a rental site shows."""

import getopt
import re
import shlex
import unicodedata
from typing import Any

from agent.errors import UsageError
from agent.hosts.profile import split_destination
from agent.hosts.refusals import TERMINAL_ONLY_ADDRESSES, terminal_only

# OpenSSH's options. Those that are not in _KEYS, such as port forwards, do not matter here.
_OPTIONS = "46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
_KEYS = {"-p": "port", "-l": "user", "-i": "key", "-J": "jump"}
_SETTINGS = {"port": "port", "user": "user", "identityfile": "key", "proxyjump": "jump"}
_PLAIN = str.maketrans("“”‘’。", "\"\"''.", "\u200b\ufeff")


def parse_ssh_line(line: str) -> dict[str, Any]:
    """Profile keys for `ssh -p 2222 root@box` and its variants. Errors never repeat the line."""
    try:
        keys = _parse(line)
    except (ValueError, getopt.GetoptError) as error:
        hint = "Paste only the command, in quotes: gpu-experiment host add NAME 'ssh -p 2222 root@box'"
        raise UsageError("ssh_line", f"The SSH line cannot be read: {error}.", hint) from error
    if keys["address"].lower() in TERMINAL_ONLY_ADDRESSES:
        proxy = terminal_only(keys["address"])
        raise UsageError(proxy.kind, proxy.message, proxy.hint)
    return keys


def _parse(line: str) -> dict[str, Any]:
    # Web pages and Chinese keyboards supply full-width letters, hard spaces and long dashes.
    line = re.sub(r"(?<=\s)[–—−]", "-", unicodedata.normalize("NFKC", line)).translate(_PLAIN).lstrip("$ ")
    if re.search(r"(?i)^sshpass\s|\s(密码|password\b|pass(wd)?\s*:)", line):
        raise ValueError("it holds a password, which is asked for separately")
    if re.search(r"""(\s|=|-i)["']?([A-Za-z]:[\\/]|[~.]\\|%\w+%)""", line):
        raise ValueError("it has a Windows path; use forward slashes, and under WSL /mnt/c/ for C:\\")
    words = shlex.split(re.sub(r"\\\r?\n", " ", line))
    if len(words) == 1 and words[0].startswith("ssh "):  # The shell left its curly quotes on.
        words = shlex.split(words[0])
    is_command = words and words[0].lower() in ("ssh", "ssh.exe")
    options, rest = getopt.gnu_getopt(words[1:] if is_command else words, _OPTIONS)
    if len(rest) != 1:
        raise ValueError("it must name exactly one destination")
    values: dict[str, Any] = {}
    if any(flag == "-P" and value.isdecimal() for flag, value in options):
        raise ValueError("-P is the port of scp and PuTTY, and ssh takes -p")
    for flag, value in options:
        name, _, setting = re.sub(r"\s*[= ]\s*", "=", value, count=1).partition("=")
        if flag in _KEYS:
            values[_KEYS[flag]] = value
        elif flag == "-o" and name.lower() in _SETTINGS:
            values[_SETTINGS[name.lower()]] = setting
        elif flag == "-F" or (flag == "-o" and name.lower() in ("proxycommand", "hostname")):
            raise ValueError("-F, ProxyCommand and HostName belong in ~/.ssh/config; then give the alias")
        elif flag == "-o" and (name.lower(), setting.lower()) == ("stricthostkeychecking", "yes"):
            raise ValueError("a profile cannot keep StrictHostKeyChecking=yes; put it in ~/.ssh/config")
    if "port" in values:
        if not values["port"].isdecimal():
            raise ValueError("the port is not a number")
        values["port"] = int(values["port"])
    destination = split_destination(rest[0])
    if "port" in destination and destination["port"] != values.get("port", destination["port"]):
        raise ValueError("it names two different ports")
    return destination | values

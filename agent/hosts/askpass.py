"""Brings the questions of the system's ssh to this process, which answers them as it does for asyncssh."""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from agent.errors import HostError, LabError
from agent.hosts.answers import Answers
from agent.hosts.refusals import locked_key, no_accepted_key, wrong_password

# Answers go through a pipe: a master would show a variable to `ps e` for hours.
# With no answer it ends its ssh, which would otherwise try an empty password.
_SCRIPT = r"""#!/bin/sh
[ "$SSH_ASKPASS_PROMPT" != none ] || { printf '%s\n' "$1" >/dev/tty; exit; }
exec 3<"$0.answers"
printf '%s %s\0' "$PPID" "$1" >"$0.questions"
IFS= read -r answer <&3 || exit 1
case $answer in
=*) printf '%s\n' "${answer#=}" ;;
*) kill "$PPID"; exit 1 ;;
esac
"""


class Askpass:
    """`host` answers the host's questions. Any other ssh on the way gets its own from `for_proxy`, given its prompt."""

    def __init__(self, folder: Path, host: Answers, for_proxy: Callable[[str], Answers] | None) -> None:
        self.program, self._host, self._for_proxy = folder / "askpass", host, for_proxy
        self.proxies: dict[str, Answers] = {}
        # Why a question had no answer: an error, or a server for which no password is left.
        self.problem: LabError | None = None
        self.without_password: Answers | None = None
        self._locked: str | None = None

    def __enter__(self) -> Self:
        self.program.write_text(_SCRIPT)
        self.program.chmod(0o700)
        self._questions, self._answers = self._fifo("questions"), self._fifo("answers")
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._questions)
        os.close(self._answers)

    def _fifo(self, name: str) -> int:
        os.mkfifo(f"{self.program}.{name}", 0o600)
        return os.open(f"{self.program}.{name}", os.O_RDWR | os.O_NONBLOCK)

    async def serve(self, ssh: asyncio.subprocess.Process) -> None:
        """Until `ssh` exits."""
        loop, woken, heard = asyncio.get_running_loop(), asyncio.Event(), b""
        exited = asyncio.ensure_future(ssh.wait())
        exited.add_done_callback(lambda _: woken.set())
        loop.add_reader(self._questions, woken.set)
        try:
            while await woken.wait() and not exited.done():
                woken.clear()
                with suppress(BlockingIOError):
                    heard += os.read(self._questions, 2**16)
                if heard.endswith(b"\0"):
                    pid, _, prompt = heard[:-1].decode(errors="replace").partition(" ")
                    answers = self._host
                    # By process, not by wording: a jump host can word its question as it likes.
                    if self._for_proxy and pid != str(ssh.pid):
                        answers = self.proxies.setdefault(pid, self._for_proxy(prompt))
                    answer = await self._answer(answers, prompt.strip())
                    os.write(self._answers, b"\n" if answer is None else f"={answer}\n".encode())
                    heard = b""
        finally:
            loop.remove_reader(self._questions)
            exited.cancel()

    async def _answer(self, answers: Answers, prompt: str) -> str | None:
        if key := re.fullmatch(r"Enter passphrase for key '(.*)':", prompt):
            self._locked = key[1]
            return answers.passphrase(key[1]) or ""  # With none, ssh goes on to its next key.
        question = re.sub(r"^\(\S+@\S+\) |^\S+@\S+'s (?=password:$)", "", prompt)
        echo = "(yes/no" in prompt
        try:
            if prompt.startswith("Enter PIN") or not answers.wants_password(question, echo):
                return answers.second_factor(question, echo)
            password = await answers.password(question)
            if password is None:
                self.without_password = answers
            return password
        except LabError as error:
            self.problem = error
            return None

    def refusal(self, answers: Answers, detail: str = "") -> HostError:
        """Why a server has refused the login. What was typed for it is forgotten."""
        if self._locked:
            answers.forget(self._locked)
        if answers.sent_password:
            answers.forget(answers.profile.endpoint)
            return wrong_password(answers.profile)
        return locked_key(self._locked) if self._locked else no_accepted_key(answers.profile, detail)

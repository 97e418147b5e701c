"""Failures that name their cause and the next step. A script that crashes is a result, not one of these."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

# Every error's kind. They are public, and mypy checks each use against this list.
ErrorKind = Literal[
    # What was typed, or a file that the user wrote.
    "usage", "arguments", "parameter", "best", "name", "exists", "script", "syntax", "draft", "data", "secret",
    "settings", "toml", "profile", "ssh_line", "conda", "slurm", "gpu_type", "docker_context", "template",
    "workspace", "platform", "listen", "too_large", "environment", "patch", "baseline",
    # A name that matches nothing, or several things.
    "unknown_experiment", "unknown_group", "unknown_host", "unknown_run", "unknown_side", "unknown_sweep",
    "unknown_tool", "ambiguous_experiment", "ambiguous_host", "ambiguous_run", "not_found", "unknown_optimization",
    # A run or study in the wrong state for the request.
    "not_ended", "not_started", "not_resumable", "not_retracted", "no_findings", "batch_running", "sweep_running",
    "comparison_running", "verifying", "interrupted", "optimization_running",
    # A stored or analysed file.
    "damaged", "damaged_marker", "encoding", "newer_format", "no_runs", "no_file", "empty", "cut_off", "foreign",
    "wrong_form", "changed",
    # A disk, here or on the host.
    "disk_full", "read_only", "storage", "locked", "locks",
    # Reaching a host.
    "offline", "no_ssh", "link_lost", "session", "stuck", "slow", "moved", "login", "password", "algorithms",
    "terminal_only", "host_key_unknown", "host_key_changed", "host_key_revoked", "docker", "docker_permission",
    "docker_tls", "no_image", "no_gpu_runtime",
    # Starting work on a host.
    "shell", "setup", "python", "protocol", "worker", "supervisor", "raced", "absent", "broken", "busy", "no_nvcc",
    "no_slurm", "scheduler", "rejected",
    # A model and its API.
    "not_allowed", "not_asked", "over_cap", "ungrounded", "api_key", "forbidden", "billing", "base_url", "model",
    "rate_limit", "too_long", "max_tokens", "max_turns", "no_reply", "refusal",
]  # fmt: skip
# Following a run in the background retries after these. Any other, above all a refused login, waits for the user.
TRANSIENT_KINDS = frozenset({"offline", "no_ssh", "link_lost", "session", "stuck", "locked"})


class LabError(Exception):
    """`kind` is for programs; `message` says what failed and `hint` what to do next."""

    exit_status = 2

    def __init__(self, kind: ErrorKind, message: str, hint: str) -> None:
        super().__init__(kind, message, hint)
        self.kind, self.message, self.advice = kind, message, hint
        self.resume_hint = ""  # How to continue the work that failed. The outermost caller knows that best.
        # What is known in spite of the failure: the run, or the host's report.
        self.context: dict[str, Any] = {}

    @property
    def hint(self) -> str:
        return f"{self.advice.rstrip('.')}. {self.resume_hint}" if self.resume_hint else self.advice

    def __str__(self) -> str:
        return f"{self.message} {self.hint}"

    def as_json(self) -> dict[str, Any]:
        return {**self.context, "error": {"kind": self.kind, "message": self.message, "hint": self.hint}}


class UsageError(LabError):
    """A wrong command, profile or input file."""


class HostError(LabError):
    """The host, or this machine's disk, cannot be used now."""

    exit_status = 3


class LinkLost(HostError):
    """The connection ended in mid-call, so the call's outcome is unknown."""


def suggest(word: str, known: Iterable[str]) -> str:
    """ "Did you mean …? " with its trailing space, or nothing."""
    by_lower = {name.lower(): name for name in known}
    word = word.lower()
    near = difflib.get_close_matches(word, by_lower, n=1) or [name for name in by_lower if word and word in name]
    return f"Did you mean {by_lower[near[0]]!r}? " if near else ""


@contextmanager
def storage_errors() -> Iterator[None]:
    """Name a failure of this machine's disk for what it is."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        again = "then run the command again. Earlier notes and runs are whole."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise HostError("disk_full", f"This machine's disk is full{where}.", f"Free some space, {again}") from error
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            message = f"A file on this machine is read-only or not accessible{where}."
            raise HostError("read_only", message, f"Fix its permissions, {again}") from error
        message = f"A file on this machine cannot be used: {error.strerror or error}{where}."
        raise HostError("storage", message, f"Fix that, {again}") from error

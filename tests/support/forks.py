"""Starts Python programs by forking a server that has already imported their libraries, which saves most of their time.

A program gets its own arguments, folder, environment, standard streams and session, and ends as any process does.
Usage: forks.py FOLDER PYTHON_ARGUMENT...
"""

import atexit
import contextlib
import gc
import inspect
import json
import os
import runpy
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading

# The interpreter, the C library or a preloaded module reads these once, so a fork would not see a change in them.
READ_AT_START = ("PYTHON", "LC_", "LANG", "TZ", "LD_", "MALLOC_", "OMP_", "OPENBLAS_", "MPL", "MATPLOTLIB")


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START)}


class ForkServer:
    """Runs `python *preload` at its first use. It ends when it is closed, or when this process ends."""

    def __init__(self, preload, env):
        self._preload, self._env = preload, dict(env)
        self._process, self._starting = None, threading.Lock()

    def suits(self, env):
        """Whether a fork would behave as a new interpreter with this environment does."""
        return sys.platform == "linux" and _read_at_start(env) == _read_at_start(self._env)

    @property
    def address(self):
        with self._starting:
            if self._process is None:
                self._start()
        return f"{self._folder}/socket"

    def _start(self):
        self._folder = tempfile.mkdtemp(prefix="forks-")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-P", __file__, self._folder, *self._preload]
        env = self._env | {"HOME": self._folder}
        process = subprocess.Popen(command, cwd=self._folder, env=env, start_new_session=True, **pipes)
        assert process.stdout.readline() == b"ready\n", process.communicate()[1].decode()
        self._process = process

    def close(self):
        if self._process:
            self._process.stdin.close()
            self._process.wait()


class Fork(subprocess.Popen):
    """A `Popen` of `python FILE`, `python -m MODULE` or `python -c CODE`."""

    OPTIONS = frozenset({"cwd", "env", "stdin", "stdout", "stderr", "text", "start_new_session"})

    def __init__(self, address, command, **options):
        assert options.keys() <= self.OPTIONS
        self._address = address
        super().__init__([str(word) for word in command], **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        ends = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        streams = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        env = os.environ if given["env"] is None else given["env"]
        request = {
            "words": self.args[1:],
            "cwd": os.path.abspath(given["cwd"] or "."),
            "env": {name: os.fspath(value) for name, value in env.items()},
        }
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.connect(self._address)
        descriptors = [number if stream == -1 else stream for number, stream in enumerate(streams)]
        with tempfile.TemporaryFile("w+") as file:  # A request may be longer than a packet.
            json.dump(request, file)
            file.seek(0)
            socket.send_fds(self._link, [b"start"], [file.fileno(), *descriptors])
        self._close_pipe_fds(*ends)
        self.pid = int(self._link.recv(32))

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            ended = select.poll()
            ended.register(self._link, select.POLLIN)
            if not ended.poll(None if timeout is None else 1000 * max(timeout, 0)):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = int(self._link.recv(32, socket.MSG_PEEK))  # Another thread may be waiting too.
        return self.returncode

    def __del__(self):
        if hasattr(self, "_link"):
            self._link.close()


def _reap():
    """Ignoring SIGCHLD would do too, but `time make test` would then leave out the programs' CPU time."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve(folder):
    """Returns only in a new process, with its link to the caller."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen(64)
        print("ready", flush=True)
        while 0 not in select.select([0, listener], [], [])[0]:
            link, _ = listener.accept()
            if os.fork() == 0:
                return link
            link.close()
            _reap()
    _reap()
    shutil.rmtree(folder)
    os._exit(0)


def _report_end(link, pid):
    """Only a parent can learn how a process ended, so one stays behind to tell the caller."""
    try:
        link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _become_program(link):
    """Takes on the process that the caller describes, and returns its arguments."""
    _, (file, *streams), _, _ = socket.recv_fds(link, 32, 4)
    with open(file) as text:
        request = json.load(text)
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    link.send(b"%d" % os.getpid())
    link.close()
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    if "PYTHONPATH" in os.environ:
        sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    tempfile.tempdir = None
    sys.stdout.reconfigure(line_buffering=sys.stdout.isatty() and not sys.stdout.write_through)
    return request["words"]


def _run(words):
    if words[0] == "-u":
        sys.stdout.reconfigure(line_buffering=True)
        words = words[1:]
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.path.insert(0, "")
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv = words
        sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
        runpy.run_path(words[0], run_name="__main__")


def _exit_quickly(status):
    """Ends as Python does, but without freeing every preloaded module, which takes longer than a short command."""
    threading._shutdown()
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError, ValueError):  # Python's own exit reports a stream that cannot be flushed.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def _main(folder, *preload):
    gc.disable()
    _run(list(preload))
    del sys.path[0]
    gc.freeze()  # Or each fork's collector would copy every page.
    gc.enable()
    link = _serve(folder)
    if pid := os.fork():
        _report_end(link, pid)
    try:
        _run(_become_program(link))
    except SystemExit as ended:
        if not isinstance(ended.code, int):
            raise
        _exit_quickly(ended.code)


if __name__ == "__main__":
    _main(*sys.argv[1:])

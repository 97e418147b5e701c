"""A host that lies: the real worker, in which a test has replaced some operations with its own."""

import sys
import textwrap

from agent.worker.protocol import END

# Stands in for the host's Python. The worker reads its first request only once `serve` is loaded.
_PYTHON = """#!{python} -S
import os, sys
read = os.read

def read_and_lie(*arguments):
    for name, module in list(sys.modules.items()):
        if name.endswith(".serve"):
            os.read, lies = read, {{"honest": {{op: module.load(op) for op in module.OPERATIONS}}}}
            exec({lies!r}, lies)
            module.load = lambda op: lies.get(op) or lies["honest"][op]
    return read(*arguments)

os.read = read_and_lie
*_, program = sys.argv
sys.argv[:] = ["-c"]
exec(program)
"""
_HELPERS = f"""
import itertools, json, os, struct

def raw(call, header):
    data = memoryview(struct.pack(">II", len(header), 0) + header + {END!r})
    with call._send.__self__.writing:
        while data:
            data = data[os.write(4, data):]
"""


def lie(user, lies):
    """`lies` defines functions named like the operations that they replace. The real ones are in `honest`."""
    python = user.shared / "liar"
    python.write_text(_PYTHON.format(python=sys.executable, lies=_HELPERS + textwrap.dedent(lies)))
    python.chmod(0o755)
    user.profile("local", python=str(python))


def capped(user, mib):
    """From now on the user's commands, and the local host, have only this much address space."""
    user.env |= {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}  # Each reserves far more than it uses.
    user.program = ["sh", "-c", f'ulimit -v {mib * 1024}; exec "$@"', "sh", *user.program]

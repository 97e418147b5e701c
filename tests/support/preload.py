"""Loads the product once, in the server from which the tests' commands are forked."""

import contextlib
import importlib
from pathlib import Path

from pydantic import BaseModel

import agent

LIBRARIES = ("asyncssh", "docker", "jinja2.sandbox", "matplotlib.backends.backend_agg", "matplotlib.figure")
# Few tests use chat and the servers, whose libraries take seconds to import.
LEFT_OUT = ("agent.__main__", "agent.interfaces.chat", "agent.interfaces.mcp", "agent.workflows.model.client")


def product_modules():
    package = Path(agent.__file__).parent
    for path in sorted(package.rglob("*.py")):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        if not name.startswith(LEFT_OUT):
            yield name


def build_validators(model):
    """Pydantic would otherwise build each at its first use, in every fork."""
    for subclass in model.__subclasses__():
        if subclass.__module__.startswith("agent."):
            subclass.model_rebuild(raise_errors=False)
        build_validators(subclass)


for module in (*product_modules(), *LIBRARIES):
    with contextlib.suppress(Exception):  # The command that needs a broken module will report it.
        importlib.import_module(module)
build_validators(BaseModel)

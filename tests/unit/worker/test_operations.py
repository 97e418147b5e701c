"""The worker's operations, which load only when they are called."""

from agent.worker import serve
from agent.worker.inventory import parse_modules


def test_every_operation_names_a_function():
    assert [operation for operation in serve.OPERATIONS if not callable(serve.load(operation))] == []


def test_module_listings_lose_their_headings_and_marks():
    listed = "/opt/modules:\ncuda/\ncuda/12.0(default)\ngcc/11 <L>\n\nbash: module: not found"

    assert parse_modules(listed) == ["cuda/12.0", "gcc/11"]

"""How a finding or a table's cell is written, in notes and at the terminal."""

from agent.core.messages import marked
from agent.core.run import Agreement, Finding
from agent.results.records import Cell
from gpuexp.units import digits, quantity, scale_for


def figure(item: Finding | Cell, lang: str = "en") -> str:
    """Format the value, with its mark if it is host-bound."""
    value = item.value
    if value is None or isinstance(value, bool | str):
        return {None: "–", True: "✓", False: ""}.get(value, str(value))  # type: ignore[arg-type]
    return marked(quantity(value, item.unit), item.host_bound, lang)


def both_figures(one: Agreement, lang: str = "en") -> list[str]:
    """Format the stored value and the rerun's."""
    sides = (one.stored, one.stored_host_bound), (one.rerun, one.rerun_host_bound)
    return [figure(Cell(value=value, unit=one.unit, host_bound=bound), lang) for value, bound in sides]


def spread(item: Finding | Cell) -> str:
    """Format the quartiles, in the unit in which `figure` writes the value."""
    if item.low is None or item.high is None or not isinstance(item.value, int | float):
        return ""
    divisor, _ = scale_for(item.value, item.unit)
    return ("–" if item.low >= 0 else " … ").join(digits(edge / divisor) for edge in (item.low, item.high))


def doubt(item: Finding | Cell) -> str:
    """Return "unclear" for a ratio whose quartiles span 1, "noisy" or "very noisy" for a wide spread, or ""."""
    if item.low is None or item.high is None or not isinstance(item.value, int | float):
        return ""
    if item.unit == "x" and item.low <= 1 <= item.high:
        return "unclear"
    width = item.high - item.low
    return "very noisy" if width > 0.25 * abs(item.value) else "noisy" if width > 0.1 * abs(item.value) else ""

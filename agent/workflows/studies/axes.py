"""What the plots of studies share."""

from typing import Any


def set_log_scale(axes: Any, which: str) -> None:
    """Call it after setting limits. matplotlib's own labels are in maths notation, which our figures do not parse."""
    from matplotlib.ticker import LogLocator

    getattr(axes, f"set_{which}scale")("log")
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=6))
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_minor_formatter(lambda value, _: "")

"""What the plots of studies share."""

from typing import Any


def set_log_scale(axes: Any, which: str) -> None:
    """`which` is x or y. matplotlib's own labels are in its maths notation, which our figures do not parse."""
    from matplotlib.ticker import LogLocator

    getattr(axes, f"set_{which}scale")("log")
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_data_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=6))
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_minor_formatter(lambda value, _: "")

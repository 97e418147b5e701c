"""Sets up matplotlib figures and turns them into PNG images. matplotlib is imported only when one is drawn."""

import io
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHINESE_FONTS = ("Noto Sans CJK", "Source Han Sans", "PingFang", "YaHei", "Heiti", "SimHei", "WenQuanYi")
_drawing = threading.Lock()  # matplotlib's settings are global.


@contextmanager
def figure(width: float, height: float, font: str = "DejaVu Sans") -> Iterator["Figure"]:
    """Yield an empty figure, sized in inches. Call `png` inside the block, while its settings apply.

    Text is drawn in `font`, and in an installed Chinese font where that lacks a character. A `$` is not read as maths.
    """
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import get_font_names

    installed = sorted(get_font_names(), key=lambda name: ("SC" not in name, name))  # Simplified Chinese first.
    chinese = [name for family in _CHINESE_FONTS for name in installed if family in name]
    style: Any = {"font.family": [font, *chinese], "text.parse_math": False}
    with _drawing, matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):  # A glyph may be missing.
        yield Figure(figsize=(width, height), dpi=120)


def png(drawn: "Figure") -> bytes:
    image = io.BytesIO()
    drawn.savefig(image, format="png")
    return image.getvalue()

"""Turns drawing code into inline SVG, in the one style of all pages."""

import io
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "paceline",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa4ae",
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}


class Chart(NamedTuple):
    svg: str
    caption: str


def render(draw: Callable[..., None], *, height: float = 3.0, width: float = 4.8, panels: int = 1) -> str:
    """Call `draw` with each panel's axes, and return the figure as SVG, with one legend for all panels."""
    # "default" sets the user's matplotlibrc aside.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, in fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(figsize=(width, height), layout="constrained")
        draw(*figure.subplots(panels, sharex=True, squeeze=False)[:, 0])
        marks = {
            name: mark for axes in figure.axes for mark, name in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(marks.values(), marks, loc="outside upper right", ncols=4, handlelength=1.6, columnspacing=1.2)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    # Every figure numbers its groups from 1, and ids must be unique within a page.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])

"""The style of all charts, and their output: inside a page, or as files for a paper."""

import contextlib
import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from .typeset import printable

FORMATS = ("pdf", "svg", "png")
COLUMN, PAGE = 3.25, 6.75  # Inches, as in most two-column papers.

# Six of Okabe and Ito's colours, which stay apart for the colour-blind, and two dark ones.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#4b2991", "#7f5a2a")
_Dash = Literal["solid", "dashed", "dotted"]
_DASHES: tuple[_Dash, ...] = ("solid", "dashed", "dotted")
_STYLE: Any = {
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 8,
    "font.size": 8,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "pdf.fonttype": 42,  # Many venues refuse Type 3 fonts.
    "text.parse_math": False,  # A dollar sign in a name is not mathematics.
}
_NO_DATE: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


class Chart(NamedTuple):
    """A chart holds the functions that draw a figure and that list its numbers."""

    name: str  # The stem of its file.
    title: str
    draw: Callable[[], Figure]  # A submission's artists have the id "rank" and its rank.
    numbers: Callable[[], list[dict[str, Any]]] = list  # What it plots, as rows.


def style_of(rank: int) -> tuple[str, _Dash]:
    """Returns a rank's colour and dash pattern, by names that matplotlib and CSS both know."""
    turn, colour = divmod(rank, len(_COLOURS))
    return _COLOURS[colour], _DASHES[turn % len(_DASHES)]


def shortened(text: str, length: int) -> str:
    """Returns a text cut to a length in its middle, since names tend to differ at their ends."""
    text = printable(text)
    head = length // 3
    return text if len(text) <= length else f"{text[:head]}…{text[head + 1 - length :]}"


def wrapped(text: str, width: int) -> str:
    """Returns a text shortened and wrapped to about two lines of this width."""
    return textwrap.fill(shortened(text, 2 * width), width)


def lacks_glyphs(text: str) -> bool:
    """Returns whether the charts' font lacks any character of a text."""
    with _styled():
        known = get_font(findfont(FontProperties())).get_charmap()
    return any(ord(character) not in known for character in printable(text))


@contextlib.contextmanager
def _styled(**settings: Any) -> Iterator[None]:
    """Applies our style and ignores the user's matplotlibrc, whose TeX could run names as code."""
    with matplotlib.style.context(["default", _STYLE | settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def inline(chart: Chart) -> str:
    """Returns a chart as an SVG element, without the title and legend that the page supplies."""
    text = io.StringIO()
    with _styled(**{"svg.fonttype": "none"}):
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        chart.draw().savefig(text, format="svg", dpi=150, metadata=metadata)
    svg = text.getvalue()
    # A page holds many charts: an id may stand only once, and global styles are the page's.
    svg = re.sub(r'<g id="(rank\d+)"', r'<g class="curve \1"', svg[svg.index("<svg") :])
    return re.sub(r'(?<=<g) id="[^"]*"|<style.*?</style>', "", svg, flags=re.DOTALL)


def finished(chart: Chart, names: Sequence[str]) -> Figure:
    """Draws a chart with its title and a legend. `names` are in the order of their ranks."""
    with _styled():
        figure = chart.draw()
        if chart.title:
            figure.axes[0].set_title(wrapped(chart.title, round(13 * figure.get_figwidth())))
        _add_legend(figure, names)
    return figure


def standalone(chart: Chart, names: Sequence[str], formats: Sequence[str]) -> dict[str, bytes]:
    """Returns the content of a chart's file in each format."""
    files = {}
    figure = finished(chart, names)
    with _styled(**{"svg.hashsalt": chart.name}):
        for kind in formats:
            content = io.BytesIO()
            figure.savefig(content, format=kind, dpi=300, metadata=_NO_DATE[kind])
            files[kind] = content.getvalue()
    return files


def _add_legend(figure: Figure, names: Sequence[str]) -> None:
    """Adds a legend below the chart in as many columns as fit, and grows the figure for it."""
    drawn = {artist.get_gid() for axes in figure.axes for artist in axes.get_children()}
    entries: dict[Artist, str] = {}
    for rank, name in enumerate(names):
        if f"rank{rank}" in drawn:
            colour, dash = style_of(rank)
            line = Line2D([], [], color=colour, linestyle=dash)
            entries[line] = wrapped(name, round(11 * figure.get_figwidth()))
    if not entries:
        return
    marks = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    entries |= {handle: label for label, handle in marks.items()}

    def legend_of(columns: int) -> Legend:
        legend = figure.legend(
            list(entries),
            ["."] * len(entries),  # Matplotlib may drop a label that starts with an underscore.
            loc="outside lower center",
            ncols=columns,
            columnspacing=1.2,
        )
        for text, label in zip(legend.get_texts(), entries.values(), strict=True):
            text.set_text(label)
        return legend

    for columns in range(min(len(entries), 5), 0, -1):
        box = (legend := legend_of(columns)).get_window_extent()
        if columns == 1 or box.width < 0.97 * figure.bbox.width:
            break
        legend.remove()
    figure.set_figheight(figure.get_figheight() + box.height / figure.dpi)
    figure.set_figwidth(max(figure.get_figwidth(), box.width / figure.dpi + 0.1))

"""Renders a report as one self-contained HTML page. The template escapes all but the charts."""

from pathlib import Path

import jinja2
from markupsafe import Markup

from . import pictures, summary
from .gallery import Gallery
from .problems import by_kind


def render(gallery: Gallery) -> str:
    """Returns the page of a report."""
    scores, baseline, names = gallery.scores, gallery.baseline, gallery.names
    speedups = summary.speedup_table(scores, baseline, names) if baseline else None
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["svg"] = lambda chart: Markup(pictures.inline(chart))
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        gallery=gallery,
        title=gallery.logs.root.resolve().name,
        speedups=speedups,
        notes=summary.footnotes(speedups) if speedups else [],
        legend=[(name, *pictures.style_of(rank)) for rank, name in enumerate(gallery.legend)],
        problems=by_kind(scores.problems + gallery.logs.problems),
    )

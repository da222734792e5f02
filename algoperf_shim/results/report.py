"""Renders a report as one self-contained HTML page. The template escapes all but the charts."""

from markupsafe import Markup

from . import pictures, summary
from .gallery import Gallery
from .problems import by_kind
from .templates import template_environment


def render(gallery: Gallery) -> str:
    """Returns the page of a report."""
    scores = gallery.scores
    baseline = gallery.baseline
    names = gallery.names
    speedups = summary.speedup_table(scores, baseline, names) if baseline else None
    environment = template_environment()
    environment.filters["svg"] = lambda chart: Markup(pictures.inline(chart))
    return environment.get_template("report.html").render(
        gallery=gallery,
        title=f"AlgoPerf report: {gallery.logs.root.resolve().name}",
        speedups=speedups,
        notes=summary.footnotes(speedups) if speedups else [],
        legend=[(name, *pictures.style_of(rank)) for rank, name in enumerate(gallery.legend)],
        problems=by_kind(scores.problems + gallery.logs.problems),
    )

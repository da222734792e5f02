"""A race's figures: the loss by budget and by learning rate, and the speed-up by batch size."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from .charts import add_legend_marker, line_style, log_ticks
from .envelopes import Envelope, Standings, mean_with_margin
from .pictures import COLUMN, PAGE, Chart, shortened, wrapped
from .race_tables import label_of

Row = dict[str, Any]
_BOUND_MARKERS = {"": "o", ">": "^", "<": "v"}


class RaceChart(NamedTuple):
    """A chart of a race comes with its own legend and caption."""

    chart: Chart
    legend: list[str]  # The names of its lines, in the order of their colours.
    caption: str


def race_charts(standings: Standings) -> dict[str, RaceChart]:
    """Returns the charts by name. Those of a family have its name at their end."""
    charts = [_budget_chart(standings)]
    families = dict.fromkeys(envelope.family for envelope in standings.envelopes if envelope.family)
    suffixes: list[str] = []
    for family in families:
        suffix = re.sub(r"[^a-z0-9]+", "_", family.lower())[:60]  # It goes into a file's name.
        while suffix in suffixes:
            suffix += "_"
        suffixes.append(suffix)
        members = [envelope for envelope in standings.envelopes if envelope.family == family]
        charts += _learning_rate_charts(members, suffix=suffix)
        charts += _batch_size_charts(standings, members=members, suffix=suffix)
    return {found.chart.name: found for found in charts}


def _chart(name: str, *, draw: Callable[[list[Row]], Figure], rows: list[Row]) -> Chart:
    return Chart(name=name, title="", draw=functools.partial(draw, rows), numbers=rows.copy)


def _grouped(rows: Sequence[Row], key: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def _column(rows: Sequence[Row], key: str) -> np.ndarray:
    """Returns NaN for what can't be drawn."""
    values = np.array([row[key] for row in rows], float)
    return np.where(np.abs(values) < 1e100, values, np.nan)


def _panels(titles: Sequence[str], *, x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    """Returns a grid with logarithmic x axes, labelled along its left and lower edges."""
    count = len(titles)
    columns = 2 if count == 4 else min(count, 3) if count <= 9 else 4
    lines = math.ceil(count / columns)
    height = {1: 2.4, 2: 2.3, 3: 1.9, 4: 1.6}[columns]
    figure = Figure((COLUMN if count == 1 else PAGE, height * lines), layout="constrained")
    panels = []
    for index, title in enumerate(titles):
        axes = figure.add_subplot(lines, columns, index + 1, xscale="log")
        axes.set_title(_title(title, width=min(40, 84 // columns)))
        axes.set_xlabel(x_label if index >= count - columns else "")
        axes.set_ylabel(y_label if index % columns == 0 else "")
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.minorticks_off()
        axes.grid()
        panels.append(axes)
    return figure, panels


def _title(text: str, *, width: int) -> str:
    """Wraps a title onto a few lines. A long name is broken after an underscore."""
    up_to_a_break = rf".{{1,{width}}}(?:$|(?<=[_ ]))"
    lines = re.findall(rf"{up_to_a_break}|.{{{width}}}", shortened(text, 4 * width))
    return "\n".join(line.strip() for line in lines)


def _tick_at(axes: Axes, values: np.ndarray) -> None:
    """Puts ticks at the measured values, but for those too close to the one before to be read."""
    values = np.unique(values)
    least_ratio = (values[-1] / values[0]) ** 0.27
    ticks = [values[0]]
    for value in values[1:]:
        if value >= ticks[-1] * least_ratio:
            ticks.append(value)
    spell = ticker.EngFormatter(sep="")
    labels = [spell(float(f"{tick:.3g}")) if tick >= 10_000 else f"{tick:g}" for tick in ticks]
    axes.set_xticks(ticks, labels)
    axes.margins(x=0.08)


def _cross_out(axes: Axes, x: np.ndarray, *, rank: int, label: str) -> None:
    """Draws crosses on the upper edge, where they can't be read as values.

    Each line's crosses are a little lower than those before, so that none hides another.
    """
    if len(x):
        earlier = sum(
            line.get_marker() == "x" and line.get_gid() is not None for line in axes.lines
        )
        lowered = ScaledTranslation(0, -4 / 72 * earlier, axes.figure.dpi_scale_trans)
        edge = axes.get_xaxis_transform() + lowered
        style = line_style(rank, linestyle="none", marker="x", markersize=4, clip_on=False)
        axes.plot(x, np.ones(len(x)), transform=edge, **style)
        add_legend_marker(axes, label, marker="x", markersize=4)


def _budget_chart(standings: Standings) -> RaceChart:
    rows = []
    for envelope in standings.envelopes:
        for budget, losses in zip(envelope.budgets, envelope.values("losses").T, strict=True):
            mean, margin = mean_with_margin(losses)
            rows.append(
                {
                    "workload": envelope.workload,
                    "entry": envelope.entry,
                    "steps": budget.steps,
                    "examples": budget.examples,
                    "loss": mean,
                    "interval_low": mean - margin,
                    "interval_high": mean + margin,
                    "failed_runs": int(np.isnan(losses).sum()),
                }
            )
    draw = functools.partial(_draw_budgets, entries=standings.entries)
    return RaceChart(
        chart=_chart("loss_against_budget", draw=draw, rows=rows),
        legend=[label_of(standings.envelopes_of(entry)) for entry in standings.entries],
        caption="The final validation loss at each budget: the mean over the seeds, with its 95% "
        "interval. A speed-up is the horizontal distance between two curves.",
    )


def _draw_budgets(rows: list[Row], *, entries: Sequence[str]) -> Figure:
    by_workload = _grouped(rows, "workload")
    figure, panels = _panels(
        list(by_workload), x_label="training examples", y_label="final validation loss"
    )
    for axes, here in zip(panels, by_workload.values(), strict=True):
        for entry, own in _grouped(here, "entry").items():
            rank = entries.index(entry)
            x = _column(own, "examples")
            # The points are not moved apart, since a horizontal distance here is a speed-up.
            axes.plot(x, _column(own, "loss"), marker="o", markersize=2.5, **line_style(rank))
            low = _column(own, "interval_low")
            high = _column(own, "interval_high")
            axes.fill_between(
                x, low, high, color=line_style(rank)["color"], alpha=0.18, linewidth=0
            )
            failed = _column(own, "failed_runs") > 0
            _cross_out(axes, x[failed], rank=rank, label="a run diverged or crashed")
        _tick_at(axes, _column(here, "examples"))
        _leave_out_explosions(axes, losses=_column(here, "loss"))
    return figure


def _leave_out_explosions(axes: Axes, *, losses: np.ndarray) -> None:
    """Limits the y axis so that one huge loss, or its interval, does not flatten the rest."""
    losses = losses[~np.isnan(losses)]
    if not len(losses):
        return
    best = losses.min()
    typical = np.quantile(losses, 0.5, method="lower")
    worst = losses[losses <= typical + 10 * max(typical - best, abs(typical))].max()
    if span := worst - best:
        low, high = axes.get_ylim()
        if worst < losses.max():
            low = best - span / 10
        axes.set_ylim(max(low, best - span / 2), min(high, worst + span / 2))


def _learning_rate_charts(members: Sequence[Envelope], *, suffix: str) -> list[RaceChart]:
    """Returns the family's chart, if a tuned entry has sweeps on several of its workloads."""
    rows: list[Row] = []
    swept: dict[str, list[Envelope]] = {}
    for envelope in members:
        budgets = [budget for budget in envelope.budgets if budget.learning_rate_sweep]
        if envelope.mode != "tuned" or not budgets:
            continue
        swept.setdefault(envelope.entry, []).append(envelope)
        rows += [
            {
                "entry": envelope.entry,
                "workload": envelope.workload,
                "width": envelope.width,
                "batch_size": envelope.batch_size,
                "steps": budgets[-1].steps,
                "learning_rate": learning_rate,
                "loss": loss,
            }
            for learning_rate, loss in sorted(budgets[-1].learning_rate_sweep, key=lambda p: p[0])
            if learning_rate > 0
        ]
    if not rows or all(len(own) < 2 for own in swept.values()):
        return []
    sizes = {row["workload"]: (row["width"] or 0, row["batch_size"]) for row in rows}
    workloads = sorted(sizes, key=lambda workload: sizes[workload])
    legend = []
    for workload in workloads:
        width, batch_size = sizes[workload]
        size = f"width {width}, batch size {batch_size}" if width else f"batch size {batch_size}"
        is_ambiguous = list(sizes.values()).count(sizes[workload]) > 1
        legend.append(f"{workload} ({size})" if is_ambiguous else size)
    titles = {entry: label_of(own) for entry, own in swept.items()}
    draw = functools.partial(_draw_learning_rates, workloads=workloads, titles=titles)
    return [
        RaceChart(
            chart=_chart(f"loss_against_learning_rate_{suffix}", draw=draw, rows=rows),
            legend=legend,
            caption=f"The final validation loss on {members[0].family} against the learning rate, "
            "on the tuning seed, at the largest budget that has a sweep. If the stars stand above "
            "one another, the best learning rate transfers.",
        )
    ]


def _draw_learning_rates(
    rows: list[Row], *, workloads: Sequence[str], titles: dict[str, str]
) -> Figure:
    by_entry = _grouped(rows, "entry")
    figure, panels = _panels(
        [titles[entry] for entry in by_entry],
        x_label="learning rate",
        y_label="final validation loss",
    )
    for axes in panels[1:]:
        axes.sharey(panels[0])
    for axes, here in zip(panels, by_entry.values(), strict=True):
        for workload, own in _grouped(here, "workload").items():
            rank = workloads.index(workload)
            x = _column(own, "learning_rate")
            losses = _column(own, "loss")
            axes.plot(x, losses, marker="o", markersize=2.5, **line_style(rank))
            _cross_out(axes, x[np.isnan(losses)], rank=rank, label="diverged")
            if not np.isnan(losses).all():
                best = np.nanargmin(losses)
                axes.plot(x[best], losses[best], marker="*", markersize=7, **line_style(rank))
                add_legend_marker(axes, "best", marker="*", markersize=7)
        _tick_learning_rates(axes, _column(here, "learning_rate"))
    _leave_out_explosions(panels[0], losses=_column(rows, "loss"))
    return figure


def _tick_learning_rates(axes: Axes, learning_rates: np.ndarray) -> None:
    """Puts at most four ticks at round values, since their labels are long."""
    low = learning_rates.min() / 1.25
    high = learning_rates.max() * 1.25
    candidates = np.array(log_ticks(math.log10(high / low)).tick_values(low, high))
    ticks = candidates[(low <= candidates) & (candidates <= high)]
    ticks = ticks[:: len(ticks) // 5 + 1] if high / low > 6 else ticks[:: len(ticks) // 4 + 1]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(low, high)


def _batch_size_charts(
    standings: Standings, *, members: Sequence[Envelope], suffix: str
) -> list[RaceChart]:
    """Returns the family's chart, if one of its widths was raced at several batch sizes."""
    rows: list[Row] = [
        {
            "entry": envelope.entry,
            "workload": envelope.workload,
            "width": envelope.width,
            "batch_size": envelope.batch_size,
            "speedup": matchup.by_loss.ratio,
            "bound": matchup.by_loss.bound,
            "interval_low": matchup.by_loss.low,
            "interval_high": matchup.by_loss.high,
        }
        for envelope in sorted(members, key=lambda e: (e.width or 0, e.batch_size))
        if (matchup := standings.over_baseline(envelope.entry, envelope.workload))
    ]
    widths = {
        width
        for width, here in _grouped(rows, "width").items()
        if any(len(_grouped(own, "batch_size")) > 1 for own in _grouped(here, "entry").values())
    }
    if not widths:
        return []
    family = members[0].family
    draw = functools.partial(_draw_batch_sizes, entries=standings.entries, family=family)
    rows = [row for row in rows if row["width"] in widths]
    legend = []
    for entry in standings.entries:
        own = [envelope for envelope in members if envelope.entry == entry]
        legend.append(label_of(own) if own else entry)
    return [
        RaceChart(
            chart=_chart(f"speedup_against_batch_size_{suffix}", draw=draw, rows=rows),
            legend=legend,
            caption=f"The speed-up over {standings.baseline} on {family} at each batch size, with "
            "its 95% interval. A bar that reaches the edge is open at that end.",
        )
    ]


def _draw_batch_sizes(rows: list[Row], *, entries: Sequence[str], family: str) -> Figure:
    by_width = _grouped(rows, "width")
    figure, panels = _panels(
        [f"{family}, width {width}" if width else family for width in by_width],
        x_label="batch size",
        y_label=wrapped(f"speed-up over {entries[0]}", 30),
    )
    ends = [row[key] for row in rows for key in ("speedup", "interval_low", "interval_high")]
    ends = [1, *(end for end in ends if 0 < end < math.inf)]
    bottom = min(ends) / 1.08
    top = max(ends) * 1.08
    for axes, here in zip(panels, by_width.values(), strict=True):
        axes.axhline(1, **line_style(0))  # The baseline.
        for entry, own in _grouped(here, "entry").items():
            rank = entries.index(entry)
            colour = line_style(rank)["color"]
            x = _column(own, "batch_size") * 1.04 ** (rank - len(entries) / 2)  # Side by side.
            axes.plot(x, _column(own, "speedup"), **line_style(rank))
            for place, row in zip(x, own, strict=True):
                low, high = np.clip([row["interval_low"], row["interval_high"]], bottom, top)
                axes.vlines(place, low, high, color=colour, linewidth=0.8)
                marker = _BOUND_MARKERS[row["bound"]]
                size = 5 if row["bound"] else 2.5
                axes.plot(place, row["speedup"], color=colour, marker=marker, markersize=size)
                if row["bound"]:
                    label = "lower bound" if row["bound"] == ">" else "upper bound"
                    add_legend_marker(axes, label, marker=marker, markersize=size)
        axes.set(yscale="log", ylim=(bottom, top))
        axes.yaxis.set_major_locator(log_ticks(math.log10(top / bottom)))
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.minorticks_off()
        _tick_at(axes, _column(here, "batch_size"))
    return figure

"""The final results as rows of text."""

import math
from collections.abc import Sequence

from .finals import Final
from .marks import joined
from .typeset import Table


def finals_table(rows: Sequence[Final], baseline: str | None) -> Table:
    """Returns the final results as a table, with the differences if there is a baseline."""
    header = ["workload", "submission", "seeds", "tuning trials", "final loss", "deviation"]
    header += ["final metric", "steps to target"]
    if baseline:
        header += [f"metric against {baseline}", f"loss against {baseline}"]
    return Table([*header, "verdict"], [_cells(row, baseline) for row in rows])


def _cells(row: Final, baseline: str | None) -> list[str]:
    cells = [
        row.workload,
        row.submission,
        str(row.seeds),
        "-" if row.tuning_trials is None else str(row.tuning_trials),
        _with_interval(row.loss, row.low, row.high, form=".4g"),
        _number(row.deviation, form=".2g"),
        _number(row.metric, form=".4g"),
        _number(row.steps_to_target, form=",.0f"),
    ]
    if baseline:
        cells += [
            _with_interval(
                row.metric_difference, row.metric_difference_low, row.metric_difference_high
            ),
            _with_interval(row.difference, row.difference_low, row.difference_high),
        ]
    unpaired = "not paired by seed" if row.paired is False else ""
    incomplete = f"incomplete: {row.incomplete}" if row.incomplete else ""
    return [*cells, joined(row.verdict, unpaired, row.note, incomplete)]


def _number(value: float, form: str) -> str:
    return format(value, form) if math.isfinite(value) else "-"


def _with_interval(mean: float, low: float, high: float, form: str = "+.2g") -> str:
    interval = f" ({low:{form}} to {high:{form}})" if math.isfinite(low) else ""
    return _number(mean, form) + interval

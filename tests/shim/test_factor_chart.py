"""The figure of `sensitivity`."""

import itertools
import math
import warnings
from functools import partial

import pytest

from algoperf_shim.results.factor_chart import factor_chart, factor_legend
from algoperf_shim.results.pictures import Chart, finished

NAMES = ["tuned_nadamw", "my_optimizer_with_a_kronecker_preconditioner_and_a_weight_average"]
FACTORS = [0.0625, 0.125, 0.25, 0.5, 1, 2, 4, 8, 16]


def rows_for(workloads, factors):
    """The second optimizer has every mark, and on the first workload it diverges at last."""
    rows = []
    for index, (rank, name), factor in itertools.product(
        range(workloads), enumerate(NAMES), factors
    ):
        loss = 10.0 ** (1 - index) * (1 + math.log(factor) ** 2 / 20 + rank / 10)
        diverged = rank and not index and factor == factors[-1]
        rows.append(
            {
                "workload": f"librispeech_conformer_with_wide_attention_window_number_{index}",
                "optimizer": name,
                "factor": factor,
                "loss": math.inf if diverged else loss,
                "low": math.nan if diverged else 0.97 * loss,
                "high": math.nan if diverged else 1.03 * loss,
                "incomplete": "missing seeds: 1" if rank else "",
                "schedule_cut": bool(rank),
                "note": "tuned on other code" if rank else "",
            }
        )
    return rows


def figure_of(rows):
    draw = partial(factor_chart, rows, NAMES, "preconditioner_learning_rate_factor")
    return finished(Chart("sensitivity", "", draw), factor_legend(rows, NAMES))


@pytest.mark.parametrize(
    ("workloads", "factors"),
    [
        (1, FACTORS),
        (3, FACTORS[2:7]),
        pytest.param(7, FACTORS, marks=[pytest.mark.slow, pytest.mark.once]),
    ],
)
def test_no_label_is_cut_off_or_covers_another(workloads, factors):
    figure = figure_of(rows_for(workloads, factors))
    with warnings.catch_warnings(action="error"):
        figure.draw_without_rendering()
    parts = [part.get_tightbbox() for part in (*figure.axes, *figure.legends)]
    assert len(parts) == workloads + 1
    assert all(figure.bbox.contains(*corner) for box in parts for corner in box.corners())
    assert not any(a.overlaps(b) for a, b in itertools.combinations(parts, 2))
    for axes in figure.axes:
        ticks = [label.get_window_extent() for label in axes.get_xticklabels() if label.get_text()]
        assert len(ticks) >= 5 and not any(a.overlaps(b) for a, b in itertools.pairwise(ticks))


def test_the_legend_has_every_mark():
    legend = figure_of(rows_for(1, [1, 2])).legends[0]
    plain, marked, *others = (" ".join(text.get_text().split()) for text in legend.get_texts())
    assert plain == "tuned_nadamw" and marked.endswith("(incomplete; tuned on other code)")
    assert others == ["ended before its schedule", "diverged"]

import io
import json
import math
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim.results import pictures
from algoperf_shim.results.bands import Curve, band_of
from algoperf_shim.results.charts import profile_chart
from algoperf_shim.results.gallery import Gallery
from algoperf_shim.results.logs import read_logs
from algoperf_shim.results.scoring import TAUS, score

from ..support import read_csv
from .logs import write_curve, write_run

NAME = '=<script>alert("$x_[red]$")'
LAYERS = """\
global_step,loss,optimizer/trust,layer/Dense_10/w/grad_norm,layer/Dense_2/w/grad_norm,\
fault/update/Dense_2/w
0,2,-1,1,0,
10,1.5,1,2,30,
15,1.4,,,,15
20,1,2,3,nan,20
"""


def write_configuration(root, configuration, rows, *, name="a", **where):
    """`rows` are steps and accuracies on mnist, whose target is 0.97."""
    folder = write_curve(root, name, [(step, step / 10, value) for step, value in rows], **where)
    (folder / "hparams.json").write_text(json.dumps(configuration))
    return folder


def gallery_of(root):
    logs = read_logs(root)
    scores = score(logs, None, "steps")
    return Gallery(logs, scores, list(scores.ranking()), None)


def charts_of(root):
    return {chart.name: chart for chart in gallery_of(root).charts()}


def marks(axes, marker):
    return sorted(tuple(p) for n in axes.lines if n.get_marker() == marker for p in n.get_xydata())


@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=4, max_size=4), min_size=2, max_size=5))
def test_a_band_is_the_range_of_the_seeds_around_their_median(seeds):
    band = band_of([Curve([1, 2, 4, 8], values, False) for values in seeds])
    np.testing.assert_allclose(band.median, [[1, 2, 4, 8], np.median(seeds, axis=0)])
    np.testing.assert_allclose(band.area[1:], [np.min(seeds, axis=0), np.max(seeds, axis=0)])


@pytest.mark.parametrize(("reached", "last"), [(True, 3), (False, 5)])
def test_a_seed_that_ends_early_counts_as_the_worst_unless_it_arrived(reached, last):
    early = Curve([0, 10], [9, 1], reached)
    band = band_of([early, Curve([0, 20], [9, 3], False), Curve([0, 20, 30], [9, 5, 4], False)])
    np.testing.assert_equal(band.median, ([0, 10, 20], [9, 6, last]))
    np.testing.assert_equal(band.tails, [([20, 30], [5, 4])])


def test_seeds_that_end_moments_apart_do_not_bend_the_median():
    band = band_of([Curve([0, 50, 100 + i], [i, i, i], False) for i in range(3)])
    assert set(band.median[1]) == {1}


def test_a_long_band_keeps_a_spike_and_a_divergence_is_marked():
    steps, spiked = np.arange(5000), np.ones(5000)
    spiked[1234], spiked[4000:] = 50, math.nan
    band = band_of([Curve(steps, y, False) for y in (spiked, np.ones(5000), np.ones(5000))])
    assert band.area[2].max() == 50 and len(band.area[0]) < 200 and band.breaks == [(4000, 1)]


def test_lines_that_coincide_in_the_profile_all_show():
    """In the pixels, each of five equal profiles has its colour on both levels and on the rise."""
    profiles = [np.where(TAUS < 2.5, 0.5, 1)] * 5
    chart = pictures.Chart("profile", "", lambda: profile_chart(profiles, 2, "steps"))
    content = pictures.standalone(chart, [], ["png"])["png"]
    pixels = matplotlib.image.imread(io.BytesIO(content))[..., :3]
    height, width, _ = pixels.shape
    for cut in (pixels[:, width // 4], pixels[:, 3 * width // 4], pixels[height // 4]):
        for rank in range(5):
            colour = matplotlib.colors.to_rgb(pictures.style_of(rank)[0])
            assert (abs(cut - colour).max(axis=-1) < 0.02).sum() >= 2


def test_the_result_is_drawn_against_each_hyperparameter_that_differs(tmp_path):
    runs = {
        0.001: [(100, 0.5), (900, 0.9)],
        0.01: [(200, 0.98)],
        0.1: [(400, 0.97)],
        1: [(100, 0.3), (200, math.nan)],
    }
    for trial, (rate, rows) in enumerate(runs.items()):
        write_configuration(
            tmp_path, {"rate": rate, "fixed": 0 if trial else 0.0}, rows, trial=trial
        )
    for study, steps in ((1, 300), (2, 700)):
        write_configuration(tmp_path, {"rate": 0.01, "fixed": 0}, [(steps, 0.98)], study=study)
    charts = charts_of(tmp_path)
    assert [name for name in charts if "against" in name] == ["mnist-against-rate"]
    soon, near = charts["mnist-against-rate"].draw().axes
    assert near.get_xscale() == "log"
    assert (marks(soon, "*"), marks(soon, "o")) == ([(0.01, 300)], [(0.1, 400)])
    np.testing.assert_allclose(marks(near, "o"), [(0.001, 0.9), (0.1, 0.97)])
    assert marks(near, "x") == [(1, near.get_ylim()[0])]


def test_a_swept_batch_size_is_judged_by_examples(tmp_path):
    for trial, (size, steps) in enumerate([(32, 300), (128, 100)]):
        write_configuration(tmp_path, {"batch_size": size}, [(steps, 0.98)], trial=trial)
    (axes,) = charts_of(tmp_path)["mnist-against-batch_size"].draw().axes
    assert (marks(axes, "*"), marks(axes, "o")) == ([(32, 9600)], [(128, 12800)])


@pytest.mark.parametrize(
    "values",
    [
        [0, 1e-4, 0.1],
        [0.9, 0.99, 0.9999],
        [1e-300, 2, 1e300],
        ["$x^$", None, True, [1, 2], 3],
    ],
)
def test_any_values_of_a_hyperparameter_lie_apart_and_in_view(tmp_path, values):
    for trial, value in enumerate(values):
        write_configuration(tmp_path, {"key": value}, [(100 + trial, 0.98)], trial=trial)
    (axes,) = charts_of(tmp_path)["mnist-against-key"].draw().axes
    axes.autoscale_view()
    points = marks(axes, "*") + marks(axes, "o")
    places = (axes.transScale + axes.transLimits).transform(points)
    assert len(places) == len(values) and ((places > 0) & (places < 1)).all()
    assert np.diff(sorted(places[:, 0])).min() > 0.1


@pytest.mark.parametrize(
    "log",
    [LAYERS, LAYERS.replace("nan", ""), LAYERS.replace("layer", "Layer").replace("grad", "Grad")],
    ids=["ours", "official", "capitals"],
)
def test_the_map_of_layers_shows_each_value_and_the_fault(tmp_path, log):
    (write_configuration(tmp_path, {}, [(20, 0.5)]) / "measurements.csv").write_text(log)
    axes = charts_of(tmp_path)["mnist-layers-a-study_0-trial_1-grad_norm"].draw().axes[0]
    rows = {label.get_text(): label.get_position()[1] for label in axes.get_yticklabels()}
    assert rows == {"Dense_2/w": 0, "Dense_10/w": 1}
    plain, zero, not_finite = (mesh.get_array() for mesh in axes.collections)
    assert plain.tolist() == [[None, 30, None], [1, 2, 3]]
    assert [np.argwhere(~cells.mask).tolist() for cells in (zero, not_finite)] == [
        [[0, 0]],
        [[0, 2]],
    ]
    assert marks(axes, "D") == [(15, 0), (20, 0)]
    assert gallery_of(tmp_path).tables["mnist-faults"].rows == [
        ["a", "0", "1", "Dense_2/w", "update", "15", "20", "2"]
    ]


def test_names_that_differ_only_in_signs_get_files_of_their_own(tmp_path):
    for trial in range(2):
        configuration = dict.fromkeys(("a/../b", "A b", "a_b"), trial)
        write_configuration(tmp_path, configuration, [(100, 0.98)], trial=trial)
    names = [name for name in charts_of(tmp_path) if "against" in name]
    assert len(names) == 3 and all(re.fullmatch(r"[a-z0-9_-]+", name) for name in names)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_is_self_contained_and_names_stay_text(shim, tmp_path):
    folder = write_configuration(tmp_path, {"<img src=x>": "<b>"}, [(20, 0.5)], name=NAME)
    (folder / "measurements.csv").write_text(LAYERS.replace("Dense_10", "<b>$^$"))
    write_configuration(tmp_path, {}, [(20, 0.98)])
    shim("report", ".", "--baseline=a")
    page = Page(Path("report.html").read_text(encoding="utf-8"))
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert all(link.startswith(("#", "data:image/png")) for link in page.links)
    assert page.tags.count("svg") == 5  # The profile, validation, the loss, trust and the layers.
    texts = {NAME, '<img src=x>="<b>"', "<b>$^$/w", "optimizer/trust", "target missed"}
    assert texts <= set(page.texts)

    printed = shim("score", ".", "--output_dir=out")
    assert NAME in printed and "report.html" not in printed
    assert f"'{NAME}" in [row["submission"] for row in read_csv("out/scores.csv")]


def test_charts_and_tables_are_saved_for_a_paper(shim, tmp_path):
    for name, steps in (("_x$^$", 100), ("b", 200), ("hidden", 50)):
        write_configuration(tmp_path, {}, [(steps, 0.98)], name=name)
    flags = ("--show=_x$^$,b", "--output_dir=out", "--formats=pdf,svg,png,tex,md")
    shim("report", ".", "--baseline=b", "--profile_image=profile.pdf", *flags)
    charts = ("profile", "validation", "mnist-validation")
    tables = ("scores", "seeds", "speedups", "mnist-trials")
    assert {path.name for path in Path("out").iterdir()} == {
        *(f"{name}.{kind}" for name in charts for kind in ("pdf", "svg", "png")),
        *(f"{name}.{kind}" for name in tables for kind in ("tex", "md")),
    }
    pdf = Path("out/profile.pdf").read_bytes()
    assert pdf == Path("profile.pdf").read_bytes() and b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert matplotlib.image.imread("out/mnist-validation.png").shape[1] == 3.25 * 300
    svg = Path("out/validation.svg").read_text("utf-8")
    assert ElementTree.fromstring(svg).tag.endswith("svg")
    assert "_x$^$" in svg and "hidden" not in svg
    # Twice the fastest time is within the factor on two thirds of the range from 1 to 4.
    table = " ".join(Path("out/scores.md").read_text("utf-8").split())
    assert r"| \_x\$^\$ | 0.6717 | 1/1 | 10.0 |" in table
    assert "Warning" not in shim("score", ".", "--strict")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--formats=pdf", "needs --output_dir"),
        ("--formats=pgn --output_dir=out", "Did you mean png?"),
        ("--profile_image=profile.jpg", "must end in"),
        ("--show=mnie", "Did you mean mine?"),
        ("--baseline=mnie", "Did you mean mine?"),
    ],
)
def test_a_wrong_flag_is_refused_before_anything_is_written(shim, tmp_path, flags, message):
    write_configuration(tmp_path, {}, [(100, 0.98)], name="mine")
    assert message in shim("report", ".", *flags.split(), status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_search_has_its_trials_in_order_and_marks_those_that_it_gave_up(shim, tmp_path):
    for workload, count in {"mnist": 11, "fashion": 3}.items():
        for n in range(1, count + 1):
            trial = write_curve(
                tmp_path / "logs", "idea", [(9, 1, n / 20)], workload=workload, trial=n
            )
            ending = "stopped early" if n == 2 else "step limit"
            (trial / "outcome.json").write_text(json.dumps({"ending": ending}))
            (trial / "hparams.json").write_text(json.dumps({"rate": n}))
    assert "has 3 of 11 trials" in shim("score", "logs")
    (tmp_path / "logs/idea/search.json").write_text("{}")
    assert "trials" not in shim("report", "logs", "--output_dir=out", "--formats=md,svg")
    rates = re.findall(r"rate=(\d+)", (tmp_path / "out/mnist-trials.md").read_text())
    assert list(map(int, rates)) == list(range(1, 12))
    assert "stopped early" in (tmp_path / "out/mnist-against-rate.svg").read_text()


@pytest.mark.parametrize(
    ("metric", "never", "best", "others"),
    [("accuracy", math.inf, 0.8, [0.6, 0.7]), ("loss", -math.inf, 0.2, [0.4, 0.3])],
)
def test_every_chart_is_drawn_for_a_workload_without_a_target(
    shim, tmp_path, metric, never, best, others
):
    facts = {"workload.target_metric_name": metric, "workload.validation_target_value": never}
    for trial, accuracy in enumerate([0.6, 0.8, 0.7], 1):
        rows = [(1, 0.1, 0.9), (100, accuracy, 1 - accuracy)]
        write_run(tmp_path, "a", 0, rows, trial=trial, facts=facts, hparams={"rate": trial})
    shim("report", ".", "--baseline=a")
    page = Path("report.html").read_text("utf-8")
    assert "This workload has no target." in page and "target missed" not in page
    charts = charts_of(tmp_path)
    assert charts["validation"].numbers()[-1][f"validation {metric}"] == pytest.approx(best)
    (axes,) = charts["own-against-rate"].draw().axes
    np.testing.assert_allclose(marks(axes, "*"), [(2, best)])
    np.testing.assert_allclose(marks(axes, "o"), [(1, others[0]), (3, others[1])])
    assert axes.get_legend_handles_labels()[1] == ["finished", "best configuration"]

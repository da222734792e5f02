import math
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from algoperf_shim import api
from algoperf_shim.results.logs import Evaluation, Trial
from algoperf_shim.results.scoring import score
from algoperf_shim.results.speedups import ALL_WORKLOADS, speedups

from ..support import read_csv
from .logs import TARGETS, write_curve, write_run

SEEDS = st.lists(st.floats(1, 1e4), min_size=2, max_size=6, unique_by=round)


def compared(ours, theirs, paired=False):
    """Each has a list of times for each workload. An evaluation comes just before each time."""
    trials = []
    for name, workloads in (("ours", ours), ("theirs", theirs)):
        for workload, times in enumerate(workloads):
            for study, time in enumerate(times):
                rows = [Evaluation(1, time * (1 - 1e-12), 0), Evaluation(2, time, 1)]
                where = (name, str(study), str(workload), 1, None)
                facts = {"submission_name": name, "rng_seed": study} if paired else {}
                trials.append(Trial(*where, TARGETS["mnist"], rows, {}, "self", False, facts))
    logs = types.SimpleNamespace(trials=trials, problems=[])
    return speedups(score(logs, "self", "time"), "ours", "theirs")


@given(SEEDS, SEEDS)
def test_the_interval_is_scipys_welch_interval_on_the_logarithms(ours, theirs):
    found = compared([ours], [theirs])["0"]
    test = stats.ttest_ind(np.log(theirs), np.log(ours), equal_var=False)
    low, high = np.exp(test.confidence_interval(0.95))
    ratio = np.median(theirs) / np.median(ours)
    assert found.ratio == pytest.approx(ratio)
    assert found.interval == pytest.approx((min(low, ratio), max(high, ratio)))
    assert found.verdict == "within noise" or test.pvalue < 0.05


@given(st.lists(st.tuples(st.floats(1, 1e4), st.floats(1, 1e4)), min_size=2, max_size=6))
def test_runs_with_the_same_seeds_get_scipys_paired_interval(pairs):
    ours, theirs = np.array(pairs).T
    theirs += np.arange(len(pairs)) / 7  # Scipy has no interval for differences that are all equal.
    found = compared([ours.tolist()], [theirs.tolist()], paired=True)["0"]
    low, high = np.exp(stats.ttest_rel(np.log(theirs), np.log(ours)).confidence_interval(0.95))
    assert found.interval == pytest.approx((min(low, found.ratio), max(high, found.ratio)))


def test_the_mean_over_workloads_has_the_interval_worked_by_hand():
    """Each of the four means has a variance of 0.01 / 3, with 2 degrees of freedom."""
    spread = np.exp([-0.1, 0, 0.1])
    found = compared([10 * spread, 10 * spread], [20 * spread, 80 * spread])[ALL_WORKLOADS]
    factor = math.exp(2.306 * math.sqrt(4 * 0.01 / 3) / 2)  # The tables' t for 8 degrees.
    assert found.interval == pytest.approx((4 / factor, 4 * factor), rel=1e-5)
    assert found.verdict == "faster"


@pytest.mark.parametrize("workloads", [1, 3])
def test_the_interval_covers_the_true_speedup_19_times_in_20(workloads):
    random, covered = np.random.default_rng(0), []
    for _ in range(500):
        ours = random.lognormal(math.log(100), 0.2, (workloads, 3))
        theirs = random.lognormal(math.log(150), 0.1, (workloads, 3))
        low, high = compared(ours.tolist(), theirs.tolist())[ALL_WORKLOADS].interval
        covered.append(low <= 1.5 <= high)
    assert 0.925 < np.mean(covered) < 0.98


def write_steps(root, name, arrivals):
    """It is evaluated every 100 steps until step 1,000. `None` never arrives."""
    for study, arrival in enumerate(arrivals):
        steps = range(100, (arrival or 1000) + 1, 100)
        write_curve(root, name, [(s, s, float(s == arrival)) for s in steps], study=study)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict", "shown"),
    [
        ([400, 500, 400], [900, 800, 900], "faster", "2.25× ("),
        ([900, 800, 900], [400, 500, 400], "slower", "0.44× ("),
        ([400, 700, 500], [600, 500, 800], "within noise", ", within noise)"),
        # Each crossed in the last quarter of its steps: exp(2.776 * 0.25 * sqrt(2 / 3 / 12)).
        ([400, 400, 400], [400, 400, 400], "within noise", "1.00× (0.85 to 1.18, within noise)"),
        ([400, 400, None], [800, 800, 800], "within noise", "† A study missed"),
        ([400], [800], "too few studies", "2.00×?"),
    ],
)
def test_score_says_whether_a_difference_is_noise(shim, tmp_path, ours, theirs, verdict, shown):
    write_steps(tmp_path, "ours", ours)
    write_steps(tmp_path, "theirs", theirs)
    assert shown in shim("score", ".", "--baseline=theirs", "--output_dir=out")
    row = next(row for row in read_csv("out/speedups.csv") if row["submission"] == "ours")
    assert (row["verdict"], int(row["misses"])) == (verdict, ours.count(None))


@pytest.mark.parametrize(
    ("ours", "theirs", "side", "dagger"),
    [
        ([400, 400, 400], [800, 800, None], "baseline", "‡"),
        ([400, 400, None], [800, 800, 800], "submission", "†"),
    ],
)
def test_a_miss_is_laid_on_the_entry_that_missed(shim, tmp_path, ours, theirs, side, dagger):
    write_steps(tmp_path / "logs", "ours", ours)
    write_steps(tmp_path / "logs", "theirs", theirs)
    printed = shim("score", "logs", "--baseline=theirs", "--output_dir=out")
    assert set(printed) & {"†", "‡"} == {dagger}
    row = next(row for row in read_csv("out/speedups.csv") if row["submission"] == "ours")
    assert int(row["misses"]) == ours.count(None)
    assert int(row["baseline_misses"]) == theirs.count(None)
    api.report("logs", baseline="theirs").save("out", formats=["md", "tex"])
    for kind in ("md", "tex"):
        text = Path(f"out/speedups.{kind}").read_text("utf-8")
        assert text.count("missed") == 1 and f"the {side} missed in 1 study" in text


@pytest.mark.parametrize(
    ("by", "batch_size", "ratio", "unit"),
    [
        ("steps", 256, 0.5, "examples"),
        ("steps", 64, 2, "steps"),
        ("steps", None, 2, "steps"),
        ("time", 256, 2, "seconds"),
    ],
)
def test_a_speedup_says_what_it_compares_and_counts_examples_across_batch_sizes(
    shim, tmp_path, by, batch_size, ratio, unit
):
    for seed, steps in enumerate([100, 110, 120]):
        for name, size, arrival in (("ours", batch_size, steps), ("theirs", 64, 2 * steps)):
            rows = [(arrival - 1, 0.5, 1), (arrival, 0.95, 1)]
            write_run(tmp_path / "logs", name, seed, rows, flags={"batch_size": size})
    report = api.report("logs", by=by, baseline="theirs")
    row = next(row for row in report.rows if row["submission"] == "ours")
    assert (row["speedup"], row["compares"]) == (pytest.approx(ratio), f"{unit} to target")
    assert (row["interval_low"], row["interval_high"]) == pytest.approx((ratio, ratio), rel=0.02)
    assert row["score"] == 1  # The leaderboard's rule knows nothing of batch sizes.

    printed = shim("score", "logs", f"--by={by}", "--baseline=theirs", "--output_dir=out")
    assert read_csv("out/speedups.csv")[0]["compares"] == f"{unit} to target"
    report.save("out", formats=["md", "tex"])
    report.write_page("out/speedups.html")
    saved = [Path(f"out/speedups.{kind}").read_text("utf-8") for kind in ("md", "tex", "html")]
    for text in (printed, *saved):
        assert "may cross in the middle of its schedule" in text
        assert ("it counts examples" in text) == (unit == "examples")

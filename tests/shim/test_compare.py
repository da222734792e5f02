"""The verdicts of `compare`, on made-up logs."""

import math
from pathlib import Path

import pytest
from scipy import stats

from algoperf_shim import api

from .logs import write_run

HIGH, LOW = [0.985, 0.982, 0.987], [0.960, 0.955, 0.961]  # Accuracies.
SMALL, LARGE = [0.10, 0.12, 0.11], [0.30, 0.33, 0.31]  # Losses.


def write_entry(root, name, accuracies, losses, first_seed=0, **more):
    """Each seed has 100 steps. Returns the trials' folders."""
    return [
        write_run(root, name, seed, [(1, 0.1, 2.3), (50, 0.5, 1), (100, accuracy, loss)], **more)
        for seed, (accuracy, loss) in enumerate(zip(accuracies, losses, strict=True), first_seed)
    ]


def rows_of(root):
    return {row["submission"]: row for row in api.compare(root, baseline="base").rows}


def interval(row, name):
    return row[f"{name}_low"], row[f"{name}_high"]


def every_format(shim, root):
    printed = shim("compare", root, "--baseline=base", "--output_dir=out")
    return [printed, *(Path(f"out/finals.{kind}").read_text() for kind in ("csv", "md", "tex"))]


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ((HIGH, SMALL), (LOW, LARGE), "better"),
        ((LOW, LARGE), (HIGH, SMALL), "worse"),
        ((HIGH, LARGE), (LOW, SMALL), "better in accuracy, but worse in loss"),
        ((LOW, SMALL), (HIGH, LARGE), "worse in accuracy, but better in loss"),
        ((HIGH, SMALL), (LOW, SMALL[::-1]), "better"),
        ((HIGH, SMALL), (HIGH[::-1], LARGE), "within noise in accuracy, but better in loss"),
    ],
)
def test_the_workloads_metric_decides_and_a_loss_that_disagrees_is_named(
    tmp_path, ours, theirs, verdict
):
    write_entry(tmp_path, "mine", *ours)
    write_entry(tmp_path, "base", *theirs)
    row = rows_of(tmp_path)["mine"]
    assert (row["verdict"], row["paired"]) == (verdict, True)
    for name, own, other in zip(("metric_difference", "difference"), ours, theirs, strict=True):
        expected = stats.ttest_rel(own, other).confidence_interval()
        assert interval(row, name) == pytest.approx(expected)


def test_a_metric_that_is_undefined_leaves_the_verdict_to_the_loss(tmp_path):
    for seed in range(3):
        write_run(tmp_path, "mine", seed, [(100, math.nan, SMALL[seed])])
    write_entry(tmp_path, "base", LOW, LARGE)
    assert rows_of(tmp_path)["mine"]["verdict"] == "better in loss; accuracy is undefined"


def test_one_more_correct_example_on_two_seeds_is_noise(tmp_path):
    facts = {"workload.num_validation_examples": 128}
    write_entry(tmp_path, "mine", [121 / 128, 123 / 128], SMALL[:2], facts=facts)
    write_entry(tmp_path, "base", [120 / 128, 122 / 128], SMALL[:2], facts=facts)
    assert rows_of(tmp_path)["mine"]["verdict"] == "within noise"


def test_a_study_takes_the_trial_with_the_best_metric(tmp_path):
    write_entry(tmp_path, "base", LOW, SMALL, trial=1)
    write_entry(tmp_path, "base", HIGH, LARGE, trial=2)
    assert rows_of(tmp_path)["base"]["metric"] == pytest.approx(sum(HIGH) / 3)


@pytest.mark.parametrize("first_seed", [2, 10])
def test_other_seeds_get_welchs_interval(shim, tmp_path, first_seed):
    write_entry(tmp_path, "mine", HIGH, SMALL, first_seed=first_seed)
    write_entry(tmp_path, "base", LOW, LARGE)
    row = rows_of(tmp_path)["mine"]
    assert (row["verdict"], row["paired"]) == ("better", False)
    for name, ours, theirs in (("metric_difference", HIGH, LOW), ("difference", SMALL, LARGE)):
        expected = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
        assert interval(row, name) == pytest.approx(expected)
    assert "better; not paired by seed" in shim("compare", ".", "--baseline=base")


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        (SMALL, [math.nan] * 3, "the baseline diverged on 3 of 3 seeds"),
        (SMALL, [0.3, 900, 0.3], "the baseline diverged on 1 of 3 seeds"),
        ([0.1, math.inf, 0.1], LARGE, "diverged on 1 of 3 seeds"),
        ([900] * 3, [900] * 3, "diverged on 3 of 3 seeds; the baseline diverged on 3 of 3 seeds"),
    ],
)
def test_a_divergence_is_named_with_its_owner(tmp_path, ours, theirs, verdict):
    write_entry(tmp_path, "mine", HIGH, ours)
    write_entry(tmp_path, "base", LOW, theirs)
    assert rows_of(tmp_path)["mine"]["verdict"] == verdict


@pytest.mark.parametrize(
    ("seeds", "ending", "steps", "verdict"),
    [
        (1, "step limit", 100, "too few seeds"),
        (3, "crashed", 0, "the baseline crashed on 3 of 3 seeds"),
        (3, "step limit", 200, "the baseline has no final result"),
    ],
)
def test_a_missing_verdict_has_its_real_reason(tmp_path, seeds, ending, steps, verdict):
    write_entry(tmp_path, "mine", HIGH, SMALL)
    outcome = {"ending": ending, "steps": steps}
    write_entry(tmp_path, "base", LOW[:seeds], LARGE[:seeds], outcome=outcome)
    assert rows_of(tmp_path)["mine"]["verdict"] == verdict


@pytest.mark.parametrize("lost", [1, 4, 20, 50, 1000])
def test_a_log_that_was_cut_off_gives_no_final_result(shim, tmp_path, lost):
    log = write_entry(tmp_path / "logs", "mine", HIGH, SMALL)[0] / "eval_measurements.csv"
    write_entry(tmp_path / "logs", "base", LOW, LARGE)
    log.write_text(log.read_text()[:-lost])
    row = rows_of("logs")["mine"]
    assert (row["seeds"], row["loss"]) == (2, pytest.approx(0.115))
    texts = every_format(shim, "logs")
    assert all("lack of a final result: 1" in text for text in texts)
    assert "was cut off before its last step, 100" in texts[0]


def test_evaluations_that_were_cut_off_are_read_from_the_other_log(shim, tmp_path):
    folder = write_entry(tmp_path, "base", HIGH, SMALL)[0]
    whole = (folder / "eval_measurements.csv").read_text()
    (folder / "measurements.csv").write_text(f"{whole}99,,,\n100,800,,\n")
    (folder / "eval_measurements.csv").write_text(whole[:-20])
    row = rows_of(tmp_path)["base"]
    assert (row["seeds"], row["loss"], row["incomplete"]) == (3, pytest.approx(0.11), "")
    assert "measurements.csv is read in its place" in shim("compare", ".")


HINT = {"workload.step_hint": 2000}


@pytest.mark.parametrize(
    ("logged", "is_cut"),
    [
        ({"outcome": {"schedule_steps": 1000}}, True),
        ({"outcome": {"schedule_steps": 100}, "facts": HINT}, False),
        ({"outcome": {"schedule_steps": None}, "facts": HINT}, False),
        # Earlier releases did not record the schedule's end.
        ({"facts": {"workload.step_hint": 1000}}, True),
        ({"facts": HINT, "hparams": {"step_hint_factor": 0.5}}, True),
        ({"facts": HINT, "hparams": {"step_hint_factor": 0.05}}, False),
        ({"facts": HINT, "hparams": {"schedule": "constant"}}, False),
    ],
)
def test_a_result_from_before_the_schedules_end_gets_no_verdict(shim, tmp_path, logged, is_cut):
    write_entry(tmp_path / "logs", "mine", HIGH, SMALL, **logged)
    write_entry(tmp_path / "logs", "base", LOW, LARGE)
    row = rows_of("logs")["mine"]
    assert row["schedule_cut"] == is_cut
    assert row["verdict"] == ("no verdict before the schedule's end" if is_cut else "better")
    for text in every_format(shim, "logs"):
        assert ("ended at step 100 of a 1,000-step schedule" in text) == is_cut


def test_a_baseline_from_before_its_schedules_end_gives_no_verdict(tmp_path):
    write_entry(tmp_path, "mine", HIGH, SMALL)
    write_entry(tmp_path, "base", LOW, LARGE, outcome={"schedule_steps": 1000})
    row = rows_of(tmp_path)["mine"]
    assert row["verdict"] == "no verdict before the end of the baseline's schedule"

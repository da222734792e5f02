import csv
import itertools
import json
import math
import re
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim.results.logs import read_logs
from algoperf_shim.results.scoring import score
from algoperf_shim.results.speedups import ALL_WORKLOADS, speedups
from algoperf_shim.results.tables import read_columns
from algoperf_shim.results.targets import OFFICIAL

from ..support import python, read_csv
from .logs import HEADER, write_curve, write_trial


@pytest.fixture
def pool(tmp_path):
    """`slow` takes 2.5 times as long as `fast` on one workload, and is alone on the other."""
    root = tmp_path / "logs"
    for study, (fast, slow) in enumerate([(8, 25), (10, None), (20, 20)]):
        write_trial(root, "fast", study, fast, steps=500)
        write_trial(root, "slow", study, slow)
        write_trial(root, "slow", study, 7, workload="fastmri")
    return root


@pytest.mark.parametrize(
    ("name", "ruleset"), [("v1.0_self_tuning", "self"), ("v0.6_external", "external")]
)
def test_the_official_scores_are_reproduced(shim, test_files, tmp_path, name, ruleset):
    with tarfile.open(test_files / "leaderboard" / f"{name}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    shim("score", name, f"--tuning_ruleset={ruleset}", "--output_dir=out")
    ours, official = (
        {row["submission"]: float(row["score"]) for row in read_csv(path)}
        for path in ("out/scores.csv", test_files / "leaderboard" / f"{name}.scores.csv")
    )
    assert ours == pytest.approx(official, abs=1e-6)


def test_a_pool_worked_by_hand(shim, pool):
    printed = shim("score", pool, "--output_dir=out", "--baseline=slow")
    assert "fast on fastmri is missing" in printed
    # 2.5 lies midway between two points of the grid, so the trapezoids are exact.
    scores = {row["submission"]: float(row["score"]) for row in read_csv("out/scores.csv")}
    assert scores == pytest.approx({"slow": 0.75, "fast": 0.5})
    assert read_csv("out/time_to_targets.csv")[1] == {
        "submission": "fast",
        "criteo1tb": "10.0",
        "fastmri": "inf",
        "incomplete": "missing seeds: 3",
    }
    assert "2.50× (" in printed
    row = next(row for row in read_csv("out/speedups.csv") if row["submission"] == "fast")
    assert [float(row[key]) for key in ("speedup", "low", "high")] == [2.5, 1.25, 3.125]
    by_steps = score(read_logs(pool), "self", "steps")
    assert speedups(by_steps, "slow", "fast")[ALL_WORKLOADS][:4] == (2.5, 0, 2.5, 1)
    assert speedups(by_steps, "fast", "slow")[ALL_WORKLOADS].verdict == "misses a target"
    shim("score", pool, "--strict", status=1)


def test_a_tie_goes_to_the_fastest_trial_unless_it_is_self_tuning(tmp_path):
    for trial, seconds in enumerate((30, 10, None), 1):
        write_trial(tmp_path, "a", 0, seconds, trial=trial)
    logs = read_logs(tmp_path / "a")  # One submission's folder serves too.
    assert score(logs, "external", "time").time("a", "criteo1tb") == 10
    alone = score(logs, "self", "time")
    assert alone.time("a", "criteo1tb") == 30 and "only the first counts" in str(alone.problems[-1])


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "is empty"),
        (HEADER + "\n", "has no rows"),
        ("hello", "has no global_step column"),
        ("global_step,score\n1,2\n", "has no validation/loss column"),
        (HEADER + "\n1,1,0.5,64\n2,2,0.1", "line 3 is cut off"),
        ("global_step,score,validation/loss\n1,1,0.5\n2,2,0.12", "line 3 is cut off"),
        (HEADER + "\n1,1,0.5,64\n2,2,0,1,64\n", "line 3 .* wrong number of cells"),
        (HEADER + "\n1,1,0.5,64\n2,soon,0.1,64\n", "'soon' is not a plain number"),
        (HEADER + "\n1,1,0.5,64\n2,,0.1,64\n", "without a time"),
    ],
)
def test_a_bad_file_is_reported_and_never_counts_as_a_success(tmp_path, content, problem):
    (write_trial(tmp_path, "a", 0, 5) / "eval_measurements.csv").write_text(content)
    logs = read_logs(tmp_path)
    assert logs.trials[0].to_target("time") == math.inf
    assert re.search(problem, " ".join(map(str, logs.problems)))


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: f"My run\n\n{text},,,\n".replace(",", " , ").encode(),
        lambda text: "\n".join([HEADER, *text.splitlines()[:0:-1]]).encode(),
    ],
)
def test_a_file_that_a_spreadsheet_saved_reads_the_same(tmp_path, resave):
    path = write_trial(tmp_path, "a", 0, 5.25) / "eval_measurements.csv"
    path.write_bytes(resave(path.read_text()))
    logs = read_logs(tmp_path)
    assert logs.trials[0].evaluations == [(1, 0.5, 0.5), (200, 5.25, 0.1), (9999, 9999, 0.5)]
    assert not logs.problems


@given(st.lists(st.floats(0.001, 1e5), min_size=1, max_size=4), st.floats(0, 1))
def test_a_file_cut_anywhere_gives_only_true_rows(tmp_path, values, share):
    text = "global_step,score\n" + "".join(f"{i},{v!r}\n" for i, v in enumerate(values))
    (tmp_path / "x.csv").write_text(text[: round(share * len(text))])
    read = read_columns(tmp_path / "x.csv", ["score"], lambda problem: None).get("score", [])
    assert read == pytest.approx(values[: len(read)], abs=1e-6)


def test_strays_and_unequal_studies_are_reported(shim, pool):
    (pool / "notes.txt").touch()
    (pool / "empty").mkdir()
    (pool / "fast/study_0/criteo1tb_jax/trial_1 copy").mkdir()
    write_trial(pool, "fast", 0, 3, workload="unheard_of")
    write_trial(pool, "late", 1, 10).joinpath("eval_measurements.csv").unlink()
    write_trial(pool, "late", 0, 10)
    printed = shim("score", pool, "--all_warnings")
    for problem in (
        "notes.txt is a stray file",
        "empty holds no trial",
        "copy is not a trial_N",
        "no target is known for unheard_of",
        "trial_1 has no eval_measurements.csv; it is left out",
        "late on criteo1tb has 1 of 3 studies",
    ):
        assert problem in printed
    assert "holds no logs" in shim("score", pool / "empty", status=2)
    assert "Did you mean fast?" in shim("score", pool, "--baseline=fst", status=2)


def problems_of(root, ruleset=None):
    return " ".join(map(str, score(read_logs(root), ruleset, "time").problems))


@pytest.mark.parametrize(
    ("rows", "seconds"),
    [
        ("1;5;2,5|125;12,076;31", 12.076),
        ("1;5;2.5|125;12.076;31", 12.076),
        ("125;1,2076E+04;31", 12076),
        ("1;56;0,02|12.500;12.076;30,9", None),
        ("1;56;2|12.500;12.076;31", None),  # Steps are whole, so the point groups digits.
        ("1;5;2.5|125;12,076;31", None),
        ("12'500;12'075.5;31", None),
        ("12\u202f500;12 075,5;31", None),
    ],
)
def test_a_decimal_comma_is_read_and_grouped_digits_are_named(tmp_path, rows, seconds):
    text = f"global_step;score;validation/bleu|{rows}|".replace("|", "\n")
    write_curve(tmp_path, "a", [], workload="wmt").joinpath("eval_measurements.csv").write_bytes(
        text.encode()
    )
    assert read_logs(tmp_path).trials[0].to_target("time") == (seconds or math.inf)
    assert ("without thousands separators" in problems_of(tmp_path)) == (seconds is None)


@given(
    st.lists(st.integers(1, 10**9), min_size=1, max_size=4),
    st.sampled_from([0, 1, 3]),
    st.sampled_from([(".", ","), (".", ";"), (".", "\t"), (",", ";"), (",", "\t")]),
)
def test_a_number_in_any_locale_is_read_right(tmp_path, units, digits, marks):
    values, local = [u / 10**digits for u in units], str.maketrans({".": marks[0]})
    rows = [("global_step", "score", "loss")]
    rows += [
        (str(i), f"{v:.{digits}f}".translate(local), "0.5".translate(local))
        for i, v in enumerate(values)
    ]
    with (tmp_path / "x.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=marks[1]).writerows(rows)
    assert read_columns(tmp_path / "x.csv", ["score"], pytest.fail) == {"score": values}


@pytest.mark.parametrize(
    ("workload", "value"), [("wmt", math.inf), ("criteo1tb", -math.inf), ("ogbg", 29.1)]
)
def test_a_result_that_cannot_be_true_reaches_no_target(tmp_path, workload, value):
    write_curve(tmp_path, "a", [(1, 5, value), (2, 9, OFFICIAL[workload].value)], workload=workload)
    assert read_logs(tmp_path).trials[0].to_target("time") == 9
    assert "can't be true" in problems_of(tmp_path)


def test_a_time_that_runs_backwards_is_reported(tmp_path):
    write_curve(tmp_path, "a", [(1, 900, 0.5), (2, 1.2, 0.99)])
    assert "runs backwards at step 2" in problems_of(tmp_path)


RUNNING = "global_step,loss,score,total_duration\n10,,100,120\n11,0.5,,\n"


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"flags_0.json": '{"submission_name": "a"}'}, "has not finished"),
        ({"outcome.json": '{"ending": "crashed", "message": "No."}'}, "crashed: No."),
        ({"outcome.json": '{"ending": "step limit"}'}, None),
        ({"measurements.csv": RUNNING}, "has not finished"),
        ({"measurements.csv": RUNNING + "12,,110,\n"}, None),
        ({"meta_data_0.json": '{"workload.max_allowed_runtime_sec": 110}'}, None),
        ({}, "ends after 100 of its .* s, so it may have been interrupted"),
    ],
)
def test_a_miss_that_was_cut_short_is_reported(tmp_path, files, problem):
    folder = write_curve(tmp_path, "a", [(10, 100, 0.1)], workload="ogbg")
    for name, text in files.items():
        (folder / name).write_text(text)
    problems = read_logs(tmp_path).problems
    assert len(problems) == bool(problem) and all(re.search(problem, str(p)) for p in problems)


@pytest.mark.parametrize("other", ["mnist_pytorch", "mnist_jax_2025-01-02"])
@pytest.mark.parametrize("rows", [None, "", "global_step,score,validation/accuracy\n1,1,0.1\n"])
def test_a_launch_that_came_to_nothing_does_not_displace_a_good_one(tmp_path, other, rows):
    failed = write_curve(tmp_path, "a", [(10, 100, 0.99)]).parent.with_name(other) / "trial_1"
    failed.mkdir(parents=True)
    if rows is not None:
        (failed / "flags_0.json").write_text('{"submission_name": "a"}')
        (failed / "eval_measurements.csv").write_text(rows)
    logs = read_logs(tmp_path)
    assert [trial.to_target("time") for trial in logs.trials] == [100]
    assert [problem.subject for problem in logs.problems] == [f"a/study_0/{other}"]


def test_what_the_runner_and_our_commands_write_is_not_stray(shim, tmp_path):
    folder = write_curve(tmp_path, "a", [(10, 100, 0.99)])
    folder.with_name("mnist_jax_01-02-2025-03-04-05.log").touch()
    for output in (".", "scores"):
        shim("score", ".", f"--output_dir={output}", "--baseline=a")
    assert "Warning" not in shim("score", ".", "--strict")


def test_warnings_of_one_kind_are_grouped(shim, tmp_path):
    folder = write_curve(tmp_path, "a", [(10, 100, math.inf), (20, 200, 0.99)])
    for number in range(50):
        folder.with_name(f"note_{number}.txt").touch()
    printed = shim("score", ".")
    assert printed.count("Warning") == 2 and "49 more" in printed and "can't be true" in printed
    assert shim("score", ".", "--all_warnings").count("Warning") == 51


@pytest.mark.parametrize(("variant", "points"), [(None, 0), (81, 0), (79, 1)])
def test_a_held_out_variant_only_cancels_the_result_on_its_base(tmp_path, variant, points):
    facts = {"workload.target_metric_name": "loss", "workload.validation_target_value": 0.13}
    for name, base, own in (("quick", 10, variant), ("steady", 20, 20)):
        write_trial(tmp_path, name, 0, base)
        folder = write_trial(tmp_path, name, 0, own, workload="criteo1tb_embed_init")
        (folder / "meta_data_0.json").write_text(json.dumps(facts))
    expected = {"quick": points, "steady": 2 / 3 if points else 1}
    assert score(read_logs(tmp_path), None, "time").ranking() == pytest.approx(expected, abs=0.006)


def test_the_logs_own_target_and_ruleset_count(shim, tmp_path):
    facts = {"workload.target_metric_name": "accuracy", "workload.validation_target_value": 0.8}
    for trial, seconds in ((1, 30), (2, 10)):
        folder = write_curve(tmp_path, "a", [(10, seconds, 0.85)], trial=trial)
        (folder / "meta_data_0.json").write_text(json.dumps(facts))
        (folder / "flags_0.json").write_text('{"tuning_ruleset": "self"}')
    assert score(read_logs(tmp_path), None, "time").time("a", "mnist") == 30
    facts["workload.validation_target_value"] = 0.7
    (folder / "meta_data_0.json").write_text(json.dumps(facts))
    assert "Score them in folders of their own" in shim("score", ".", status=2)


def test_an_incomplete_entry_is_marked_in_every_table_that_is_written(shim, tmp_path):
    for name, study in (("whole", 0), ("whole", 1), ("short", 0)):
        write_curve(tmp_path / "logs", name, [(10, 100, 0.99)], study=study)
    shim("score", "logs", "--baseline=whole", "--output_dir=out")
    shim("report", "logs", "--baseline=whole", "--output_dir=out", "--formats=md,tex")
    files = [*(tmp_path / "out").iterdir(), tmp_path / "logs/report.html"]
    assert len(files) > 8 and all("missing seeds: 1" in path.read_text("utf-8") for path in files)


def test_a_study_takes_the_trial_with_the_earliest_evaluation(tmp_path):
    write_curve(tmp_path, "a", [(1, 1, 0.5), (2, 2, 0.5), (3, 3, 0.99)], trial=1)
    write_curve(tmp_path, "a", [(1, 1, 0.5), (9, 7, 0.99)], trial=2)
    assert [
        score(read_logs(tmp_path), None, by).time("a", "mnist") for by in ("time", "steps")
    ] == [7, 9]


@pytest.mark.parametrize(
    ("studies", "trials", "ruleset", "problem"),
    [
        (3, 5, "external", None),
        (3, 1, "self", None),
        (2, 1, "self", "has 2 of 3 studies"),
        (4, 1, "self", "has 4 studies"),
        (3, 1, "external", "has 1 of the 5 trials"),
        (3, 6, "external", "has 6 of the 5 trials"),
    ],
)
def test_strict_wants_the_leaderboards_counts(shim, tmp_path, studies, trials, ruleset, problem):
    for name, study, trial in itertools.product(OFFICIAL, range(studies), range(trials)):
        write_curve(
            tmp_path, "a", [(1, 1, OFFICIAL[name].value)], workload=name, study=study, trial=trial
        )
    printed = shim("score", ".", "--strict", f"--tuning_ruleset={ruleset}", status=bool(problem))
    assert problem in printed if problem else "Warning" not in printed


def test_scoring_does_not_load_jax(pool):
    code = f"import sys, algoperf_shim.cli.main as m; m.run_command(['score', {str(pool)!r}])"
    assert python("-c", code + "; print('jax' in sys.modules)").endswith("False\n")

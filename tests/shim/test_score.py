import json
import math
import re
import tarfile
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim.results.logs import read_logs
from algoperf_shim.results.scoring import ALL_WORKLOADS, score
from algoperf_shim.results.tables import read_columns

from ..support import python, read_csv
from .logs import HEADER, write_trial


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
    }
    assert "2.50× (1.25 to 3.12)" in printed
    by_steps = score(read_logs(pool), "self", "steps")
    assert by_steps.speedups("slow", "fast")[ALL_WORKLOADS] == (2.5, 0, 2.5, 1)
    shim("score", pool, "--strict", status=1)


def test_a_study_takes_its_fastest_trial_unless_it_is_self_tuning(tmp_path):
    for trial, seconds in enumerate((30, 10, None), 1):
        write_trial(tmp_path, "a", 0, seconds, trial=trial)
    logs = read_logs(tmp_path / "a")  # One submission's folder serves too.
    assert score(logs, "external", "time").time("a", "criteo1tb") == 10
    alone = score(logs, "self", "time")
    assert alone.time("a", "criteo1tb") == 30 and "only the first counts" in alone.problems[-1]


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
    assert re.search(problem, " ".join(logs.problems))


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
    write_trial(pool, "late", 0, 10)
    printed = shim("score", pool)
    for problem in (
        "notes.txt is a stray file",
        "empty holds no trial",
        "copy is not a trial_N",
        "no target is known for unheard_of",
        "late on criteo1tb has 1 of 3 studies",
    ):
        assert problem in printed
    assert "holds no logs" in shim("score", pool / "empty", status=2)
    assert "Did you mean fast?" in shim("score", pool, "--baseline=fst", status=2)


def test_scoring_does_not_load_jax(pool):
    code = f"import sys, algoperf_shim.cli.main as m; m.run_command(['score', {str(pool)!r}])"
    assert python("-c", code + "; print('jax' in sys.modules)").endswith("False\n")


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


def test_the_report_is_self_contained_and_names_stay_text(shim, pool):
    name = '=<script>alert("$x_[red]$")'
    folder = write_trial(pool, name, 0, 12)
    (folder / "hparams.json").write_text(json.dumps({"<img src=x>": "<b>"}))
    (folder / "measurements.csv").write_text(
        "global_step,loss,grad_norm\n0,2,1\n1,1.5,inf\n2,1,0.5\n"
    )
    shim("report", pool, "--baseline=fast", "--profile_image=profile.png")
    page = Page((pool / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 5  # The profile, two validation charts, loss, gradient norm.
    assert {name, '<img src=x>="<b>"', "gradient norm", "target missed"} <= set(page.texts)

    printed = shim("score", pool, "--output_dir=out")
    assert name in printed and "report.html" not in printed
    assert f"'{name}" in [row["submission"] for row in read_csv("out/scores.csv")]

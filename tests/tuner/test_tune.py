"""`tune`, and the way of its result into `study` and `export`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from algoperf_shim.runner.plan.job import set_fact
from algoperf_shim.runner.plan.loading import load_submission
from algoperf_shim.runner.store import identity
from algoperf_shim.runner.trial.compiles import compiles

from ..line import Line
from ..support import ROOT, read_csv

LINE = ROOT / "tests" / "line.py"
TUNE = ("tune", f"--workloads={LINE}")
FOUND = Path("experiments/tune/nadamw")
# Its teacher is small, so it wants a lower learning rate. Its metric should rise to a target.
NEAR = """
from tests.line import TEACHER, Line

class Near(Line):
    teacher, target_metric_name, validation_target_value = TEACHER / 20, "fit", -1.0
    step_hint = property(lambda self: 40)

    def has_reached_validation_target(self, eval_result):
        return eval_result["validation/fit"] > self.validation_target_value

    def _eval_model_on_split(self, *arguments):
        metrics = super()._eval_model_on_split(*arguments)
        return {**metrics, "fit": -metrics["loss"]}
"""


@pytest.fixture
def here(shim):
    """The command line, with every task run in this process."""
    return lambda *argv, **keys: shim(*argv, *["--jobs=0"] * (argv[0] in ("tune", "study")), **keys)


def read(path):
    return json.loads(Path(path).read_text())


def write_choices(**choices):
    space = {key: {"feasible_points": values} for key, values in choices.items()}
    Path("space.json").write_text(json.dumps(space))
    return "--tuning_search_space=space.json"


def trials(folder):
    """Each one's hyperparameters, and its evaluations without their times."""
    return [
        (
            read(trial / "hparams.json"),
            [
                (r["global_step"], r["validation/hash"])
                for r in read_csv(trial / "eval_measurements.csv")
            ],
        )
        for trial in sorted(Path(folder).glob("study_0/*/trial_*"))
    ]


def test_a_grid_shares_a_compile_stops_hopeless_trials_and_names_an_edge(here):
    space = write_choices(learning_rate=[0.01, 0.02, 0.03, 0.001, 900, 0.05], weight_decay=[0])
    with compiles() as compiled:
        printed = here(*TUNE, "--grid", space)
    assert sum("train_step" in name for name in compiled) == 1
    outcomes = [read(FOUND / f"study_0/line_jax/trial_{n}/outcome.json") for n in range(1, 7)]
    assert [outcome["steps"] for outcome in outcomes] == [30, 30, 30, 5, 5, 30]
    assert read(FOUND / "tuned.json")["hparams"] == {"learning_rate": 0.05, "weight_decay": 0}
    assert "edge" not in printed and "[6/6" in printed

    assert "[" not in here(*TUNE, "--grid", space).partition("Final")[0]  # Nothing runs again.
    # Nothing stops the learning rate 0.001 among these trials, so it alone runs again.
    printed = here(*TUNE, write_choices(weight_decay=[0.0], learning_rate=[0.02, 0.001, 0.01]))
    assert "it has the highest learning_rate" in printed
    assert [(p["learning_rate"], log[-1][0]) for p, log in trials(FOUND)[6:]] == [(0.001, "30")]
    assert read(FOUND / "tuned.json")["hparams"]["learning_rate"] == 0.02


@pytest.mark.slow
@pytest.mark.once
def test_a_search_gains_a_workload_and_a_seed_and_runs_nothing_again(here):
    Path("near.py").write_text(NEAR)
    space = write_choices(learning_rate=[0.006, 0.1])
    here(*TUNE, space)
    before = {path: path.stat().st_mtime_ns for path in FOUND.rglob("outcome.json")}
    here("tune", f"--workloads=near.py,{LINE}", space, "--num_seeds=2")
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert len(before) == 2 and len(list(FOUND.rglob("outcome.json"))) == 8
    assert read(FOUND / "tuned.json")["workloads"]["line"]["tuning_trials"] == 4


@pytest.mark.slow
@pytest.mark.once
def test_the_best_configuration_was_run_whatever_became_of_the_folders_or_the_files_order(here):
    ends = {"min": 0.001, "max": 1, "scaling": "log"}
    Path("a.json").write_text(json.dumps({"weight_decay": ends, "learning_rate": ends}))
    Path("b.json").write_text(json.dumps({"learning_rate": ends, "weight_decay": ends}))
    here(*TUNE, "--tuning_search_space=a.json", "--num_tuning_trials=6")
    best, folder = read(FOUND / "tuned.json")["hparams"], FOUND / "study_0/line_jax"
    shutil.rmtree(folder / "trial_1")
    (folder / "trial_6").rename(folder / "trial_1")
    here(*TUNE, "--tuning_search_space=b.json", "--num_tuning_trials=6")
    assert read(FOUND / "tuned.json")["hparams"] == best
    assert best in [configuration for configuration, _ in trials(FOUND)] and len(trials(FOUND)) == 6


def test_an_interrupted_search_leaves_the_earlier_result_in_place(here):
    here(*TUNE, write_choices(learning_rate=[0.01]))
    before = {path: path.read_bytes() for path in FOUND.glob("*.json")}
    assert FOUND / "tuned.json" in before
    command = (*TUNE, write_choices(learning_rate=[0.01, 0.05]))
    with mock.patch.object(identity, "write_outcome", side_effect=KeyboardInterrupt):
        here(*command, status=130)
    assert {path: path.read_bytes() for path in FOUND.glob("*.json")} == before
    here(*command)
    assert read(FOUND / "tuned.json")["hparams"] == {"learning_rate": 0.05}


def test_a_diverged_trial_ends_at_its_next_evaluation(here):
    here(*TUNE, "--grid", write_choices(learning_rate=[1e30, 0.01]))
    outcome = read(FOUND / "study_0/line_jax/trial_1/outcome.json")
    assert (outcome["steps"], outcome["message"]) == (5, "It diverged.")


@pytest.mark.slow
@pytest.mark.once
def test_each_workload_gets_its_configuration_and_study_and_export_take_them(here):
    Path("near.py").write_text(NEAR)
    workloads = f"--workloads={LINE},near.py"
    space = write_choices(learning_rate=[0.0003, 0.0004, 0.0005, 0.006, 0.1])
    here("tune", workloads, space, "--nostop_early")
    steps = {read(path)["steps"] for path in FOUND.rglob("outcome.json")}
    assert steps == {30}  # Near meets its target at once, and that ends no trial.
    here("study", workloads, f"--submissions={FOUND}/tuned.json", "--num_studies=1")
    study = Path("experiments/study/nadamw_tuned/study_0")
    rates = [read(p)["learning_rate"] for p in sorted(study.glob("*/trial_1/hparams.json"))]
    assert rates == [0.1, 0.006]

    shared = read(FOUND / "shared.json")["hparams"]["learning_rate"]
    for ruleset in ("self", "external"):
        here("export", FOUND / "shared.json", f"--tuning_ruleset={ruleset}", "--output_dir=out")
    configurations = read("out/external_tuning/nadamw/tuning_search_space.json")
    assert [configuration["learning_rate"] for configuration in configurations][
        :2
    ] == pytest.approx([shared, 0.106 - shared])
    entry = load_submission("out/self_tuning/nadamw").module.SUBMISSION.settings.SELF_TUNING
    assert (entry["learning_rate"], entry["dropout_rate"]) == (shared, None)
    assert entry["finish_by_clock"]


@pytest.mark.slow
@pytest.mark.once
def test_every_batch_size_reads_as_many_examples_and_run_repeats_a_trial(here):
    here(*TUNE, write_choices(learning_rate=[0.01]), "--batch_sizes=8,32")
    (_, small), (_, large) = trials(FOUND)
    assert (small[-1][0], large[-1][0]) == ("60", "15")  # 0.75 of 40 steps of 16 examples.
    flags = "--tuning_search_space=space.json --batch_size=8 --step_hint=60 --rng_seed=100"
    here("run", f"--workload={LINE}", *flags.split(), "--max_global_steps=60")
    again = read_csv("experiments/nadamw/line_jax/trial_1/eval_measurements.csv")
    assert again[-1]["validation/hash"] == small[-1][1]
    assert read(FOUND / "tuned.json")["workloads"]["line"]["batch_size"] == 8


@pytest.mark.slow
@pytest.mark.once
def test_a_search_that_is_killed_goes_on_to_the_same_trials(here):
    command = (*TUNE, "--num_tuning_trials=12")
    here(*command, "--experiment_name=whole")
    with subprocess.Popen(
        [sys.executable, "-m", "algoperf_shim", *command], start_new_session=True
    ) as process:
        while process.poll() is None and not (FOUND / "study_0/line_jax/trial_6").exists():
            time.sleep(0.002)
        os.killpg(process.pid, signal.SIGKILL)
    assert not (FOUND / "tuned.json").exists()
    here(*command)
    assert len(trials(FOUND)) == 12
    assert trials(FOUND) == trials("experiments/tune/whole")


def test_a_mended_submission_keeps_its_label_only_if_no_trial_had_a_result(here):
    code = "from submissions.nadamw import data_selection, get_batch_size\n"
    code += "def init_optimizer_state(*_): return {}, None\n"
    code += "def update_params(current_param_container, optimizer_state, **_):\n"
    code += "    return optimizer_state, current_param_container, %s\n"
    command = (*TUNE, write_choices(rate=[1]), "--experiment_name=mine")
    for name, last in (("a", "1 / 0"), ("b", "None"), ("c", "()")):
        Path(f"{name}.py").write_text(code % last)
    assert "ZeroDivisionError" in here(*command, "--submission_path=a.py", status=2)
    here(*command, "--submission_path=b.py")
    assert "the label mine_v2" in here(*command, "--submission_path=c.py")
    sources = [
        read(f"experiments/tune/{x}/tuned.json")["submission_path"] for x in ("mine", "mine_v2")
    ]
    assert sources == ["../../../b.py", "../../../c.py"]
    assert "--tuning_search_space" in here(*TUNE, "--submission_path=b.py", status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--submission_path={example} --grid", "learning_rate has a range"),
        ("--grid --num_tuning_trials=3", "Remove it"),
        ("--batch_sizes=16,0", "whole number above 0"),
        ("--hparam=lr=1", "nearest known key is 'learning_rate'"),
        ("--experiment_name=../a", "plain name"),
        ("--workloads=", "at least one workload"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(shim, tmp_path, flags, message):
    flags = [flag.format(example=ROOT / "examples" / "my_optimizer.py") for flag in flags.split()]
    assert message in shim(*TUNE, *flags, status=2)
    assert not list(tmp_path.iterdir())


def test_a_fact_that_is_a_property_changes_for_one_workload_alone():
    cls = type("Official", (Line,), {"step_hint": property(lambda self: 40)})
    workload = cls()
    for steps in (30, 15):
        set_fact(workload, "step_hint", steps)
        assert (workload.step_hint, cls().step_hint) == (steps, 40)

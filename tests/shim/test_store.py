"""A trial is known by what it ran, and what is reported of it is what happened."""

import json
import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from algoperf_shim import api
from algoperf_shim.errors import ShimError
from algoperf_shim.runner.plan.loading import load_submission
from algoperf_shim.runner.trial.compiles import compiles
from algoperf_shim.tuner.ranges import around_defaults, not_searched, space_of

from ..support import ROOT, TOY, python, read_csv
from .logs import write_curve

LINE, HERE = ROOT / "tests" / "line.py", api.Launch(jobs=0)
MINE = """
import dataclasses, optax
from submissions.core import Settings, Submission, setting
from helper import SIGN

@dataclasses.dataclass(frozen=True, kw_only=True)
class Mine(Settings):
    learning_rate: float = 0.1
    memory: float = setting(0.9, "", at_least=0, below=1, search=(0.8, 0.99))
    eps: float = setting(0.1, "", search=(1e-3, 1))
    epsilon: float = 0.5

S = Submission(Mine, lambda s, x: x.descend(optax.trace(s.memory), optax.scale(SIGN)), traced=True)
get_batch_size, init_optimizer_state = S.get_batch_size, S.init_optimizer_state
data_selection, update_params = S.data_selection, S.update_params
prepare_for_eval = S.prepare_for_eval
"""
pytestmark = pytest.mark.once


@pytest.fixture
def mine(shim):
    Path("helper.py").write_text("SIGN = 1")
    Path("mine.py").write_text(MINE)
    return "mine.py"


def study(submissions, seeds=1, **keys):
    return api.study(submissions, LINE, num_studies=seeds, launch=HERE, **keys)


@pytest.mark.slow
def test_a_study_gains_seeds_and_labels_but_never_pools_two_versions(mine):
    (first,) = study(mine, rng_seed=1).rows
    rows = study([mine, f"again={mine}"], 2).to_frame()
    assert rows[rows.seed == 1].seconds.tolist() == [first["seconds"]] * 2  # Neither has run.
    assert rows[rows.seed == 0].folder.str.contains("study_1").all()
    Path("helper.py").write_text("SIGN = 1  # A comment is no new version.")
    study(mine, 2)
    assert study(mine, rng_seed=5, hparams={"memory": 0.5}).labels == {"mine": "mine_v2"}
    Path("helper.py").write_text("SIGN = 0")
    (edited,) = study(mine, rng_seed=1).rows
    assert edited["submission"] == "mine_v3" and edited["validation"] > 2 * first["validation"]
    Path("helper.py").write_text("SIGN = 1")
    assert study(mine, rng_seed=1).rows == [first]
    seeds = {row["submission"]: row["seeds"] for row in api.score("experiments/study").rows}
    assert seeds == {"mine": 2, "again": 2, "mine_v2": 1, "mine_v3": 1}


@pytest.mark.slow
def test_results_on_an_edited_workload_are_not_taken_for_new(shim):
    Path("mine.py").write_text(LINE.read_text())
    keys = {"num_studies": 1, "launch": HERE}
    api.study("adamw", "mine.py", **keys), api.run("adamw", "mine.py", max_global_steps=5)
    Path("mine.py").write_text(LINE.read_text().replace("/ 16", "/ 17"))
    assert api.study("lion", "mine.py", **keys).rows[0]["workload"] == "mine_v2"
    with pytest.raises(ShimError, match="another version"):
        api.run("adamw", "mine.py", resume_last_run=True)


@pytest.mark.slow
def test_each_trial_pays_for_its_compile(shim):
    with compiles() as compiled:
        study("nadamw", tuning_ruleset="external", num_tuning_trials=2, max_global_steps=2)
    assert sum("train_step" in name for name in compiled) == 2


def test_forgetting_the_compiles_survives_a_function_that_only_they_kept_alive():
    code = """
import weakref, jax
from algoperf_shim.runner.trial.compiles import forget_compiles
kept = weakref.WeakKeyDictionary()
for key in [lambda: 0 for _ in range(20)]:
    kept[key] = jax.jit(lambda _: 0, static_argnums=0)
    kept[key](key)
del key
forget_compiles()
print(len(kept))
"""
    assert python("-c", code).strip() == "0"


@pytest.mark.slow
def test_a_package_in_the_working_folder_does_not_hide_ours(shim):
    Path("submissions").mkdir(), Path("submissions/__init__.py").touch()
    command = [sys.executable, "-P", "-m", "algoperf_shim", "study", "--submissions=adamw"]
    flags = [f"--workloads={LINE}", "--num_studies=1", "--max_global_steps=1"]
    subprocess.run([*command, *flags], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})


def test_declared_hyperparameters_are_searched_and_the_rest_are_named(mine):
    submission = load_submission(mine)
    axes = around_defaults(submission, TOY, 100)
    assert (axes["one_minus_memory"].low, axes["one_minus_memory"].high) == (0.01, 0.2)
    assert (axes["eps"].low, axes["eps"].high) == (0.001, 1)
    assert submission.check({"one_minus_memory": 0.25}, "").memory == 0.75
    assert not_searched(submission, space_of(axes, {}, (), False, 24)) == ["epsilon"]


def test_a_tuned_configuration_is_taken_wherever_a_submission_is(mine):
    configuration = {"submission_path": mine, "hparams": {"eps": 0.25, "memory": 0.5}}
    Path("settings.json").write_text(json.dumps(configuration))
    settings = api.explain("settings.json", LINE, hparams={"epsilon": 0.125}).explanation.settings
    assert (settings.eps, settings.epsilon, settings.memory) == (0.25, 0.125, 0.5)
    assert api.catalogue("settings.json").to_frame().set_index("key").default["memory"] == 0.5
    (row,) = api.run("settings.json", LINE, max_global_steps=1).rows
    assert row["hparam/memory"] == 0.5
    with pytest.raises(ShimError, match="is the unchanged optimizer"):
        api.ablate("settings.json", LINE, [{"one_minus_memory": 0.5}])


def test_an_ablation_that_the_first_weights_make_void_is_refused(shim):
    with pytest.raises(ShimError, match="fine_tuning=false is the unchanged optimizer"):
        api.ablate("sprint", LINE, [{"fine_tuning": False}])


def test_an_ablation_that_the_first_batch_makes_void_is_refused(shim):
    with pytest.raises(ShimError, match="label_smoothing=0 is the unchanged optimizer"):
        api.ablate("sprint", LINE, [{"label_smoothing": 0}])
    with pytest.raises(ShimError, match="unchanged optimizer"):  # Its dropout is left out here.
        api.ablate("nadamw", LINE, [{"epsilon": 1e-8}])


@pytest.mark.slow
def test_a_blow_up_that_stays_finite_is_a_divergence_and_can_be_replayed(shim):
    keys = {"learning_rate": 5.0, "warmup_steps": 0, "schedule": "constant", "grad_clip": None}
    done = api.run(
        "momentum", LINE, hparams=keys, max_global_steps=40, save_intermediate_checkpoints=True
    )
    (row,) = done.rows
    assert row["ending"] == "diverged" and 100 < row["validation"] < math.inf
    folder = Path(row["folder"])
    assert len(list(folder.glob("checkpoint_*.zip"))) == 9
    figure, _ = api.report("experiments", by="steps").plot("line-validation")
    (cross,) = (x for x in figure.axes[0].lines if x.get_marker() == "x" and len(x.get_ydata()))
    assert cross.get_ydata()[0] == figure.axes[0].get_ylim()[1]

    (again,) = api.run(replay_from=folder / "checkpoint_10.zip", max_global_steps=40).rows
    logs = (read_csv(Path(x["folder"], "eval_measurements.csv")) for x in (row, again))
    first, second = ([line["validation/hash"] for line in log] for log in logs)
    assert first == second and again["folder"] != row["folder"]


def test_a_replay_may_log_more_and_a_refused_one_leaves_nothing(shim):
    (row,) = api.run("nadamw", LINE, max_global_steps=10, save_intermediate_checkpoints=True).rows
    replay = {"replay_from": Path(row["folder"], "checkpoint_5.zip"), "max_global_steps": 10}
    before = set(Path().rglob("*"))
    for refused in ({"hparams": {"learning_rate": 0.5}}, {"rng_seed": 3, "experiment_dir": "a/b"}):
        with pytest.raises(api.ShimError, match="another"):
            api.run(**replay, **refused)
        assert set(Path().rglob("*")) == before

    (again,) = api.run(**replay, hparams={"diagnostics_period": 1, "log_period": 1}).rows
    log = read_csv(Path(again["folder"], "measurements.csv"))
    measured = [x["global_step"] for x in log if x["layer/Dense_0/kernel/grad_norm"]]
    assert measured == ["5", "6", "7", "8", "9"] and again["validation"] == row["validation"]


@pytest.mark.slow
def test_the_batch_loss_covers_the_run_and_checkpoints_do_not_grow_with_it(shim):
    (row,) = api.run(
        "adamw", LINE, step_hint=490, max_global_steps=490, save_intermediate_checkpoints=True
    ).rows
    steps = [
        int(x["global_step"])
        for x in read_csv(Path(row["folder"], "measurements.csv"))
        if x["loss"]
    ]
    assert max(np.diff([*steps, 490])) <= 10
    sizes = [Path(row["folder"], f"checkpoint_{step}.zip").stat().st_size for step in (10, 490)]
    assert sizes[1] < sizes[0] + 100


def test_final_losses_are_paired_by_seed_and_need_an_equal_budget(tmp_path):
    losses = {"ours": [1.0, 2.1, 2.9], "theirs": [1.1, 2.3, 3.05]}
    for name, own in losses.items():
        for seed, loss in enumerate(own):
            study = seed if name == "ours" else 2 - seed
            folder = write_curve(
                tmp_path, name, [(1, 1, 4), (50, 2, loss)], workload="adult", study=study
            )
            (folder / "flags_0.json").write_text(
                json.dumps({"submission_name": name, "rng_seed": seed})
            )
            (folder / "outcome.json").write_text('{"ending": "step limit", "steps": 50}')
    row = api.compare(tmp_path, baseline="theirs").rows[0]
    assert (row["low"], row["high"]) == pytest.approx(
        stats.ttest_1samp(losses["ours"], 0).confidence_interval()
    )
    paired = stats.ttest_rel(*losses.values()).confidence_interval()
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(paired)
    assert (row["verdict"], row["seeds"]) == ("better", 3)
    (folder / "outcome.json").write_text('{"ending": "target reached", "steps": 50}')
    with pytest.raises(ShimError, match="--nostop_at_target"):
        api.compare(tmp_path)


@pytest.mark.slow
def test_the_example_goes_from_a_file_to_a_comparison_an_ablation_and_a_figure(shim):
    names = runpy.run_path(str(ROOT / "examples" / "comparison.py"))
    numbers = names["numbers"]
    assert len(numbers) == 6 and set(numbers.seeds) == {2} and set(numbers.tuning_trials) == {4}
    line = next(x for x in names["figure"].axes[0].lines if x.get_gid() == "rank0")
    assert line.get_ydata().tolist() == numbers.loss[:3].tolist()
    rates = [
        json.loads(p.read_text())["learning_rate"]
        for p in Path("experiments/paper").glob("nadamw*/study_0/*/*/hparams.json")
    ]
    assert sorted(rate / min(rates) for rate in rates) == pytest.approx([1, 4, 16])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--batch_size={10**15}", "Choose a smaller one"),
        ("--hparam=roles=" + "[" * 50_000, "too many brackets"),
        ("--hparam=beta1=0.5 --hparam=beta1=0.6", "two values"),
        ("--hparam=aux_dropout_rate=0.5", "would have no effect"),
    ],
    ids=lambda text: text[:24],
)
def test_what_would_not_take_effect_is_refused(shim, flags, message):
    assert message in shim("run", *flags.split(), status=2)

"""Echoing under the shim's budgets, on a made-up clock."""

import json
from pathlib import Path

import pytest

from algoperf_shim import api
from algoperf_shim.runner.store import checkpoint
from algoperf_shim.runner.trial import loop

from .. import made_up_clock
from ..support import TOY_FILE, assert_close, read_csv

pytestmark = [pytest.mark.slow, pytest.mark.once]

# It has a weight for each token, and never sees a token twice unless that is echoed.
LEARNS_BY_HEART = """
import jax.numpy as jnp, numpy as np
from algoperf_shim.workloads import make_workload

ids, noise = np.arange(20_000), np.random.default_rng(0).normal(size=20_000)
model = lambda key: {"table": jnp.zeros(20_000)}, lambda params, ids: params["table"][ids]
workload = make_workload(model, lambda o, y: (o - y) ** 2, (ids, noise), steps=200, batch_size=64)
"""


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    made_up_clock.install(monkeypatch.setattr)


def trial_of(name):
    (folder,) = Path("experiments", name).rglob("trial_1")
    return folder


def outcome_of(name):
    return json.loads((trial_of(name) / "outcome.json").read_text())


def test_under_a_step_limit_a_slow_loader_changes_no_bit():
    weights = []
    for name, keys in {"instant": {}, "slow": {"loader_sec": 6}}.items():
        keys |= {"tuning_ruleset": "self", "max_global_steps": 60, "timed": False}
        api.run("sprint", TOY_FILE, experiment_name=name, **keys)
        leaves = checkpoint.load_latest(trial_of(name)).leaves
        weights.append({path: x for path, x in leaves.items() if path[0] == "params"})
    assert_close(*weights)


def test_without_a_step_limit_sprint_echoes():
    Path("short.py").write_text(
        "from tests import toy\n\n\nclass Short(toy.Toy):\n"
        "    eval_period_steps = 100\n\n"
        "    def has_reached_validation_target(self, result):\n"
        "        return result['validation/loss'] < 0.5\n"
    )
    api.run("sprint", "short.py", experiment_name="run", tuning_ruleset="self", loader_sec=6)
    assert outcome_of("run")["echoed_batches"] > 0


def test_echoes_that_are_asked_for_are_counted_apart_and_leave_the_schedule_alone(shim):
    flags = [f"--workload={TOY_FILE}", "--submission_path=nadamw", "--tuning_ruleset=self"]
    flags += ["--loader_sec=6", "--experiment_name=run", "--eval_period_steps=50"]
    flags += ["--step_hint=200", "--hparam=log_period=1", "--hparam=echo_limit=3"]
    flags += ["--hparam=schedule=linear", "--hparam=warmup_steps=0", "--hparam=learning_rate=0.002"]
    shim("run", *flags, "--max_global_steps=150")
    printed = shim("run", *flags, "--max_global_steps=200", "--resume_last_run")
    outcome, saved = outcome_of("run"), checkpoint.load_latest(trial_of("run"))
    echoes = outcome["echoed_batches"]
    assert outcome["steps"] == saved.progress["loop"]["batches_read"] == 200
    assert echoes == saved.leaves["optimizer_state", "repeats"] > 300
    assert "echoed batches" in printed and f" {echoes} " in printed

    rows = [row for row in read_csv(trial_of("run") / "measurements.csv") if row["learning_rate"]]
    assert [int(row["fresh_batches"]) for row in rows] == list(range(1, 201))
    rates = [float(row["learning_rate"]) for row in rows]
    assert rates == pytest.approx([0.002 * (1 - step / 200) for step in range(200)], abs=1e-8)
    last = read_csv(trial_of("run") / "eval_measurements.csv")[-1]
    assert (int(last["fresh_batches"]), int(last["echoed_batches"])) == (200, echoes)


def test_the_overfitting_test_stops_a_model_that_learns_its_echoes_by_heart():
    Path("table.py").write_text(LEARNS_BY_HEART)
    keys = {"echo_limit": 3, "learning_rate": 0.1, "dropout_rate": None}
    keys = {"hparams": keys, "tuning_ruleset": "self", "loader_sec": 6}
    api.run("adamw", "table.py", experiment_name="run", **keys)
    assert 0 < outcome_of("run")["echoed_batches"] <= 10


@pytest.fixture
def slow_loader(monkeypatch):
    """Studies and races have no flag for a slow loader."""
    counted = loop.CountedQueue
    monkeypatch.setattr(loop, "CountedQueue", lambda *x: loop.SlowLoader(counted(*x), 6, None))


def test_a_study_echoes_only_if_asked_and_its_tables_say_so(slow_loader):
    keys = {"num_studies": 1, "stop_at_target": False, "launch": api.Launch(jobs=0)}
    entries = {"plain": "sprint", "asked": "sprint"}
    api.study(entries, TOY_FILE, hparams={"asked:echo_limit": 4}, **keys)
    assert outcome_of("study/plain")["echoed_batches"] == 0
    echoes = outcome_of("study/asked")["echoed_batches"]
    frame = api.compare("experiments/study", baseline="plain").to_frame().set_index("submission")
    assert list(frame.steps) == [100, 100] and frame.note["plain"] == ""
    assert f"100 fresh and {echoes} echoed batches" in frame.note["asked"]


def test_a_race_echoes_only_if_asked_and_its_tables_say_so(slow_loader):
    Path("asked.json").write_text('{"submission_path": "adamw", "hparams": {"echo_limit": 4}}')
    entries = {"plain": "adamw", "asked": "asked.json"}
    keys = {"untuned": list(entries), "rivals": [], "num_seeds": 2, "jobs": 0}
    race = api.race(entries, TOY_FILE, baseline="plain", **keys)
    outcomes = Path("experiments/race/seeds").glob("asked*/*/*/*/outcome.json")
    echoes = sum(json.loads(path.read_text())["echoed_batches"] for path in outcomes)
    # Each of the two seeds runs for 25, 50 and 100 steps.
    remark = f"trained on 350 fresh and {echoes:,} echoed batches in all"
    assert ["note", "", remark] in race.tables["speedups"].rows
    assert all(remark in row["notes"] for row in race.rows)

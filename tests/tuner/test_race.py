"""`race`: its search, its protocol, and the rivals that come with the package."""

import json
import math
from pathlib import Path

import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim import api
from algoperf_shim.rivals import RIVALS, read_rival
from algoperf_shim.runner.launch import launchers
from algoperf_shim.runner.launch.subjects import Subjects, load_workloads
from algoperf_shim.runner.plan.loading import builtin_names, load_submission
from algoperf_shim.runner.plan.options import Options
from algoperf_shim.runner.plan.run_configs import run_config_of
from algoperf_shim.runner.plan.search_space import Choice, Range, SearchSpace
from algoperf_shim.runner.store.versions import code_of
from algoperf_shim.tuner import protocol
from algoperf_shim.tuner.coordinates import descend
from algoperf_shim.tuner.quasi_random import Result, edges
from algoperf_shim.workloads import builtin, expanded
from benchmarks import rivals as measuring

from ..line import Line
from ..support import ROOT, read_csv

LINE = ROOT / "tests" / "line.py"
SPACE = SearchSpace(
    {
        "learning_rate": Range(1e-3, 1e-1),
        "weight_decay": Range(1e-3, 1),
        "average": Choice(["none", "growing"]),
    }
)
START = {"learning_rate": 0.002, "weight_decay": 0.1, "average": "none"}
STALE = "The code has changed. Run `python -m benchmarks.rivals confirm`, or else `measure`."


@given(st.floats(-5, 0), st.floats(-3, 1), st.sampled_from(["none", "growing"]))
def test_coordinate_descent_finds_a_bowls_bottom_and_tries_both_sides_of_it(rate, decay, average):
    def attempt(configuration):
        tried.append(configuration)
        x, y = (
            math.log10(configuration["learning_rate"]) - rate,
            math.log10(configuration["weight_decay"]) - decay,
        )
        loss = x**2 + y**2 + (configuration["average"] != average)
        return Result(configuration, 0, loss) if x < 0.7 else Result(configuration, 1, math.inf)

    tried = []
    results, best = descend(SPACE, START, SPACE.varied, 48, attempt)
    assert [result.configuration for result in results] == tried
    assert len({repr(configuration) for configuration in tried}) == len(tried) < 48
    assert abs(math.log10(best.configuration["learning_rate"]) - rate) < 0.51 * math.log10(2) + 0.01
    assert abs(math.log10(best.configuration["weight_decay"]) - decay) < 0.51 * math.log10(3) + 0.01
    assert best.configuration["average"] == average and not edges(best.configuration, tried)


def test_coordinate_descent_keeps_to_its_trials_and_its_limits():
    def attempt(configuration):
        return Result(configuration, 0, -configuration["learning_rate"])

    results, best = descend(SPACE, START, ["learning_rate"], 4, attempt)
    assert [x.configuration["learning_rate"] for x in results] == [0.002, 0.004, 0.008, 0.016]
    assert edges(best.configuration, [x.configuration for x in results]) == [
        ("learning_rate", "highest")
    ]
    bounded = SearchSpace({**SPACE.axes, "learning_rate": Range(1e-3, 0.01, ceiling=0.01)})
    assert (
        descend(bounded, START, ["learning_rate"], 48, attempt)[1].configuration["learning_rate"]
        == 0.01
    )


@pytest.mark.parametrize("name", builtin_names())
def test_every_submission_can_enter(name):
    entry = protocol.Entry(name, run_config_of(name), "tuned")
    pair = protocol._EntryOnWorkload(entry, load_workloads(Line(), None)["line"])
    (search,) = protocol._plan_sweep(
        entry, [pair], protocol.Rules(), Options(), Subjects()
    ).first_searches
    assert "learning_rate" in search.space.varied and [*search.smaller_steps, search.steps] == [
        10,
        20,
        40,
    ]
    if name != "schedule_free":
        assert "weight_average" in search.space.varied and search.start["schedule"] == "linear"
    assert ("adam_rate_factor" in search.space.varied) == (name in ("muon", "normuon", "kl_soap"))


@pytest.mark.slow
@pytest.mark.once
def test_a_race_tunes_each_budget_runs_fresh_seeds_and_resumes(shim):
    command = ("race", "optax.sgd", "slow=adamw", "whole=adamw", "--rivals=nadamw", "--jobs=2")
    flags = (f"--workloads={LINE}", "--untuned=slow", "--anytime=whole", "--num_seeds=3")
    printed = shim(*command, *flags, "--formats=md,png")
    assert "min left" in printed and "Speed-ups over nadamw" in printed
    root = Path("experiments/race")
    for name in ("speedups.md", "loss_against_budget.png", "race.html"):
        assert (root / "results" / name).stat().st_size
    rows = {(x["entry"], x["rival"], x["workload"]): x for x in read_csv(root / "results/race.csv")}
    assert rows["slow", "nadamw", "line"]["bound"] == "<"  # At its defaults it hardly learns.

    def read(trial, name):
        return json.loads((trial / f"{name}.json").read_text())

    searched = [path.parent for path in root.glob("searches/nadamw/*/*/*/outcome.json")]
    assert {read(trial, "flags_0")["rng_seed"] for trial in searched} == {100}
    for fraction, steps in (("0.25", 10), ("0.5", 20), ("1", 40)):
        own = [trial for trial in searched if read(trial, "outcome")["steps"] == steps]
        best = min(read(trial, "outcome")["validation"] for trial in own)
        winners = sorted(root.glob(f"seeds/nadamw_budget{fraction}/*/*/trial_1"))
        assert [read(trial, "flags_0")["rng_seed"] for trial in winners] == [0, 1, 2]
        assert {read(trial, "outcome")["schedule_steps"] for trial in winners} == {steps}
        configuration = read(winners[0], "hparams")
        (winner,) = (x for x in own if read(x, "hparams").items() <= configuration.items())
        assert read(winner, "outcome")["validation"] == pytest.approx(best, rel=1e-3)
    assert len(list(root.glob("seeds/whole/*/*/trial_*"))) == 3

    before = {path: path.stat().st_mtime_ns for path in root.rglob("outcome.json")}
    entries = {"whole": "adamw", "slow": "adamw"}
    modes = {"untuned": "slow", "anytime": "whole"}
    race = api.race(entries, LINE, rivals="nadamw", num_seeds=3, jobs=0, **modes)
    assert {path: path.stat().st_mtime_ns for path in root.rglob("outcome.json")} == before
    whole, slow, _ = race.envelopes
    log = read_csv(root / "seeds/whole/study_1/line_jax/trial_1/eval_measurements.csv")
    by_step = {int(row["global_step"]): float(row["validation/loss"]) for row in log}
    assert [budget.losses[1] for budget in whole.budgets] == [by_step[n] for n in (10, 20, 40)]
    assert whole.budgets[-1].losses == slow.budgets[-1].losses
    assert [budget.examples for budget in slow.budgets] == [160, 320, 640]


@pytest.mark.slow
@pytest.mark.once
def test_an_optimizer_that_takes_every_other_step_needs_twice_the_budget(shim):
    def half():
        return optax.chain(optax.sgd(0.02), optax.scale_by_schedule(lambda step: step % 2))

    entries = {"whole": optax.sgd(0.02), "half": half}
    race = api.race(
        entries,
        Line(),
        rivals=(),
        untuned=list(entries),
        budgets=(1, 2, 4, 8),
        baseline="half",
        jobs=0,
    )
    row = next(row for row in race.rows if (row["entry"], row["rival"]) == ("whole", "half"))
    assert 1.8 < row["interval_low"] < 2 < row["interval_high"] < 2.3


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--budgets=0.5,1", "three or more"),
        ("--budgets=0.01,0.011,0.012", "Spread them more"),
        ("--untuned=loin", "Did you mean lion?"),
        ("--baseline=adam", "No submission has the label"),
        ("--rng_seed=98", "Choose another --rng_seed"),
        ("--formats=gif", "--formats takes"),
    ],
)
def test_a_bad_race_is_refused_before_anything_is_written(shim, tmp_path, flag, message):
    assert message in shim("race", "lion", f"--workloads={LINE}", flag, status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", RIVALS)
def test_a_rival_is_measured_on_every_workload_for_this_code_and_no_winner_is_at_an_edge(name):
    rival = read_rival(name)
    assert rival.code == code_of(load_submission(name)).digest, STALE
    assert [x.workload for x in rival.envelopes] == expanded(measuring.WORKLOADS)
    for envelope in rival.envelopes:
        assert not envelope.failed_runs and len(envelope.seeds) == protocol.NUM_SEEDS
        for budget in envelope.budgets:
            rates = [rate for rate, _ in budget.learning_rate_sweep]
            assert not budget.edges and rates[0] < budget.hparams["learning_rate"] < rates[-1]


def test_a_race_on_the_default_workloads_plans_no_trial_of_a_rival(shim, monkeypatch, data_dir):
    monkeypatch.setattr(launchers, "run_tasks", lambda *_: pytest.fail(STALE))
    race = api.race(data_dir=data_dir, num_seeds=3)
    assert {(x.entry, x.workload) for x in race.envelopes} == {
        (rival, workload) for rival in RIVALS for workload in protocol.QUICK_WORKLOADS
    }
    with pytest.raises(pytest.fail.Exception):  # Nobody has measured this one.
        api.race(workloads=builtin("small_lm", width=32), data_dir=data_dir)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("name", "workload"),
    [("nadamw", "small_wmt"), ("muon", "small_criteo"), ("kl_soap", "small_lm")],
)
def test_a_rivals_measured_loss_comes_out_again(shim, other_peoples_code, data_dir, name, workload):
    (envelope,) = (x for x in read_rival(name).envelopes if x.workload == workload)
    loss = measuring.rerun(envelope, data_dir=data_dir, experiment_dir="again", jobs=0)
    assert measuring.agrees(envelope, loss), (loss, envelope.budgets[0].losses)


@pytest.mark.parametrize("name", ["tuned_muon", "tuned_kl_soap"])
def test_a_tuned_rival_works_by_name_and_only_where_it_was_tuned(shim, name):
    settings = api.explain(name, "small_lm").explanation.settings
    (envelope,) = (x for x in read_rival(name[6:]).envelopes if x.workload == "small_lm")
    assert settings.learning_rate == envelope.budgets[-1].hparams["learning_rate"]
    for command in (
        f"study --submissions={name} --workloads=",
        f"run --submission_path={name} --workload=",
    ):
        assert "has no configuration for digits" in shim(*f"{command}digits".split(), status=2)


def test_a_settings_file_without_a_workloads_configuration_is_refused_there(shim):
    own = {"small_lm": {"hparams": {"learning_rate": 0.02}, "tuning_trials": 21}}
    Path("rival.json").write_text(json.dumps({"submission_path": "muon", "workloads": own}))
    printed = shim("study", "--submissions=rival.json", "--workloads=digits", status=2)
    assert "has no configuration for digits" in printed

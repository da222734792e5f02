"""`cost` against sums worked by hand, and against the bounds that our submissions keep."""

import dataclasses
import functools
import json
import math
import types

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from algoperf_shim.cost import topology
from algoperf_shim.cost.estimate import estimate
from algoperf_shim.cost.facts import official_facts
from algoperf_shim.cost.memory import memory_of, official_trial
from algoperf_shim.cost.timing import measure
from algoperf_shim.runner.plan.loading import LoadedSubmission, builtin_names, load_submission
from submissions.core import Settings, Submission

from ..support import ROOT, read_csv

pytestmark = pytest.mark.once

SIDE, LAYERS = 512, 8
WEIGHT_BYTES = 4 * LAYERS * SIDE**2
SQUARES = dataclasses.replace(
    official_facts()["wmt"],
    parameters={f"layer_{number}/kernel": ["WEIGHT", SIDE, SIDE] for number in range(LAYERS)},
)


def with_direction(direction):
    """A submission whose step for each leaf is `direction(gradient, count of updates)`."""

    def build(s, context):
        return context.descend(
            optax.stateless_with_tree_map(lambda g, _: direction(g, context.step))
        )

    return LoadedSubmission("own", Submission(Settings, build), None)


def test_nadamw_makes_eight_passes_over_the_weights_and_adds_nothing():
    # It reads the gradient for its norm; then the gradient, two moments and the weights; and it
    # writes those three.
    found = estimate(load_submission("nadamw"), None, SQUARES)
    assert found.update.totals.traffic_bytes == pytest.approx(8 * WEIGHT_BYTES, rel=1e-3)
    assert (found.memory.held, found.added_fraction) == (
        pytest.approx(3 * WEIGHT_BYTES, rel=1e-3),
        0,
    )
    assert found.update.stalls == found.update.totals.collective_bytes == 0


def test_sprint_does_a_quarter_of_six_products_and_gathers_the_weights_once():
    found = estimate(load_submission("sprint"), {"precondition_frequency": 10**6}, SQUARES)
    assert found.update.totals.flops == pytest.approx(6 * 2 * SIDE**3 * LAYERS / 4)
    assert found.update.totals.collective_bytes == pytest.approx(0.75 * WEIGHT_BYTES)
    # The evaluated weights are whole. Two moments, two factors, two bases, the average and the
    # training weights are split.
    assert found.memory.held == pytest.approx((1 + 8 / 4) * WEIGHT_BYTES, rel=1e-3)


@settings(max_examples=4)
@given(st.sampled_from([1, 2, 7, 25, 100]), st.integers(1, 3))
def test_a_users_own_branch_stalls_always_and_works_when_it_is_due(interval, repeats):
    def direction(g, count):
        def work(g):
            return jax.lax.fori_loop(0, repeats, lambda _, x: jnp.linalg.qr(x)[0], g)

        return jax.lax.cond(count % interval == 0, work, lambda g: g, g)

    update = estimate(with_direction(direction), None, SQUARES).update
    assert update.stalls == 1
    assert update.totals.serial_kernels == pytest.approx(LAYERS * repeats / interval)


@pytest.mark.parametrize(
    "direction",
    [
        lambda g, _: jax.lax.while_loop(lambda x: abs(x).max() > 1, lambda x: x / 2, g),
        lambda g, _: jax.pure_callback(abs, jax.ShapeDtypeStruct(g.shape, g.dtype), g),
        lambda g, _: jax.lax.cond(g.sum() > 0, jnp.sign, jnp.tanh, g),
    ],
    ids=["while_loop", "callback", "branch on the data"],
)
def test_other_waits_are_found(direction):
    assert estimate(with_direction(direction), None, SQUARES).update.stalls == 1


def test_announced_work_stalls_twice_an_interval():
    update = estimate(load_submission("soap"), {"precondition_frequency": 20}, SQUARES).update
    assert update.stalls == pytest.approx(2 / 20, rel=0.01)
    assert update.totals.serial_kernels == pytest.approx(2 * LAYERS / 4 / 20)


def test_a_second_pass_costs_a_step():
    assert estimate(load_submission("sam"), None, SQUARES).added_fraction == pytest.approx(
        1, abs=0.01
    )


def test_measure_times_the_update_and_its_periodic_work():
    small = dataclasses.replace(SQUARES, parameters={"layer/kernel": ["WEIGHT", 32, 32]})
    soap, keys = load_submission("soap"), {"precondition_frequency": 10}
    times = measure(soap, keys, estimate(soap, keys, small))
    assert 0 < times.seconds < math.inf and 0 < times.baseline_seconds < math.inf


def test_the_command_writes_a_row_for_each_workload(shim):
    example = ROOT / "examples" / "my_optimizer.py"
    printed = shim("cost", example, "--workloads=ogbg,criteo1tb", "--output_dir=out", "--quick")
    rows = read_csv("out/cost.csv")
    assert [row["workload"] for row in rows] == ["ogbg", "criteo1tb"] and "criteo1tb" in printed
    for row, logged in zip(rows, (191, 901), strict=True):
        assert float(row["added_share"]) == pytest.approx(float(row["added_ms"]) / logged, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a submission"),
        (["sprint", "--quick", "--compile"], "Keep one"),
        (["sprint", "--workloads=wtm"], "Did you mean wmt"),
        (["sprint", "--hparam=shard=1"], "'sharding'"),
        (["nadamw", "--hparam=grad_accumulation_steps=5"], "On criteo1tb: grad_accumulation"),
        ([ROOT / "tests" / "authoring" / "handwritten.py"], "has a step of its own"),
    ],
)
def test_bad_input_is_explained(shim, arguments, message):
    assert message in shim("cost", *arguments, status=2)


@pytest.mark.parametrize(
    ("platform", "message"),
    [("darwin", "wheels for Linux only"), ("linux", "pip install '.[a100]'")],
)
def test_without_the_compiler_it_says_why(shim, monkeypatch, platform, message):
    monkeypatch.setattr(topology, "sys", types.SimpleNamespace(platform=platform))
    monkeypatch.setattr(topology, "JAX_VERSION", "0.0")
    assert message in shim("cost", "nadamw", "--compile", status=2)
    assert message in shim("cost", "nadamw", "--workloads=criteo1tb")


def test_kept_batches_count_where_they_lie_on_the_devices():
    def resident(name, workload):
        return memory_of(
            official_trial(load_submission("nadamw"), name, official_facts()[workload])
        )

    for workload, batch_bytes in (
        ("librispeech_conformer", 256 / 4 * 2 * 4 * (320_000 + 256)),
        ("imagenet_resnet", 1024 / 4 * 4 * (224 * 224 * 3 + 1)),
        ("imagenet_vit", 0),  # Without batch norm, no batch is kept.
    ):
        plain, averaged = (resident(keys, workload) for keys in ({}, {"weight_average": "ema"}))
        kept = averaged.training - plain.training - plain.weights
        assert kept == pytest.approx(8 * batch_bytes, abs=100)


def test_the_shipped_shapes_are_the_official_ones(test_files):
    theirs = json.loads((test_files / "upstream" / "workloads.json").read_text())
    for name, facts in official_facts().items():
        expected = {path: [kind, *shape] for path, shape, kind in theirs[name]["params"]}
        assert (facts.parameters, facts.step_hint) == (expected, theirs[name]["step_hint"])


@functools.cache
def official(path, workload):
    return estimate(load_submission(str(path)), None, official_facts()[workload])


def test_the_quick_answer_sees_what_does_not_fit():
    facts = official_facts()["finewebedu_lm"]
    whole = official_trial(load_submission("sprint"), {"sharding": "replicated"}, facts)
    sam = dataclasses.replace(official_trial(load_submission("sam"), None, facts), batch_size=64)
    assert memory_of(whole).spare < 0 and memory_of(sam, passes=2).spare < 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "most"), [("sprint", 0.05), ("muon", 0.05), ("soap", 0.15), ("shampoo", 0.15)]
)
def test_the_matrix_submissions_keep_their_bounds_on_all_nine(name, most):
    found = {workload: official(name, workload) for workload in official_facts()}
    assert {key: x.added_fraction for key, x in found.items() if x.added_fraction > most} == {}
    assert min(x.memory.spare for x in found.values()) >= 2e9


@pytest.mark.slow
@pytest.mark.parametrize("name", builtin_names())
def test_every_submission_fits_on_all_nine(name):
    def kind(configuration):  # Of all fractions, only that of dropout can change a size.
        sizes = {key: value for key, value in configuration.items() if not isinstance(value, float)}
        return str(sizes), bool(configuration.get("dropout_rate"))

    submission = load_submission(name)
    configurations = json.loads(submission.search_space.read_text())
    for configuration in (
        {},
        *{kind(configuration): configuration for configuration in configurations}.values(),
    ):
        for facts in official_facts().values():
            # Naming `roles` saves the trace that finds out whether the algorithm reads them.
            trial = official_trial(submission, {"roles": {}, **configuration}, facts)
            assert memory_of(trial, 1 + (name == "sam")).spare >= 2e9, (configuration, facts.name)
    # Where memory is tightest, the update's own buffers are counted too.
    assert official(name, "finewebedu_lm").memory.spare >= 2e9

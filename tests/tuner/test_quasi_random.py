"""The search itself, on functions whose best configuration is known."""

import itertools
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim.results.targets import SUITE_FILE
from algoperf_shim.runner.plan.loading import builtin_names, load_submission
from algoperf_shim.runner.plan.run_configs import resolved_for
from algoperf_shim.runner.plan.search_space import Choice, Range, SearchSpace
from algoperf_shim.tuner import selection
from algoperf_shim.tuner.quasi_random import Result, best_of, edges, explore, should_prune
from algoperf_shim.tuner.ranges import BATCH_SIZE, around_defaults, space_of

from ..support import TOY

RANGES = around_defaults(load_submission("nadamw"), TOY, 600)


def search(axes, optimum, budget=None):
    def attempt(configuration):
        return Result(
            configuration, 0, sum(math.log(configuration[k] / v) ** 2 for k, v in optimum.items())
        )

    results = explore(space_of(axes, {}, (), False, budget or 24), budget, attempt)
    return best_of(results).configuration, [result.configuration for result in results]


@pytest.mark.parametrize("name", ["mri", "shakespeare", "tox21"])
def test_it_tries_the_configurations_that_the_stored_baseline_came_from(name):
    stored = json.loads(SUITE_FILE.read_text())[name]
    best, tried = search(RANGES, stored["hparams"])
    assert best == stored["hparams"] and len(tried) == stored["tuning_trials"]
    assert {k: [min(p[k] for p in tried), max(p[k] for p in tried)] for k in RANGES} == stored[
        "ranges_tried"
    ]


def test_it_follows_an_optimum_out_of_the_default_range_but_not_out_of_the_users():
    best, tried = search({"rate": Range(0.001, 0.1)}, {"rate": 0.25})
    assert best["rate"] == pytest.approx(0.25, rel=0.1) and not edges(best, tried)
    assert 24 < len(tried) <= 48
    best, tried = search({"rate": Range(0.001, 0.1, True, 0.001, 0.1)}, {"rate": 0.25})
    assert best == {"rate": 0.1} and edges(best, tried) == [("rate", "highest")]
    assert len(tried) == 24
    best, tried = search({"rate": Range(0.001, 0.1)}, {"rate": 1e9})
    assert len(tried) == 48 and edges(best, tried) == [("rate", "highest")]


def test_zero_and_text_are_no_edges():
    tried = [{"dropout": d, "schedule": s, "clip": None} for d in (0, 0.1) for s in "ab"]
    assert edges(tried[0], tried) == [] and edges(tried[2], tried) == [("dropout", "highest")]


@given(st.floats(1e-12, 1e6), st.floats(1.0001, 1e6), st.booleans(), st.integers(1, 30))
def test_a_budget_is_spent_on_distinct_configurations_within_the_range(low, ratio, log, budget):
    axis = Range(low, low * ratio, log, low, low * ratio)
    values = [configuration["x"] for configuration in search({"x": axis}, {"x": low}, budget)[1]]
    assert len(set(values)) == len(values) == budget
    assert all(low <= value <= low * ratio for value in values)


def test_a_grid_tries_each_combination_once():
    axes = {"a": Choice([1, 2, 3, 2]), "b": Choice(list(range(9))), "c": Choice([7, 8])}
    space = space_of(axes, {"c": 0}, [16, 32], True, 24)
    got = sorted((p["a"], p["b"], p["c"], p[BATCH_SIZE]) for p in space.listed)
    assert got == list(itertools.product((1, 2, 3), range(9), [0], (16, 32)))
    assert len(search({"a": Choice([1, 2, 3, 4, 5])}, {"a": 2})[1]) == 5
    sampled = search({key: Choice([1, 2, 3]) for key in "abc"}, {"a": 2})[1]
    assert len({tuple(configuration.values()) for configuration in sampled}) == len(sampled) == 24


@pytest.mark.parametrize("name", builtin_names())
def test_the_default_ranges_hold_the_default_learning_rate_and_stay_valid_when_extended(name):
    submission = load_submission(name)
    space = SearchSpace(around_defaults(submission, TOY, 600))
    rate = resolved_for(submission.definition.settings(), TOY, 600).learning_rate
    assert space.axes["learning_rate"].low < rate < space.axes["learning_rate"].high
    assert len(space.varied) >= 4
    for u in (-0.6, 1.6):
        assert submission.check(space.at([u] * len(space.varied)), name)


def test_a_trial_is_hopeless_only_behind_the_median_and_the_leader():
    earlier = [{1: 5, 5: 3, 6: 3}, {1: 6, 5: 2, 6: 2}, {1: 7, 5: 4, 6: 4}]
    assert should_prune(1, 6.5, earlier) and not should_prune(1, 6, earlier)
    assert not should_prune(1, 99, earlier[:2]) and not should_prune(5, 99, earlier)
    assert not should_prune(1, 8, [*earlier, {1: 9, 6: 1}])  # The best so far was slow to start.


def table(*losses):
    return [[Result({"x": x}, 0, loss) for x, loss in enumerate(row)] for row in losses]


def test_the_configuration_for_all_does_not_depend_on_a_metrics_scale():
    results = table([1000, 2000, 3000, 4000], [0.4, 0.2, 0.3, 0.1])
    assert selection.best_for_all(results) == {"x": 1}
    results[1][1] = Result({"x": 1}, 1, math.inf)
    assert selection.best_for_all(results) != {"x": 1}


def test_five_configurations_hold_each_workloads_best_and_then_its_second():
    results = table([1, 2, 4, 5, 6, 7, 3], [6, 7, 5, 4, 2, 1, 3])
    chosen = [configuration["x"] for configuration in selection.covering(results, {"x": 6})]
    assert chosen[0] == 6 and set(chosen[1:3]) == {0, 5} and set(chosen[3:]) == {1, 4}


def test_the_middle_of_the_best_configurations_is_a_candidate():
    space = SearchSpace({"rate": Range(1e-4, 1)})
    winners = [{"rate": rate} for rate in (0.001, 0.1)]
    assert [p["rate"] for p in selection.candidates(space, winners)] == [0.001, 0.1, 0.01]

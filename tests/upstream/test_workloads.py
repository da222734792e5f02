"""The step on the official workloads, at their real shapes and batch sizes, traced but not run."""

import json

import jax
import numpy as np
import pytest

from algoperf_shim import spec
from algoperf_shim.authoring.explain import size_in_bytes
from algoperf_shim.runner.plan.loading import builtin_names
from submissions import nadamw
from submissions.core import init_state
from submissions.core.features.batches import has_statistics
from submissions.core.features.evaluation import add_statistics
from submissions.core.features.output_layers import output_layers, trace_of
from submissions.core.settings import resolve_settings
from submissions.core.trial import Trial
from submissions.core.workload import objective_of

from ..support import ROOT, submission
from . import official

pytestmark = pytest.mark.slow
OUTPUT_LAYERS = {
    "criteo1tb": "Dense_7/kernel",
    "fastmri": "Conv_0/kernel",
    "finewebedu_lm": "embed/embedding",
    "imagenet_vit": "head/kernel",
    "ogbg": "Dense_15/kernel",
    "ogbg_model_size": "Dense_18/kernel",
    "wmt": "shared_embedding/embedding",
}


def trace(name, workload_name, keys):
    module = submission(name)
    workload, params, model_state = official.abstract_model(workload_name)
    batch = official.abstract_batch(workload_name, module.get_batch_size(workload_name))
    trial = Trial(module.SUBMISSION, workload, keys, params)
    state = jax.eval_shape(init_state, trial.config, params)
    assert size_in_bytes((state, params, model_state)) < 20e9  # Half of an A100.
    if trial.config.evaluates_other_weights and has_statistics(model_state):
        arguments = (params, model_state, batch, jax.random.PRNGKey(0), np.float32(0))
        refreshed, _ = jax.eval_shape(add_statistics, trial.config, *arguments)
        assert jax.tree.map(np.shape, refreshed) == jax.tree.map(np.shape, model_state)
    return (state, params, model_state), trial.trace(
        params, model_state, batch, jax.random.PRNGKey(0)
    )


@pytest.mark.parametrize("name", builtin_names())
@pytest.mark.parametrize("workload", official.SCORED)
def test_the_step_traces(name, workload):
    carry, traced = trace(name, workload, {"dropout_rate": 0.1, "label_smoothing": 0.1})
    before, after = (
        jax.tree.map(lambda x: (x.shape, x.dtype), t) for t in (carry, traced.out_info[:3])
    )
    assert after == before


@pytest.mark.parametrize("name", official.SCORED)
def test_sprints_point_for_resnet_traces_on_every_workload(name):
    points = json.loads((ROOT / "hparams" / "sprint.json").read_text())
    (keys,) = (point for point in points if point["norm_batch_size"])
    carry, traced = trace("sprint", name, keys)
    assert jax.tree.structure(traced.out_info[:3]) == jax.tree.structure(carry)


@pytest.mark.parametrize("name", [*official.SCORED, "ogbg_model_size"])
def test_the_trace_shows_the_output_layer(name):
    workload, params, model_state = official.abstract_model(name)
    batch = official.abstract_batch(name, nadamw.get_batch_size(name))
    objective = objective_of(
        workload, resolve_settings(nadamw.SUBMISSION.settings, None, workload, params)
    )
    found = output_layers(trace_of(objective, params, batch, model_state), params, batch)
    assert found == {OUTPUT_LAYERS.get(name, "Dense_0/kernel")}


@pytest.mark.parametrize("workload", official.SCORED)
def test_the_step_lowers_with_split_weights(workload):
    text = trace("sprint", workload, {"sharding": "full"})[1].lower().as_text()
    assert f"mhlo.num_partitions = {jax.device_count()} " in text


@pytest.mark.parametrize("workload", official.SCORED)
def test_accumulation_and_averaging_trace(workload):
    carry, traced = trace(
        "nadamw", workload, {"grad_accumulation_steps": 4, "weight_average": "window"}
    )
    assert jax.tree.structure(traced.out_info[:3]) == jax.tree.structure(carry)


def test_the_variant_that_needs_a_static_dropout_rate_traces():
    carry, traced = trace("nadamw", "criteo1tb_resnet", {"dropout_rate": 0.1})
    assert jax.tree.structure(traced.out_info[:3]) == jax.tree.structure(carry)


def test_batch_sizes_are_the_baselines():
    from algorithms.baselines.external_tuning import jax_nadamw_full_budget as baseline

    for name in official.REGISTRY.keys() - {"cifar"}:
        base = (
            name
            if name.endswith(("resnet_silu", "resnet_gelu"))
            else official.workloads.get_base_workload_name(name)
        )
        assert nadamw.get_batch_size(name) == baseline.get_batch_size(base)


def test_the_shims_spec_has_the_official_names():
    theirs = official.runner.spec
    for name in ("LossType", "ForwardPassMode", "ParameterType"):
        ours, wanted = ({m.name: m.value for m in getattr(s, name)} for s in (spec, theirs))
        assert ours == wanted
    assert spec.Workload.__abstractmethods__ == theirs.Workload.__abstractmethods__
    assert set(dir(theirs.Workload)) <= set(dir(spec.Workload))

"""The step on the official workloads, at their real shapes and batch sizes, traced but not run."""

import jax
import pytest

from algoperf_shim import spec
from algoperf_shim.runner.submission import builtin_names
from submissions import nadamw

from ..support import submission
from . import official

pytestmark = pytest.mark.slow


def trace(name, workload_name, keys):
    module = submission(name)
    workload, params, model_state = official.abstract_model(workload_name)
    batch = official.abstract_batch(workload_name, module.get_batch_size(workload_name))
    trial = module.SUBMISSION._trial(workload, keys)
    carry = (jax.eval_shape(trial.init, params, model_state), params, model_state)
    return carry, trial.trace(carry, batch, jax.random.PRNGKey(0))


@pytest.mark.parametrize("name", builtin_names())
@pytest.mark.parametrize("workload", official.SCORED)
def test_the_step_traces(name, workload):
    carry, traced = trace(name, workload, {"dropout_rate": 0.1, "label_smoothing": 0.1})
    before, after = (
        jax.tree.map(lambda x: (x.shape, x.dtype), t) for t in (carry, traced.out_info[:3])
    )
    assert after == before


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

"""Low precision on the official models."""

from importlib import import_module

import jax
import numpy as np
import pytest

from algoperf_shim.authoring.explain import list_operations
from submissions import nadamw, precision
from submissions.core import Settings, StepConfig, init_state
from submissions.core.step import Carry, compute_gradients
from submissions.core.workload import objective_of

from ..lowered import flops_by_type, low_share
from . import official
from .test_workloads import trace

pytestmark = pytest.mark.slow


def front_end_flops(name):
    """The speech models' preprocessor, lowered on its own."""
    if not name.startswith("librispeech"):
        return 0
    module = import_module(
        "algoperf.workloads.librispeech_conformer.librispeech_jax.librispeech_preprocessor"
    )
    front_end = module.MelFilterbankFrontend(
        module.LibrispeechPreprocessingConfig(),
        per_bin_mean=module.LIBRISPEECH_MEAN_VECTOR,
        per_bin_stddev=module.LIBRISPEECH_STD_VECTOR,
    )
    inputs = official.abstract_batch(name, 256)["inputs"]
    return sum(flops_by_type(jax.jit(front_end.apply).trace({}, *inputs)).values())


@pytest.mark.parametrize("mode", precision.MODES[1:])
@pytest.mark.parametrize("name", official.SCORED)
def test_99_percent_of_the_flops_are_low_precision(name, mode):
    totals = flops_by_type(trace("nadamw", name, {"precision": mode, "fp8_scaling": "delayed"})[1])
    everything = low_share(totals)
    totals["f32", "f32"] -= front_end_flops(name)
    in_fp8 = sum(n for types, n in totals.items() if "f8" in types[0]) / sum(totals.values())
    print(
        f"{name} in {mode}: {low_share(totals):.3%} low, {in_fp8:.1%} fp8; of all: {everything:.3%}"
    )
    assert 0.99 <= low_share(totals) <= 1


def first_gradient(workload, keys, params, model_state, batch):
    config = StepConfig.create(nadamw.SUBMISSION, workload, params, keys)

    def gradient(config, params, model_state, batch):
        carry = Carry(init_state(config, params), params, model_state)
        return compute_gradients(config, carry, batch, jax.random.PRNGKey(0))

    return jax.jit(gradient)(config, params, model_state, batch)


@pytest.mark.parametrize("name", ["librispeech_conformer", "librispeech_deepspeech"])
def test_speech_losses_stay_within_two_percent(name):
    workload = official.workload_class(name)()
    key, rng = jax.random.PRNGKey(0), np.random.default_rng(0)
    params, model_state = workload.init_model_fn(key)
    audio = (3000 * rng.normal(size=(16, 16_000))).astype("f")  # At the scale of 16-bit samples.
    tokens = rng.integers(1, 1024, (16, 8)).astype("f")
    batch = {"inputs": (audio, np.zeros_like(audio)), "targets": (tokens, np.zeros_like(tokens))}
    losses = {
        mode: float(first_gradient(workload, {"precision": mode}, params, model_state, batch).loss)
        for mode in precision.MODES
    }
    gaps = {mode: abs(loss / losses["float32"] - 1) for mode, loss in losses.items()}
    print(f"{name}: loss gaps", {mode: f"{gap:.3%}" for mode, gap in gaps.items()})
    assert all(0 < gaps[mode] < 0.02 for mode in precision.MODES[1:])
    operations = list_operations(
        objective_of(workload, Settings()), precision.MODES[-1], params, batch, model_state
    )
    assert {op.mode for op in operations if "Frontend" in op.name} == {"float32"}


def test_criteos_gradient_lands_on_the_same_rows_of_its_table():
    workload = type(
        "Narrow",
        (official.workload_class("criteo1tb"),),
        {"embed_dim": 4, "mlp_bottom_dims": (16, 4)},
    )()
    key, rng = jax.random.PRNGKey(0), np.random.default_rng(0)
    params, _ = workload.init_model_fn(key)
    ids = rng.integers(2**21, 2**22, (16, 26))
    inputs = np.concatenate([rng.normal(size=(16, 13)), ids], axis=1).astype("f")
    batch = {"inputs": inputs, "targets": np.ones(16, "f")}
    for mode in precision.MODES:
        keys = {"precision": mode, "loss_scale": 1024}
        table = first_gradient(workload, keys, params, None, batch).grads["embedding_table"]
        assert set(np.flatnonzero(np.any(table, axis=1))) == set(ids.flat)

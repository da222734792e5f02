"""The four reference algorithms against their formulas, worked in float64 NumPy."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from algoperf_shim import spec

from ..support import TOY, Run
from ..toy import make_batch

pytestmark = pytest.mark.devices

RATE, B1, B2, DECAY, CLIP, SMOOTHING, DROPOUT = 0.02, 0.8, 0.95, 0.3, 0.6, 0.1, 0.25


@jax.jit
@jax.value_and_grad
def mean_loss(params, model_state, batch, rng):
    mode = spec.ForwardPassMode.TRAIN
    logits, _ = TOY.model_fn(params, batch, model_state, mode, rng, True, DROPOUT)
    return (
        TOY.loss_fn(batch["targets"], logits, batch["weights"], SMOOTHING)["summed"]
        / batch["weights"].sum()
    )


@pytest.mark.parametrize("mask", ["all", "matrices"])
@pytest.mark.parametrize("name", ["adamw", "nadamw", "momentum", "nesterov"])
def test_follows_the_formula(name, mask):
    keys = {
        "learning_rate": RATE,
        "beta1": B1,
        "beta2": B2,
        "weight_decay": DECAY,
        "weight_decay_mask": mask,
        "grad_clip": CLIP,
        "label_smoothing": SMOOTHING,
        "dropout_rate": DROPOUT,
        "schedule": "constant",
        "warmup_steps": 4,
    }
    run = Run(name, keys)
    _, start, model_state = run.snapshot()
    p, unravel = ravel_pytree(start)
    decayed = jax.tree.map(lambda x: np.full(x.shape, mask == "all" or x.ndim > 1), start)
    decay = DECAY * np.asarray(ravel_pytree(decayed)[0], float)
    p, m, v, logged = np.asarray(p, float), 0, 0, []
    for t in range(1, 31):
        rng = np.array([0, t - 1], np.uint32)
        loss, g = mean_loss(unravel(p.astype("f")), model_state, make_batch(t - 1), rng)
        g = np.asarray(ravel_pytree(g)[0], float)
        logged.append((float(loss), norm := np.linalg.norm(g)))
        g *= min(CLIP / (norm + 1e-6), 1)
        if "adam" in name:
            m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * g * g
            top = B1 * m + (1 - B1) * g if name == "nadamw" else m
            direction = top / (1 - B1**t) / (np.sqrt(v / (1 - B2**t)) + 1e-8) + decay * p
        else:
            g += decay * p
            m = B1 * m + g
            direction = g + B1 * m if name == "nesterov" else m
        p -= RATE * min((t - 1) / 4, 1) * direction

    run.train(30).prepare_for_eval()
    np.testing.assert_allclose(ravel_pytree(run.params)[0], p, atol=1e-5)
    rows = [(row["loss"], row["grad_norm"]) for row in run.log.rows.values()]
    np.testing.assert_allclose(rows, logged, rtol=1e-4)
    assert max(norm for _, norm in logged) > CLIP

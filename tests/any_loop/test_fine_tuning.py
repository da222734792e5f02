import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from algoperf_shim import api
from submissions import optim
from submissions.optim.fine_tuning import is_fine_tuning

from ..support import assert_close

SHAPES = [(16, 16), (300, 24), (48, 512)]
INITIALIZERS = {
    "normal": nn.initializers.lecun_normal(),
    "positive": nn.initializers.uniform(1),
    "orthogonal": nn.initializers.orthogonal(),
    "ones": nn.initializers.ones,
    "identity": lambda key, shape: np.eye(*shape, dtype="f"),
    "uneven parts": lambda key, shape: (
        jax.random.normal(key, shape) * np.geomspace(1, 100, shape[1], dtype="f")[None]
    ),
}


def looks_trained(*matrices, name="layer"):
    params = {f"{name}_{chr(97 + n)}": matrix for n, matrix in enumerate(matrices)}
    return is_fine_tuning(params, optim.find_roles(params))


@pytest.mark.parametrize("draw", INITIALIZERS.values(), ids=INITIALIZERS)
def test_no_way_of_drawing_weights_passes_for_training(draw):
    keys = map(jax.random.key, range(5))
    assert not any(looks_trained(draw(key, shape)) for key in keys for shape in SHAPES)


def test_weights_with_a_learnt_part_do_whatever_their_names():
    normal = np.random.default_rng(0).standard_normal
    fresh, learnt = normal((64, 64), "f"), normal((64, 4), "f") @ normal((4, 64), "f") / 3
    assert looks_trained(fresh + learnt, fresh + learnt, fresh)
    assert not looks_trained(fresh + learnt, fresh, fresh)
    assert not any(looks_trained(fresh, name=name) for name in ("lora", "input_adapter"))


def test_low_rank_adapters_are_known_by_their_values():
    normal = np.random.default_rng(0).standard_normal
    down, up = normal((64, 4), "f"), np.zeros((4, 64), "f")
    assert looks_trained(down, up, down, up) and looks_trained(down, up, down, up, down)
    assert not looks_trained(down, down.T, down, down.T)
    assert not looks_trained(down, up)  # An autoencoder whose decoder starts at zero.
    wide = normal((16, 64), "f")  # Residual blocks whose last layers start at zero.
    assert not looks_trained(wide, 0 * wide.T, wide, 0 * wide.T)


@pytest.mark.parametrize("wrap", [lambda init: init, jax.jit], ids=["eager", "jit"])
def test_fine_tuning_shortens_all_steps_but_a_new_heads_and_says_so(wrap, caplog):
    normal = np.random.default_rng(0).standard_normal
    learnt = normal((32, 32), "f") + normal((32, 2), "f") @ normal((2, 32), "f")
    params = {"body": learnt, "head": normal((32, 8), "f")}

    def first_step(**keys):
        optimizer = optim.sprint(100, optax.constant_schedule(0.01), **keys)
        return optimizer.update(params, wrap(optimizer.init)(params), params)[0]

    usual = first_step(fine_tuning=False)
    assert not caplog.text
    found = first_step()
    jax.effects_barrier()
    assert caplog.text.count("Sprint is fine-tuning") == 1
    assert_close(found, {"body": 0.05 * usual["body"], "head": usual["head"]}, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.optimized
def test_sprint_fine_tunes_as_well_as_a_tuned_nadamw(data_dir, tmp_path, other_peoples_code):
    keys = {"data_dir": data_dir, "experiment_dir": tmp_path, "eval_period_steps": 120}
    rivals, here = ["sprint", "tuned_nadamw"], api.Launch(jobs=0)
    done = api.study(
        rivals, "new_classes", num_studies=1, stop_at_target=False, launch=here, **keys
    )
    ours, theirs = (row["validation"] for row in done.rows)
    assert ours < 1.02 * theirs

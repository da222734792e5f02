import flax.linen as nn
import jax
import numpy as np
import pytest

from algoperf_shim import api
from submissions import optim
from submissions.optim.pretrained import is_fine_tuning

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


def test_weights_with_a_learnt_part_do_and_so_do_adapters():
    normal = np.random.default_rng(0).standard_normal
    fresh, learnt = normal((64, 64), "f"), normal((64, 4), "f") @ normal((4, 64), "f") / 3
    assert looks_trained(fresh + learnt, fresh + learnt, fresh)
    assert not looks_trained(fresh + learnt, fresh, fresh)
    assert looks_trained(fresh, name="lora") and not looks_trained(fresh, name="floral")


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

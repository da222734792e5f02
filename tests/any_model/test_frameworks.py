"""One transformer takes the same steps in every library, in a submission and in a plain loop."""

import dataclasses
import functools
import inspect

import jax
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

from submissions import optim
from submissions.optim.paths import named_leaves

from ..support import Run
from . import transformers
from .plain import Plain, squared_error
from .transformers import KINDS, MODELS, SHAPES, WEIGHTS, make_batch

pytestmark = pytest.mark.usefixtures("other_peoples_code")
STEPS, TOTAL_STEPS = 12, Plain.step_hint
# In larger blocks, rounding picks some of this model's eigenbases.
SPRINT = {"max_preconditioner_dim": 2}
KEYS = {"muon": {"newton_schulz_dtype": "float32"}, "sprint": SPRINT}


@pytest.mark.parametrize("library", MODELS)
def test_roles(library):
    model = MODELS[library]()
    roles = jax.tree.leaves(optim.find_roles(model.params))
    for leaf, role in zip(named_leaves(model.params), roles, strict=True):
        name = model.names[leaf.path][0]
        kind = KINDS.get(name.rstrip("01"), "hidden")
        assert (role.kind, role.fold) == (kind, SHAPES[name] if kind == "hidden" else None), name
        assert not role.is_matrix or dataclasses.replace(role, kind="hidden").fold == SHAPES[name]


@functools.cache
def submitted(name, library):
    """Returns the training weights and the evaluated ones."""
    model = MODELS[library]()
    run = Run(name, KEYS[name], Plain(model.filled(), model.apply), make_batch).train(STEPS)
    return model.weights(run.params), model.weights(run.prepare_for_eval().params)


def assert_same_steps(actual, expected, optimizer):
    """Compares each parameter's distance from the other run with how far it has moved."""
    for name, start in WEIGHTS.items():
        gap, moved = (np.linalg.norm(x - expected[name]) for x in (actual[name], start))
        assert gap < 0.001 * moved, (optimizer, name, gap / moved)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("library", list(MODELS)[1:])
@pytest.mark.parametrize("name", KEYS)
def test_a_submission_takes_the_same_steps(name, library):
    assert_same_steps(submitted(name, library)[0], submitted(name, "linen")[0], name)


def loss_of(apply, params, batch):
    return squared_error(apply(params, batch["inputs"]), batch["targets"])


def in_train_state(model, optimizer):
    state = TrainState.create(apply_fn=model.apply, params=model.filled(), tx=optimizer)

    @jax.jit
    def step(state, batch):
        grads = jax.grad(loss_of, 1)(model.apply, state.params, batch)
        return state.apply_gradients(grads=grads)

    for index in range(STEPS):
        state = step(state, make_batch(index))
    return state.params, state.opt_state


def in_nnx(model, optimizer):
    nnx, module = transformers.nnx_module()
    nnx.update(module, model.filled())
    optimizer = nnx.Optimizer(module, optimizer, wrt=nnx.Param)
    takes_model = "model" in inspect.signature(optimizer.update).parameters  # From flax 0.11 on.

    @nnx.jit
    def step(module, optimizer, batch):
        loss, grads = nnx.value_and_grad(loss_of, argnums=1)(
            lambda module, x: module(x), module, batch
        )
        optimizer.update(*[module] * takes_model, grads, value=loss)

    for index in range(STEPS):
        step(module, optimizer, make_batch(index))
    return nnx.state(module, nnx.Param), optimizer.opt_state


def in_equinox(model, optimizer):
    import equinox as eqx

    @eqx.filter_jit
    def step(params, state, batch):
        loss, grads = eqx.filter_value_and_grad(lambda params: loss_of(model.apply, params, batch))(
            params
        )
        updates, state = optimizer.update(grads, state, params, value=loss)
        return eqx.apply_updates(params, updates), state

    carry = model.filled(), optimizer.init(model.filled())
    for index in range(STEPS):
        carry = step(*carry, make_batch(index))
    return carry


LOOPS = {"scanned": in_train_state, "nnx": in_nnx, "equinox": in_equinox}


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("library", LOOPS)
def test_sprint_in_a_plain_loop_follows_the_submission(library):
    model = MODELS[library]()
    params, state = LOOPS[library](model, optim.sprint(TOTAL_STEPS, **SPRINT))
    training, evaluated = submitted("sprint", "linen")
    assert_same_steps(model.weights(params), training, "sprint")
    assert_same_steps(model.weights(optim.averaged_params(state, params)), evaluated, "sprint")


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "library", "options", "keys"),
    [
        ("muon", "equinox", {"dtype": "float32"}, KEYS["muon"]),
        (
            "soap",
            "nnx",
            {"basis_interval": 5, "block_size": 2},  # In larger blocks, rounding picks some bases.
            {"precondition_frequency": 5, "max_preconditioner_dim": 2},
        ),
        (
            "shampoo",
            "scanned",
            {"root_interval": 5, "block_size": 2},
            {"precondition_frequency": 5, "max_preconditioner_dim": 2},
        ),
    ],
)
def test_the_other_one_line_optimizers_follow_their_submissions(name, library, options, keys):
    model = MODELS[library]()
    params, _ = LOOPS[library](model, getattr(optim, name)(TOTAL_STEPS, **options))
    run = Run(name, keys, Plain(model.filled(), model.apply), make_batch).train(STEPS)
    assert_same_steps(model.weights(params), model.weights(run.params), name)


def test_mistakes_in_a_plain_loop_are_named():
    params = {"w": np.ones((4, 4), "f")}
    with pytest.raises(ValueError, match="number of steps in the run"):
        optim.muon(1e-3)
    with pytest.raises(TypeError, match="no argument 'lr'"):
        optim.sprint(100, lr=0.1)
    with pytest.raises(ValueError, match="needs the parameters"):
        optim.sprint(100).update(params, None)
    with pytest.raises(ValueError, match="holds 0 averages"):
        optim.averaged_params(optax.sgd(0.1).init(params), params)

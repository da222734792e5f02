"""Optax's own optimizers, wrapped by `build`."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from algoperf_shim import spec
from algoperf_shim.workloads import digits
from submissions import optim
from submissions.core import AdamSettings, Settings, Submission
from submissions.optim.chains import with_named_extra_args

from ..support import Run, assert_close

pytestmark = pytest.mark.usefixtures("other_peoples_code")

# Functions that are no optimizer by themselves.
PARTS = ("scale_by_", "hutchinson", "normalize", "differentially_", "schedule_free_eval")
# It wants a gradient for each example, where the step has the batch's. The manual says so.
CANNOT = {"dpsgd"}
RATES = dict.fromkeys(["sgd", "noisy_sgd", "schedule_free_sgd", "sm3", "adagrad"], 0.1)
RATES |= dict.fromkeys(["adadelta", "lars", "dadapt_adamw", "prodigy", "momo", "dog", "dowg"], 1)
RATES |= {"optimistic_gradient_descent": 0.1, "lamb": 0.02, "fromage": 0.02, "adafactor": 0.02}
RATES |= {"novograd": 0.02, "muon": 0.02, "lars": 5, "simplified_ademamix": 1e-4, "galore": 0.01}
SPECIAL = {
    # It divides by the moment of earlier steps, which is 0 for a pixel that is seldom lit.
    "acprop": lambda f, rate: f(rate, eps=1e-3),
    "cocob": lambda f, rate: f(),
    "lbfgs": lambda f, rate: f(),
    "polyak_sgd": lambda f, rate: f(),
    "rprop": lambda f, rate: f(1e-3),
    "noisy_sgd": lambda f, rate: f(rate, 1e-4, 0.55, 0),
    "mechanize": lambda f, rate: f(optax.adam(1.0)),
    "reduce_on_plateau": lambda f, rate: optax.chain(optax.adam(rate), f()),
    "sam": lambda f, rate: f(optax.adam(rate), optax.chain(contrib.normalize(), optax.sgd(0.01))),
    "schedule_free": lambda f, rate: f(optax.adam(rate, b1=0), rate),
    "split_real_and_imaginary": lambda f, rate: f(optax.adam(rate)),
}
OPTIMIZERS = {
    name: function
    for module in (optax, contrib)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if module is contrib or function.__module__.endswith("alias")
    if not name.startswith(PARTS) and name not in CANNOT
}


@functools.cache
def digits_batches():
    workload = digits.Workload()
    queue = workload._build_input_queue(jax.random.PRNGKey(0), "train", None, 64)
    return workload, [next(queue) for _ in range(150)]


def train_digits(build, rate=3e-3):
    """Returns the validation accuracy after 150 steps, with a warm-up from a learning rate of 0."""
    workload, batches = digits_batches()
    keys = {"learning_rate": rate, "warmup_steps": 5}
    run = Run(Submission(AdamSettings, build), keys, workload, batches.__getitem__).train(150)
    assert run.state["skipped"] <= 1
    result = workload.eval_model(304, run.params, run.model_state, jax.random.PRNGKey(0), "", "", 0)
    return result["validation/accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_trains_digits(name):
    if (name, optax.__version__) == ("sam", "0.2.2"):
        pytest.skip("this release of optax calls a function that JAX 0.7 has removed")
    make = SPECIAL.get(name, lambda f, rate: f(rate))
    rate = RATES.get(name, 3e-3)
    assert train_digits(lambda s, x: make(OPTIMIZERS[name], x.learning_rate), rate) > 0.8


def after(build, steps=3, settings=AdamSettings, **keys):
    return Run(Submission(settings, build), {"warmup_steps": 0, **keys}).train(steps)


def test_optaxs_schedules_take_the_total_steps_and_the_settings():
    def build(s, x):
        return optax.sgd(optax.warmup_cosine_decay_schedule(0, s.learning_rate, 2, x.horizon))

    expected = after(lambda s, x: optax.sgd(x.learning_rate), warmup_steps=2, steps=30)
    assert_close(after(build, steps=30).params, expected.params, atol=1e-6)


def test_settings_are_plain_numbers_unless_the_author_declares_them_traced():
    seen = []

    def build(s, x):
        seen.append((type(s.beta1), type(x.horizon)))
        return x.descend()

    Run(Submission(AdamSettings, build), {})
    assert set(seen) == {(float, int)}
    Run(Submission(AdamSettings, build, traced=True), {})
    assert all(issubclass(kind, jax.core.Tracer) for kind in seen[-1])


@pytest.mark.slow
@pytest.mark.once
def test_extra_arguments_and_masks_pass_through_by_role_and_cautious():
    def by_loss(updates, state, params, *, value):  # It takes no other extra argument.
        return jax.tree.map(lambda u: u / value, updates), state

    scaled = optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), by_loss)

    def masked(x):
        any_extras = with_named_extra_args(scaled)  # Optax's own wrappers pass them all on.
        return optax.masked(any_extras, jax.tree.map(lambda role: role.kind != "bias", x.roles))

    inside = after(lambda s, x: x.descend(x.by_role(scaled, masked(x))))
    assert_close(inside.params, after(lambda s, x: x.descend(masked(x))).params, atol=1e-7)
    careful = after(lambda s, x: x.descend(optim.cautious(masked(x))))
    assert careful.state["skipped"] == 0


@pytest.mark.slow
@pytest.mark.once
def test_the_loss_function_is_that_of_the_gradient():
    def update(grads, state, params, *, value_fn, **_):
        return jax.grad(value_fn)(params), state

    again = optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)
    actual = after(lambda s, x: x.descend(x.by_role(again, again)), dropout_rate=0.5)
    assert_close(actual.params, after(lambda s, x: x.descend(), dropout_rate=0.5).params, atol=1e-6)


def test_the_random_key_is_new_at_each_step_and_a_typed_key_is_saved():
    def build(s, x):
        def update(grads, state, params):
            draws = state["draws"].at[x.step].set(jax.random.uniform(x.rng))
            return grads, {"key": jax.random.split(state["key"])[0], "draws": draws}

        start = {"key": jax.random.wrap_key_data(x.rng), "draws": jnp.zeros(4)}
        return x.descend(optax.GradientTransformation(lambda _: start, update))

    run = after(build, 2).prepare_for_eval()
    resumed = run.resumed().train(2).prepare_for_eval()
    assert_close(resumed.snapshot(), run.train(2).prepare_for_eval().snapshot())
    assert len(set(run.state["optimizer"][0]["draws"].tolist())) == 4


def test_a_field_of_ones_own_beats_a_synonym():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mine(AdamSettings):
        eps: float = 0.5
        beta_1: float = 0.5
        aux_dropout_rate: float = 0.5

    keys = {"eps": 0.25, "epsilon": 0.125, "one_minus_beta_1": 0.25, "aux_dropout_rate": 0.75}
    s = after(lambda s, x: x.descend(), 0, Mine, **keys).rest.settings
    assert (s.eps, s.epsilon, s.beta_1, s.aux_dropout_rate) == (0.25, 0.125, 0.75, 0.75)
    assert s.beta1 == AdamSettings.beta1


def spoiling(is_bad):
    """Adam, but the update of one kernel is NaN when `is_bad(loss)`."""

    def build(s, x):
        def update(updates, state, params, *, value, **_):
            kernel = updates["Dense_1"]["kernel"] * jnp.where(is_bad(value), jnp.nan, 1)
            return {**updates, "Dense_1": {**updates["Dense_1"], "kernel": kernel}}, state

        spoil = optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)
        return x.descend(optax.scale_by_adam(), spoil)

    return Submission(Settings, build)


@pytest.mark.devices
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_an_update_that_is_not_finite_changes_nothing(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    run = Run(spoiling(lambda loss: loss > 0), {"warmup_steps": 0}).started()
    before = run.snapshot()
    state, *weights = run.train(3).prepare_for_eval().snapshot()
    assert_close(weights, list(before[1:]))
    assert_close(state, {**before[0], "skipped": np.int32(3), "consecutive_skips": np.int32(3)})
    assert run.log.rows[0]["fault/update/Dense_1/kernel"] == 0
    with pytest.raises(spec.TrainingCompleteError, match=r"optimizer made .* Dense_1/kernel"):
        run.train(200)


def test_a_built_in_optimizer_is_checked_at_an_absurd_learning_rate():
    run = Run("momentum", {"learning_rate": 3e38, "weight_decay": 10, "warmup_steps": 0}).step()
    assert run.state["skipped"] == 1 and np.isfinite(run.params["Dense_0"]["kernel"]).all()


def test_muon_lets_a_matrix_without_gradient_come_to_rest():
    """Momentum shrinks by 0.95 a step. Optax's Muon is at half its speed after 371 steps."""
    grads = [np.random.default_rng(0).normal(0, 0.01, (16, 16)).astype("f")]
    muon = optim.scale_by_muon()

    def step(state, scale):
        updates, state = muon.update([scale * grads[0]], state)
        return state, jnp.linalg.norm(updates[0])

    _, sizes = jax.lax.scan(step, muon.init(grads), jnp.zeros(600).at[0].set(1))
    assert 350 < np.sum(sizes > sizes[0] / 2) < 400 and sizes[-1] < 1e-4 * sizes[0]

"""The whole of sprint against a NumPy version in float64, written from docs/sprint.md."""

import jax
import numpy as np
import optax
import pytest

from submissions import optim

from ..any_model.plain import Plain
from ..support import Run

STEPS, TOTAL_STEPS, SIDE = 100, 2000, 4
# A wide matrix and one of small weights, in 66 blocks of 4 × 4; an embedding; a bias.
SHAPES = {"wide": (256, 4), "small": (4, 8), "embedding": (50, 2), "bias": (4,)}
SCALES = {"wide": 0.1, "small": 0.05, "embedding": 0.03, "bias": 1}


def draw(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape) for name, shape in SHAPES.items()}


START = {name: (SCALES[name] * x).astype("f") for name, x in draw(STEPS).items()}


def targets(step):
    """Some batches are far harder than others. The first leaves rounding no basis to choose."""
    found = {name: (8 if step % 17 == 5 else 1) * x for name, x in draw(step).items()}
    for name in ("wide", "small") if step == 0 else ():
        found[name] += np.tile(6 * np.eye(SIDE), np.floor_divide(SHAPES[name], SIDE))
    return {name: x.astype("f") for name, x in found.items()}


def loss_of(weights, wanted):
    return sum(((weights[name] - wanted[name]) ** 2).mean() for name in SHAPES)


def variances(v):
    return [v.mean(axis) / v.mean() + 0.01 for axis in (1, 0)]


class Moments:
    """One array's direction. The momentum and the factors stay in the weights' coordinates."""

    def __init__(self, shape, r):
        self.r, self.m, self.v, self.factors = r, 0, 0, [0, 0]
        self.bases = [np.eye(side) for side in shape] if shape == (SIDE, SIDE) else None

    def direction(self, g, t):
        r = self.r
        b1, b3, gradient_weight = 1 - 0.1 * r**0.25, 1 - 0.2 * r**0.6, 0.2 * r**0.25
        b2 = max(b1, b3)
        left, right = self.bases or (None, None)
        to_eigenbasis = (lambda x: left.T @ x @ right) if self.bases else (lambda x: x)
        self.m, self.v = b1 * self.m + (1 - b1) * g, b2 * self.v + (1 - b2) * to_eigenbasis(g) ** 2
        mixed = to_eigenbasis((1 - gradient_weight) * self.m / (1 - b1**t) + gradient_weight * g)
        step = mixed / (np.sqrt(self.v / (1 - b2**t)) + 1e-10)
        if not self.bases:
            return step
        scales = np.outer(*(np.minimum(x, 10) ** -0.2 for x in variances(self.v)))
        step *= scales / np.sqrt(np.mean(scales**2))
        rows, columns = (np.diag(1 / x) for x in variances(self.v))
        seen = g @ right @ columns @ right.T @ g.T, g.T @ left @ rows @ left.T @ g
        pairs = zip(self.factors, seen, strict=True)
        self.factors = [b3 * old + (1 - b3) * new for old, new in pairs]
        if t <= 20 or t % round(1 / (1 - b3)) == 0:
            self.bases = [
                np.linalg.qr(f @ b)[0] for f, b in zip(self.factors, self.bases, strict=True)
            ]
            self.v = (self.bases[0].T @ left) ** 2 @ self.v @ (right.T @ self.bases[1]) ** 2
        return left @ step @ right.T


def pieces(name):
    if name not in ("wide", "small"):
        return [np.s_[...]]
    rows, columns = (range(0, size, SIDE) for size in SHAPES[name])
    return [np.s_[i : i + SIDE, j : j + SIDE] for i in rows for j in columns]


@pytest.fixture(scope="module")
def expected():
    """The training weights, their average, and the learning rate at each step."""
    r, w = 500 / TOTAL_STEPS, {name: x.astype(float) for name, x in START.items()}
    moments = {n: [Moments(w[n][at].shape, r) for at in pieces(n)] for n in SHAPES}
    peak, warmup = 0.063 * r**0.45, int(0.02 * TOTAL_STEPS)
    average, rates = dict(w), []
    for t in range(1, STEPS + 1):
        wanted = targets(t - 1)
        grads = {name: 2 * (w[name] - wanted[name]) / w[name].size for name in SHAPES}
        clip = min(1, 1 / np.sqrt(sum((g**2).sum() for g in grads.values())))
        over = (t - 1 - warmup) / (TOTAL_STEPS - warmup)
        scheduled = (t - 1) / warmup if over < 0 else 1 / (1 + 7 * over)
        rates.append(peak * scheduled)
        for name, shape in SHAPES.items():
            u = np.zeros(shape)
            for at, own in zip(pieces(name), moments[name], strict=True):
                u[at] = own.direction(clip * grads[name][at], t)
            n = {"embedding": 2, "bias": 1}.get(name, shape[0])
            scale = np.sqrt((w[name] ** 2).mean() * n)
            u *= min(1, (128 / n) ** 0.5) * np.clip(scale / 0.7, 0.1, 1)
            if name == "wide":  # "small" takes its width, and so is the head.
                u += 0.1 * w[name]
            w[name] = w[name] - rates[-1] * u
            span = min(1 + 0.12 * r**0.25 * (t - 1), t)
            average[name] = average[name] + (w[name] - average[name]) / span
    return w, average, rates


def assert_follows(found, wanted):
    for name, start in START.items():
        gap, moved = (np.linalg.norm(x - wanted[name]) for x in (found[name], start))
        assert gap < 2e-4 * moved, (name, gap / moved)


class Targets(Plain):
    step_hint = TOTAL_STEPS

    def loss_fn(self, label_batch, logits_batch, **_):
        wanted = jax.tree.map(lambda x: x[0], label_batch)
        return {"summed": loss_of(logits_batch, wanted), "n_valid_examples": 1}


def test_the_submission_follows_it_and_logs_the_learning_rate_applied(expected):
    def batches(step):
        stacked = jax.tree.map(lambda x: np.stack([x] * jax.device_count()), targets(step))
        return {"inputs": np.zeros(jax.device_count(), "f"), "targets": stacked}

    workload = Targets(START, lambda params, _: params)
    run = Run("sprint", {"max_preconditioner_dim": SIDE}, workload, batches).train(STEPS)
    assert_follows(run.params, expected[0])
    assert_follows(run.prepare_for_eval().params, expected[1])
    logged = [row["learning_rate"] for row in run.log.rows.values()]
    assert logged == pytest.approx(expected[2], rel=1e-4)


def test_the_plain_optimizer_follows_it(expected):
    optimizer = optim.sprint(TOTAL_STEPS, max_preconditioner_dim=SIDE)

    @jax.jit
    def step(params, state, wanted):
        updates, state = optimizer.update(jax.grad(loss_of)(params, wanted), state, params)
        return optax.apply_updates(params, updates), state

    params, state = START, optimizer.init(START)
    for number in range(STEPS):
        params, state = step(params, state, targets(number))
    assert_follows(params, expected[0])
    assert float(optim.applied_rate(state)) == pytest.approx(expected[2][-1], rel=1e-4)
    assert_follows(optim.averaged_params(state, params), expected[1])

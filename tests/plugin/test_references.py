"""Each algorithm follows an independent implementation for 50 steps.

The tolerance is 1e-5: weights of up to 3 are rounded to float32 fifty times, by up to 2e-7 and not
always at random, as where PyTorch rounds the decay's factor. A looser tolerance says why.
"""

import importlib
import sys
import types

import jax
import numpy as np
import optax
import pytest
import scipy.linalg

from algoperf_shim.importing import import_file
from algoperf_shim.runner.plan.search_space import load_configurations
from submissions import optim

from ..support import Run, distance
from . import bowl
from .bowl import RATE, STEPS, ours

BETAS = {"beta1": 0.9, "beta2": 0.99}
DECAY = 0.1
MATRICES = ("square", "tall", "wide")


def follows(actual, expected, tolerance=1e-5):
    actual = {name: actual[name] for name in expected}
    print(f"largest difference {distance(actual, expected):.1e}")
    assert distance(actual, expected) < tolerance
    assert distance(actual, {name: bowl.start()[name] for name in expected}) > 0.02


def needs(module):
    return pytest.importorskip(module, reason=f"{module} is in an extra; see docs/contributing.md")


def in_torch(make, names=bowl.SHAPES, finish=None):
    torch = needs("torch")
    weights = {name: torch.tensor(bowl.start()[name], requires_grad=True) for name in names}
    optimizer = make(list(weights.values()))
    for step in range(STEPS):

        def set_gradients(step=step):
            for name, g in bowl.gradient(step, {n: w.detach() for n, w in weights.items()}).items():
                weights[name].grad = torch.tensor(g)

        set_gradients()
        optimizer.step(*[set_gradients] * ("SAM" in type(optimizer).__name__))
    if finish:
        finish(optimizer)
    return {name: w.detach().numpy() for name, w in weights.items()}


def in_optax(optimizer, names=bowl.SHAPES):
    weights = {name: bowl.start()[name] for name in names}
    state, update = optimizer.init(weights), jax.jit(optimizer.update)
    for step in range(STEPS):
        updates, state = update(bowl.gradient(step, weights), state, weights)
        weights = optax.apply_updates(weights, updates)
    return weights


def test_adamw_follows_pytorch():
    expected = in_torch(lambda p: needs("torch").optim.AdamW(p, RATE, (0.9, 0.99), 1e-8, DECAY))
    follows(ours("adamw", **BETAS, weight_decay=DECAY), expected)


def test_lamb_follows_the_papers_algorithm():
    weights, m, v = {n: w.astype(float) for n, w in bowl.start().items()}, {}, {}
    for t in range(1, STEPS + 1):
        for name, g in bowl.gradient(t - 1, weights).items():
            m[name] = 0.9 * m.get(name, 0) + 0.1 * g
            v[name] = 0.99 * v.get(name, 0) + 0.01 * g * g
            u = (
                m[name] / (1 - 0.9**t) / (np.sqrt(v[name] / (1 - 0.99**t)) + 1e-6)
                + DECAY * weights[name]
            )
            weights[name] -= RATE * np.linalg.norm(weights[name]) / np.linalg.norm(u) * u
    follows(ours("lamb", **BETAS, weight_decay=DECAY), weights)


def test_lamb_follows_pytorch_optimizer():
    # That library decays outside the trust ratio, and omits corrections that cancel in it.
    def make(p):
        return needs("pytorch_optimizer").Lamb(
            p, RATE, (0.9, 0.99), 0.0, eps=1e-12, adam_debias=True
        )

    follows(ours("lamb", **BETAS, weight_decay=0, epsilon=1e-12), in_torch(make))


def test_adafactor_follows_pytorch():
    keys = {"beta1": None, "min_dim_size_to_factor": 1, "multiply_by_parameter_scale": True}
    expected = in_torch(lambda p: needs("torch").optim.Adafactor(p, RATE, weight_decay=DECAY))
    follows(ours("adafactor", **keys, weight_decay=DECAY), expected)


def test_lion_follows_pytorch_optimizer():
    expected = in_torch(lambda p: needs("pytorch_optimizer").Lion(p, RATE, (0.9, 0.99), DECAY))
    follows(ours("lion", **BETAS, weight_decay=DECAY), expected)


def test_sam_follows_pytorch_optimizer():
    def make(p):
        keys = {"lr": RATE, "betas": (0.9, 0.99), "weight_decay": DECAY}
        return needs("pytorch_optimizer").SAM(p, needs("torch").optim.AdamW, rho=2.0, **keys)

    follows(ours("sam", **BETAS, weight_decay=DECAY, rho=2), in_torch(make))


def test_ademamix_follows_pytorch_optimizer():
    def make(p):
        keys = {"weight_decay": DECAY, "weight_decouple": True, "alpha": 5.0, "t_alpha_beta3": 30}
        return needs("pytorch_optimizer").AdEMAMix(p, RATE, (0.9, 0.99, 0.999), **keys)

    keys = {"beta3": 0.999, "alpha": 5, "alpha_warmup_steps": 30, "beta3_warmup_steps": 30}
    follows(ours("ademamix", **BETAS, **keys, weight_decay=DECAY, grad_clip=None), in_torch(make))


def test_ademamix_turns_its_slow_momentum_on_within_the_run():
    run = Run("ademamix", {"alpha_warmup_steps": 0})
    warmups = run.rest.settings.alpha_warmup_steps, run.rest.settings.beta3_warmup_steps
    assert warmups == (0, round(0.596 * run.workload.step_hint))

    keys = {"step_hint_factor": STEPS / bowl.Bowl.step_hint}
    by_default = ours("ademamix", **keys)
    follows(by_default, ours("ademamix", **keys, alpha_warmup_steps=30, beta3_warmup_steps=30))
    assert distance(by_default, ours("ademamix", **keys, alpha=0)) > 0.1


def test_cautious_nadamw_follows_the_papers_mask():
    weights, m, v = {n: w.astype(float) for n, w in bowl.start().items()}, {}, {}
    for t in range(1, STEPS + 1):
        for name, g in bowl.gradient(t - 1, weights).items():
            m[name] = 0.9 * m.get(name, 0) + 0.1 * g
            v[name] = 0.99 * v.get(name, 0) + 0.01 * g * g
            ahead = (0.9 * m[name] + 0.1 * g) / (1 - 0.9**t)
            mask = (ahead * g > 0) / max(np.mean(ahead * g > 0), 1e-3)
            u = ahead * mask / (np.sqrt(v[name] / (1 - 0.99**t)) + 1e-8)
            weights[name] -= RATE * (u + DECAY * weights[name])
    follows(ours("cautious_nadamw", **BETAS, weight_decay=DECAY), weights)


@pytest.mark.skipif(jax.__version__ != "0.7.0", reason="that entry runs on the official JAX only")
def test_cautious_nadamw_follows_the_leaderboards_entry(leaderboard):
    entry = import_file(leaderboard / "submissions/self_tuning/cautious_nadamw/submission.py")
    expected = in_optax(entry.nadamw(RATE, 0.9, 0.99, weight_decay=DECAY))
    follows(ours("cautious_nadamw", **BETAS, weight_decay=DECAY), expected)


def test_schedule_free_follows_its_authors_package():
    def make(p):
        optimizer = needs("schedulefree").AdamWScheduleFree(
            p, RATE, (0.9, 0.99), weight_decay=DECAY
        )
        optimizer.train()
        return optimizer

    expected = in_torch(make, finish=lambda optimizer: optimizer.eval())
    follows(ours("schedule_free", **BETAS, weight_decay=DECAY), expected)


def test_muon_follows_pytorch():
    def make(p):
        return needs("torch").optim.Muon(p, RATE, DECAY, 0.95, adjust_lr_fn="match_rms_adamw")

    # Both iterate in bfloat16, whose rounding the steep polynomial magnifies.
    follows(ours("muon", weight_decay=DECAY), in_torch(make, MATRICES), 3e-3)


@pytest.mark.skipif(not hasattr(optax.contrib, "muon"), reason="this optax has no Muon")
def test_muon_follows_optax():
    # Its look-ahead corrects the bias of each term, which turns the direction; so leave that off.
    expected = in_optax(optax.contrib.muon(RATE, weight_decay=DECAY, nesterov=False))
    actual = ours(
        "muon",
        weight_decay=DECAY,
        scaling="spectral",
        nesterov=False,
        newton_schulz_dtype="float32",
    )
    follows(actual, {name: expected[name] for name in MATRICES})


def test_normuon_follows_pytorch_optimizer():
    torch = needs("torch")
    # PyTorch has a row for each neuron, where Flax has a column.
    weights = {name: torch.tensor(bowl.start()[name].T.copy()) for name in MATRICES}
    groups = [{"params": list(weights.values()), "use_muon": True}]
    optimizer = needs("pytorch_optimizer").NorMuon(
        groups, lr=RATE, weight_decay=DECAY, use_adjusted_lr=True
    )
    views = {name: w.numpy().T for name, w in weights.items()}
    for step in range(STEPS):
        for name, g in bowl.gradient(step, views).items():
            weights[name].grad = torch.tensor(g.T.copy())
        optimizer.step()
    # Both iterate in bfloat16, whose rounding the steep polynomial magnifies.
    follows(ours("normuon", weight_decay=DECAY), views, 3e-3)


def test_normuon_follows_rollfast(other_peoples_code):
    normuon = needs("rollfast").normuon(RATE, weight_decay=DECAY, normalization_axis="output")
    actual = ours("normuon", weight_decay=DECAY, scaling="spectral", newton_schulz_dtype="float32")
    expected = in_optax(normuon)
    follows(actual, {name: expected[name] for name in MATRICES})


def test_hyperball_follows_rollfast(other_peoples_code):
    muon = optim.scale_by_muon()
    expected = in_optax(optax.chain(muon, needs("rollfast").apply_hyperball(RATE)), MATRICES)
    follows(ours("muon", hyperball=True, newton_schulz_dtype="float32"), expected)


def test_soap_follows_pytorch_optimizer():
    def make(p):
        return needs("pytorch_optimizer").SOAP(
            p, RATE, (0.9, 0.99), weight_decay=0.0, precondition_frequency=10
        )

    # Only a square first gradient determines both bases.
    actual = ours("soap", **BETAS, weight_decay=0, precondition_frequency=10)
    follows(actual, in_torch(make, ["square"]))


@pytest.mark.slow
@pytest.mark.once
def test_shampoo_follows_the_papers_algorithm_block_by_block():
    weights = {name: bowl.start()[name].astype(float) for name in MATRICES}
    blocks = [
        (name, np.s_[i : i + 4, j : j + 4], dict.fromkeys(("m", "v", "left", "right"), 0))
        for name, w in weights.items()
        for i in range(0, w.shape[0], 4)
        for j in range(0, w.shape[1], 4)
    ]
    for t in range(1, STEPS + 1):
        gradients = bowl.gradient(t - 1, weights)
        for name, where, s in blocks:
            g, unbias = gradients[name][where], 1 / (1 - 0.99**t)
            s["m"] = 0.9 * s["m"] + 0.1 * g
            for key, seen in (("v", g * g), ("left", g @ g.T), ("right", g.T @ g)):
                s[key] = 0.99 * s[key] + 0.01 * seen
            if t % 10 == 0:
                s["roots"] = [
                    scipy.linalg.fractional_matrix_power(s[k] * unbias, -0.25)
                    for k in ("left", "right")
                ]
            u = s["m"] / (1 - 0.9**t) / (np.sqrt(s["v"] * unbias) + 1e-8)
            if t >= 10:
                direction = s["roots"][0] @ s["m"] @ s["roots"][1]
                u = direction * np.linalg.norm(u) / np.linalg.norm(direction)
            weights[name][where] -= RATE * (u + DECAY * weights[name][where])
    keys = {"max_preconditioner_dim": 4, "precondition_frequency": 10, "use_nadam": False}
    follows(ours("shampoo", **BETAS, **keys, weight_decay=DECAY), weights)


@pytest.mark.parametrize("index", range(5))
def test_shampoo_follows_the_winning_entry_at_its_own_configurations(
    leaderboard, monkeypatch, index
):
    folder = (
        leaderboard
        / "previous_leaderboards/algoperf_v05/submissions/external_tuning/shampoo_submission"
    )
    point = load_configurations(folder / "tuning_search_space.json", 5, 0)[index]
    assert Run("shampoo", point).train(3).state["step"] == 3

    monkeypatch.setattr(needs("torch.distributed"), "get_rank", lambda: 0)  # For its log lines.
    # The entry imports itself by the path at which it was submitted.
    home = "submissions.submissions_algorithms_v0_5.AlgoPerf_Team_21.external_tuning"
    for depth in (2, 3, 4):
        package = types.ModuleType(".".join(home.split(".")[:depth]))
        package.__path__ = [str(folder.parent)]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    theirs = importlib.import_module(
        f"{home}.{folder.name}.optimizers.distributed_shampoo.distributed_shampoo"
    )
    point.update(
        learning_rate=RATE, precondition_frequency=10, max_preconditioner_dim=6, dropout_rate=None
    )
    del point["warmup_factor"]
    betas = 1 - point["one_minus_beta1"], 1 - point["one_minus_beta2"]
    graft = (
        theirs.SGDGraftingConfig()
        if point["grafting_type"] == "SGD"
        else theirs.AdamGraftingConfig(beta2=betas[1], epsilon=1e-8)
    )
    shared = (
        "epsilon",
        "weight_decay",
        "max_preconditioner_dim",
        "precondition_frequency",
        "inv_root_override",
        "use_nadam",
    )

    def make(p):
        momentum = (1 - point["one_minus_momentum"]) * point["use_momentum"]
        keys = {key: point[key] for key in shared}
        return theirs.DistributedShampoo(
            p,
            RATE,
            betas,
            momentum=momentum,
            grafting_config=graft,
            use_nesterov=True,
            use_decoupled_weight_decay=True,
            use_merge_dims=False,
            **keys,
        )

    follows(ours("shampoo", **point), in_torch(make, MATRICES), 1e-5)

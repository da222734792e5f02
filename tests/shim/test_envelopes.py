import itertools
import math

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from algoperf_shim.results.envelopes import (
    BudgetResult,
    Envelope,
    geometric_mean,
    head_to_head,
    speedup,
    speedups_by_budget,
)

BUDGETS = (1000, 2000, 4000)
# The loss against the budget in thousands of examples. The last two are not power laws.
SHAPES = {
    "shallow power law": lambda d: 2 + d**-0.3,
    "steep power law": lambda d: 0.1 + d**-1.0,
    "linear in log budget": lambda d: 3 - 0.3 * np.log(d),
    "two power laws": lambda d: 1 + d**-0.2 + 0.3 * d**-1.5,
    "S-shaped": lambda d: 1 + 1 / (1 + d / 2),
}


def envelope_of(losses, *, examples=BUDGETS, metrics=None, seeds=None, **fields):
    """`losses` and `metrics` have a row for each seed and a column for each budget."""
    metrics = losses if metrics is None else metrics
    budgets = [
        BudgetResult(
            steps=max(count // 10, 1),
            examples=count,
            hparams={"learning_rate": 0.001},
            tuning_trials=12,
            losses=[row[column] for row in losses],
            metrics=[row[column] for row in metrics],
        )
        for column, count in enumerate(examples)
    ]
    defaults = {"entry": "ours", "workload": "lm", "mode": "tuned", "batch_size": 10}
    defaults |= {"metric": "loss", "higher_is_better": False}
    return Envelope(seeds=seeds or list(range(len(losses))), budgets=budgets, **defaults | fields)


def exact(shape, *, gain=1.0, examples=BUDGETS, **fields):
    curve = SHAPES[shape](gain * np.array(examples) / 1000).tolist()
    return envelope_of([curve] * 3, examples=examples, **fields)


def simulated(rng, *, shape, gain, noise, seeds, paired):
    """Returns an entry and a rival. A run's deviation is worth `noise` of the middle budget.

    Half of its variance is common to one seed's budgets, and paired seeds share half of each part.
    """
    curve = SHAPES[shape]
    deviation = noise * (curve(2 / 1.01) - curve(2 * 1.01)) / (2 * math.log(1.01))

    def draw():
        return (rng.normal(size=(seeds, 1)) + rng.normal(size=(seeds, 3))) * deviation / 2

    shared = draw()
    ours = curve(gain * np.array(BUDGETS) / 1000) + shared + draw()
    theirs = curve(np.array(BUDGETS) / 1000) + (shared if paired else draw()) + draw()
    first = 0 if paired else seeds
    return (
        envelope_of(ours.tolist()),
        envelope_of(theirs.tolist(), seeds=list(range(first, first + seeds))),
    )


@st.composite
def envelopes(draw, values):
    examples = sorted(draw(st.sets(st.integers(1, 10**6), min_size=3, max_size=5)))
    seeds = draw(st.lists(st.integers(0, 3), min_size=1, max_size=4, unique=True))
    row = st.lists(values, min_size=len(examples), max_size=len(examples))
    return envelope_of([draw(row) for _ in seeds], examples=examples, seeds=seeds)


ORDINARY = envelopes(st.none() | st.integers(0, 50).map(lambda tenths: tenths / 10))
ANY = envelopes(st.none() | st.floats())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("gain", [0.3, 0.6, 1.1, 1.4, 2.5, 3.8])
@pytest.mark.parametrize("examples", [BUDGETS, (1000, 1500, 2500, 4000)])
def test_curves_without_noise_give_their_speedup(shape, gain, examples):
    found = speedup(exact(shape, gain=gain, examples=examples), exact(shape))
    assert found.ratio == pytest.approx(gain, rel=0.003 if shape.endswith("law") else 0.015)
    assert not found.bound


@pytest.mark.parametrize("gain", [1.3, 2, 3])
def test_without_noise_the_interval_takes_in_the_error_of_joining_the_budgets(gain):
    budgets = (1000, 2000, 4000, 8000)
    entry, rival = (
        envelope_of([np.exp(-speed * np.array(budgets) / 2500)] * 3, examples=budgets)
        for speed in (gain, 1)
    )
    found = speedup(entry, rival)
    assert gain / 1.1 < found.low <= gain * (1 + 1e-4) and gain < found.high < gain * 1.1


def test_budgets_count_in_examples_and_not_in_steps():
    rival = exact("steep power law")
    doubled = [msgspec.structs.replace(b, examples=2 * b.examples) for b in rival.budgets]
    entry = msgspec.structs.replace(rival, budgets=doubled, batch_size=20)
    assert speedup(entry, rival).ratio == pytest.approx(0.5)


@pytest.mark.parametrize("paired", [True, False])
def test_on_parallel_lines_the_interval_is_scipys_t_interval(paired):
    ours, theirs = np.array([0.21, 0.3, 0.26, 0.2]), np.array([0.0, 0.07, 0.01, -0.03])
    entry = envelope_of((20 - np.log(BUDGETS) - ours[:, None]).tolist())
    seeds = [3, 2, 1, 0] if paired else [4, 5, 6, 7]
    rival = envelope_of((20 - np.log(BUDGETS) - theirs[::-1, None]).tolist(), seeds=seeds)
    test = stats.ttest_rel(ours, theirs) if paired else stats.ttest_ind(ours, theirs, equal_var=0)
    found = speedup(entry, rival)
    assert np.log([found.low, found.high]) == pytest.approx(test.confidence_interval(0.95))
    assert found.verdict == "faster"


def test_beyond_the_measured_budgets_there_is_a_bound():
    fast, slow = exact("steep power law", gain=9), exact("steep power law")
    ahead, behind = speedup(fast, slow), speedup(slow, fast)
    assert (ahead.bound, ahead.verdict, ahead.high) == (">", "faster", math.inf)
    assert (ahead.ratio, ahead.low) == pytest.approx((4, 4))
    assert (behind.bound, behind.verdict, behind.low) == ("<", "slower", 0)
    assert (behind.ratio, behind.high) == pytest.approx((0.25, 0.25))


def test_each_budget_has_a_speedup_or_a_bound():
    found = speedups_by_budget(exact("steep power law", gain=1.5), exact("steep power law"))
    assert [ratio.bound for ratio in found] == ["", "", ">"]
    assert [ratio.ratio for ratio in found] == pytest.approx([1.5, 1.5, 1], rel=1e-4)


def test_a_curve_that_rises_keeps_its_best_loss():
    rival = exact("steep power law")
    rising, flat = envelope_of([[1.0, 0.5, 0.9]] * 3), envelope_of([[1.0, 0.5, 0.5]] * 3)
    assert speedup(rising, rival).ratio == pytest.approx(speedup(flat, rival).ratio)


def test_a_curve_that_levels_off_widens_the_interval_even_without_noise():
    def overfitting(gain):
        return envelope_of([1 + 0.1 * np.log(gain * np.array(BUDGETS) / 3000) ** 2] * 3)

    found = speedup(overfitting(0.6), overfitting(1))
    assert 0.5 < found.low < 0.6 < found.high < 0.7


def test_flat_curves_seldom_give_a_closed_interval_or_a_winner():
    rng = np.random.default_rng(0)
    noise = 1 + 0.01 * rng.normal(size=(200, 2, 5, 3))
    found = [speedup(envelope_of(a.tolist()), envelope_of(b.tolist())) for a, b in noise]
    assert np.mean([ratio.is_open for ratio in found]) > 0.95
    assert np.mean([ratio.verdict in ("faster", "slower") for ratio in found]) < 0.1


@pytest.mark.parametrize("budget", range(3))
@pytest.mark.parametrize("gain", [0.5, 1.2, 2.5])
@pytest.mark.parametrize("shape", ["shallow power law", "steep power law"])
def test_a_divergence_counts_against_the_entry_that_diverged(shape, gain, budget):
    rival = exact(shape)
    losses = exact(shape, gain=gain).values("losses").tolist()
    losses[0][budget] = None
    assert speedup(envelope_of(losses), rival).ratio < 0.995 * gain


def test_an_entry_that_always_diverges_is_slower_and_two_have_no_speedup():
    failed = envelope_of([[None, math.nan, math.inf]] * 3)
    found = speedup(failed, exact("steep power law"))
    assert (found.bound, found.verdict, failed.failed_runs) == ("<", "slower", 9)
    assert speedup(failed, failed) is None


def test_one_seed_gives_no_interval():
    found = speedup(envelope_of([[2.5, 1.5, 0.5]]), envelope_of([[3, 2, 1]]))
    assert found.ratio == pytest.approx(2**0.5)
    assert found.verdict == geometric_mean([found]).verdict == "too few seeds"


@given(ORDINARY)
def test_an_entry_against_itself_gives_exactly_one(entry):
    found = speedup(entry, entry)
    assert found is None or (found.ratio == 1 and found.low <= 1 <= found.high and not found.bound)


@given(ORDINARY, ORDINARY)
def test_swapping_the_sides_inverts_the_speedup(entry, rival):
    there, back = speedup(entry, rival), speedup(rival, entry)
    assert (there is None) == (back is None)
    if there:
        assert there.ratio == pytest.approx(1 / back.ratio, rel=1e-4)
        assert there.low == pytest.approx(1 / back.high, rel=1e-4)
        assert there.bound == {"": "", "<": ">", ">": "<"}[back.bound]


@given(ORDINARY, ORDINARY, st.integers(2, 10**6))
def test_the_unit_of_the_budget_does_not_matter(entry, rival, factor):
    def scaled(envelope):
        replace = msgspec.structs.replace
        budgets = [replace(b, examples=b.examples * factor) for b in envelope.budgets]
        return replace(envelope, budgets=budgets)

    def numbers(found):
        return (found.ratio, found.low, found.high) if found else ()

    expected = numbers(speedup(entry, rival))
    assert numbers(speedup(scaled(entry), scaled(rival))) == pytest.approx(expected, rel=1e-4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(ORDINARY | ANY, ORDINARY | ANY)
def test_any_losses_give_a_speedup_inside_its_interval_and_the_measurable_range(entry, rival):
    found = speedup(entry, rival)
    ratios = [found, geometric_mean([found, found])] if found else []
    for ratio in ratios + speedups_by_budget(entry, rival):
        least, most = ratio.measurable
        assert max(least, ratio.low) <= ratio.ratio * (1 + 1e-9)
        assert min(most, ratio.high) >= ratio.ratio * (1 - 1e-9)


def noisy_ratio(gain, noise=0.03):
    rng = np.random.default_rng(1)
    options = {"shape": "steep power law", "seeds": 5, "paired": True}
    return speedup(*simulated(rng, gain=gain, noise=noise, **options))


def test_the_mean_of_one_workload_or_of_one_family_is_no_surer_than_that_workload():
    one = noisy_ratio(1.3)
    for mean in (geometric_mean([one]), geometric_mean([one] * 4, families=["lm"] * 4)):
        assert (mean.ratio, mean.low, mean.high) == pytest.approx((one.ratio, one.low, one.high))
    assert geometric_mean([one] * 4).low > one.low


def test_a_bound_makes_the_mean_a_bound():
    usual, ahead, behind = noisy_ratio(1.3), noisy_ratio(9), noisy_ratio(0.1)
    mean = geometric_mean([usual, ahead])
    assert mean.ratio == pytest.approx((4 * usual.ratio) ** 0.5)
    assert (mean.bound, mean.high, mean.verdict) == (">", math.inf, "faster")
    mixed = geometric_mean([usual, ahead, behind])
    assert (mixed.bound, mixed.verdict) == ("mixed", "inconclusive")


def test_a_flat_workload_widens_the_mean_by_all_that_it_could_be():
    flat = envelope_of([[1.0] * 3] * 3)
    sure = speedup(exact("steep power law", gain=2), exact("steep power law"))
    mean = geometric_mean([sure, speedup(flat, flat)])
    assert (mean.low, mean.high) == pytest.approx(((2 / 4) ** 0.5, (2 * 4) ** 0.5))


def test_the_metric_has_its_own_speedup_unless_it_restates_the_loss():
    def side(*, loss_gain, metric_gain, metric):
        losses = exact("steep power law", gain=loss_gain).values("losses")
        errors = exact("steep power law", gain=metric_gain).values("losses")
        return envelope_of(losses, metrics=2 - errors, metric=metric, higher_is_better=True)

    def matchup(metric):
        entry = side(loss_gain=1.5, metric_gain=0.8, metric=metric)
        rival = side(loss_gain=1, metric_gain=1, metric=metric)
        return head_to_head([entry], [rival]).matchups["lm"]

    assert matchup("accuracy").by_metric.ratio == pytest.approx(0.8, rel=1e-3)
    assert matchup("accuracy").disagrees
    assert matchup("ppl").by_metric is None


def test_an_envelope_survives_json_and_a_malformed_one_is_refused():
    envelope = envelope_of([[3.0, None, 1.0]], note="tuned on other code")
    assert msgspec.json.decode(msgspec.json.encode(envelope), type=Envelope) == envelope
    with pytest.raises(ValueError, match="ascending budgets"):
        envelope_of([[3, 2, 1]], examples=(10, 10, 20))
    with pytest.raises(ValueError, match="for each seed"):
        envelope_of([[3, 2, 1]], seeds=[0, 1])


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("paired", [True, False], ids=["paired", "unpaired"])
@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("noise", [0.02, 0.08, 0.3])
def test_the_intervals_cover_a_known_speedup(noise, seeds, paired):
    """With `-s`, it prints the coverage. Each mean is over workloads drawn from the same runs."""
    rng = np.random.default_rng(0)
    cases = list(itertools.product(SHAPES, [0.6, 1.0, 1.15, 1.5, 2.5])) * 60
    gains = np.array([gain for _, gain in cases])
    options = {"noise": noise, "seeds": seeds, "paired": paired}
    found = [speedup(*simulated(rng, shape=shape, gain=gain, **options)) for shape, gain in cases]
    covered = np.array([r.low <= gain <= r.high for r, gain in zip(found, gains, strict=True)])
    by_shape = covered.reshape(60, len(SHAPES), -1).mean(axis=(0, 2))
    by_gain = covered.reshape(60, len(SHAPES), -1).mean(axis=(0, 1))
    least = min(*by_shape, *by_gain)
    print(f"\none workload: {covered.mean():.1%}; the worst shape or speed-up: {least:.1%}")
    assert least >= 0.9

    for workloads in (3, 13):
        hits, margins = [], []
        for _ in range(500):
            chosen = rng.choice(len(cases), size=workloads, replace=False)
            mean = geometric_mean([found[index] for index in chosen])
            hits.append(mean.low <= stats.gmean(gains[chosen]) <= mean.high)
            margins.append(math.sqrt(mean.high / mean.low) - 1 if mean.low else math.inf)
        print(f"mean of {workloads}: {np.mean(hits):.1%}, typically ±{np.median(margins):.1%}")
        assert np.mean(hits) >= 0.9

"""An optimizer's final loss against its budget, and the speed-up of one such curve over another.

A speed-up is the factor by which the entry's budgets must be multiplied for its curve to lie level
with the rival's, on average over the budgets at which both were then measured. Its 95% interval
holds every factor at which a t test over the seeds finds no gap (Fieller's method). So a curve that
is flat for its noise gives a wide or open interval, and nothing is extrapolated.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from scipy.special import stdtrit

_QUANTILE = 0.975  # Of Student's t, for a two-sided 95% interval.
_SHIFTS = 401  # How many speed-ups are tested. Those in between are interpolated.
_WINDOW = (np.arange(24) + 0.5) / 24  # Where a range of budgets is sampled for its mean loss.
_EXPONENTS = (-2.0, 2.0)  # The limits of b in a·D^−b + c. Next to a flat stretch it is infinite.
_STRAIGHTER = ((-2.0, 1.0), (0.0, 0.0))  # A curve that bends more than b = 1 is levelling off.
_DECIMALS = 11  # Smaller relative differences are rounding errors.
_FUNCTIONS_OF_THE_LOSS = ("loss", "ppl", "perplexity")

Quantity = Literal["losses", "metrics"]


class BudgetResult(msgspec.Struct, frozen=True, kw_only=True):
    """A budget's result is what an entry's best configuration reaches with that budget."""

    steps: int
    examples: int
    hparams: dict[str, Any]  # The winning configuration.
    tuning_trials: int  # 0 if the entry is untuned.
    # The final validation loss for each of the envelope's seeds; None if it diverged or crashed.
    losses: list[float | None]
    metrics: list[float | None]  # The workload's own metric, likewise.
    # (learning rate, final loss) on the tuning seed, with the winner's other hyperparameters.
    learning_rate_sweep: list[tuple[float, float | None]] = []
    edges: list[str] = []  # Hyperparameters in which the winner lies at the edge of what was tried.


class Envelope(msgspec.Struct, frozen=True, kw_only=True):
    """An envelope holds one entry's results on one workload, at three or more ascending budgets."""

    entry: str
    workload: str
    mode: Literal["tuned", "untuned", "anytime"]
    metric: str
    higher_is_better: bool  # Of the metric.
    batch_size: int
    width: int | None = None
    # Workloads of one family are one architecture and data set, at other widths or batch sizes.
    family: str = ""
    seeds: list[int]
    budgets: list[BudgetResult]
    note: str = ""  # A caveat, such as "tuned on other code". Every table and legend shows it.

    def __post_init__(self) -> None:
        name = f"The envelope of {self.entry} on {self.workload}"
        examples = [budget.examples for budget in self.budgets]
        is_ascending = all(a < b for a, b in itertools.pairwise([0, *examples]))
        if len(examples) < 3 or not is_ascending:
            raise ValueError(f"{name} needs three or more ascending budgets, but has {examples}.")
        if not self.seeds:
            raise ValueError(f"{name} needs at least one seed.")
        for budget in self.budgets:
            if not len(budget.losses) == len(budget.metrics) == len(self.seeds):
                raise ValueError(f"{name} needs a loss and a metric for each seed at each budget.")

    def values(self, quantity: Quantity) -> np.ndarray:
        """Returns a row for each seed and a column for each budget, with NaN for a failed run."""
        losses = np.array([budget.losses for budget in self.budgets], float).T
        values = np.array([getattr(budget, quantity) for budget in self.budgets], float).T
        return np.where(np.isfinite(losses) & np.isfinite(values), values, np.nan)

    @property
    def failed_runs(self) -> int:
        """Returns the number of runs that diverged or crashed."""
        return int(np.isnan(self.values("losses")).sum())

    @property
    def has_own_metric(self) -> bool:
        """Returns whether a metric was measured that can rank runs otherwise than the loss."""
        is_missing = np.isnan(self.values("metrics")) & ~np.isnan(self.values("losses"))
        is_measured = not is_missing.any() or not np.isnan(self.values("metrics")).all()
        return is_measured and self.metric.lower() not in _FUNCTIONS_OF_THE_LOSS


@dataclasses.dataclass(frozen=True, kw_only=True)
class BudgetRatio:
    """A speed-up is the rival's budget over the entry's, in examples, at an equal result."""

    ratio: float
    # ">" or "<" if `ratio` is only a bound. A mean of bounds of both kinds is "mixed".
    bound: Literal["", ">", "<", "mixed"]
    low: float  # The 95% interval. An open end is 0 or infinite.
    high: float
    measurable: tuple[float, float]  # The least and the most that these budgets can show.
    freedom: float  # The interval's degrees of freedom; 0 if there are too few seeds for one.

    @property
    def is_open(self) -> bool:
        """Returns whether the interval is unbounded on either side."""
        return self.low == 0 or self.high == math.inf

    @property
    def verdict(self) -> str:
        """Returns in a word or two what the interval shows."""
        if not self.freedom:
            return "too few seeds"
        if self.low > 1:
            return "faster"
        if self.high < 1:
            return "slower"
        return "inconclusive" if self.is_open else "within noise"


class _Runs(NamedTuple):
    """One side of a comparison."""

    log_budgets: np.ndarray
    losses: np.ndarray  # By seed and budget. They are finite, and lower is better.
    has_failures: bool


def speedup(
    entry: Envelope, rival: Envelope, *, quantity: Quantity = "losses"
) -> BudgetRatio | None:
    """Returns the entry's speed-up over the rival, or None if no run of either finished."""
    if (sides := _runs_of(entry, rival, quantity=quantity)) is None:
        return None
    ours, theirs = sides
    first, last = ours.log_budgets[[0, -1]]
    rival_first, rival_last = theirs.log_budgets[[0, -1]]
    shifts = _shifts(least=rival_first - last, most=rival_last - first)

    # For each shift, the entry's budgets whose shifted counterparts the rival measured too.
    start = np.maximum(first, rival_first - shifts)
    end = np.minimum(last, rival_last - shifts)
    window = start[:, None] + (end - start)[:, None] * _WINDOW

    def mean_losses(exponents: tuple[float, float]) -> list[np.ndarray]:
        return [
            _curves_at(runs, log_budgets=where, exponents=exponents).mean(axis=-1)
            for runs, where in [(ours, window), (theirs, window + shifts[:, None])]
        ]

    our_means, their_means = mean_losses(_EXPONENTS)
    gaps = their_means[0] - our_means[0]

    if min(len(entry.seeds), len(rival.seeds)) < 2:
        return _ratio_of(shifts, gaps=gaps)
    if sorted(entry.seeds) == sorted(rival.seeds):  # They share initial weights and batches.
        samples = [their_means[1:] - our_means[1:]]
    else:
        samples = [their_means[1:], our_means[1:]]
    margins, freedoms = _t_margin(
        variances=np.array([(len(sample) - 1) * sample.var(axis=0) for sample in samples]),
        freedoms=np.array([[len(sample) - 1] for sample in samples]),
    )
    # A curve's shape between two budgets is in doubt, whatever the seeds say. So the margin also
    # takes in what straighter curves would give.
    straighter = (mean_losses(exponents) for exponents in _STRAIGHTER)
    margins += np.max([np.abs(rivals[0] - own[0] - gaps) for own, rivals in straighter], axis=0)
    freedom = float(freedoms[np.abs(gaps).argmin()])
    return _ratio_of(shifts, gaps=gaps, margins=margins, freedom=freedom)


def speedups_by_budget(entry: Envelope, rival: Envelope) -> list[BudgetRatio]:
    """Returns the speed-up at each of the entry's budgets, without intervals."""
    if (sides := _runs_of(entry, rival, quantity="losses")) is None:
        return []
    ours, theirs = sides
    our_losses = _curves_at(ours, log_budgets=ours.log_budgets)[0]
    ratios = []
    for log_budget, loss in zip(ours.log_budgets, our_losses, strict=True):
        least, most = theirs.log_budgets[[0, -1]] - log_budget
        shifts = _shifts(least=least, most=most)
        gaps = _curves_at(theirs, log_budgets=log_budget + shifts)[0] - loss
        ratios.append(_ratio_of(shifts, gaps=gaps))
    return ratios


def _runs_of(entry: Envelope, rival: Envelope, *, quantity: Quantity) -> list[_Runs] | None:
    """Returns both sides' runs, where a failure counts as just worse than the worst result."""
    sign = -1 if quantity == "metrics" and entry.higher_is_better else 1
    tables = [sign * side.values(quantity) for side in (entry, rival)]
    finished = np.concatenate([table[~np.isnan(table)] for table in tables])
    if not finished.size:
        return None
    # In units of a typical loss, so that neither rounding nor an exploded run upsets the sums.
    unit = max(np.quantile(np.abs(finished), 0.5, method="lower"), 1e-30)
    with np.errstate(over="ignore"):
        tables = [np.clip(table / unit, -1e40, 1e40) for table in tables]
    worst = np.nanmax(np.concatenate([table.ravel() for table in tables]))
    failure = worst + 1e-6 * max(abs(worst), 1)
    return [
        _Runs(
            log_budgets=np.log([float(budget.examples) for budget in side.budgets]),
            losses=np.nan_to_num(table, nan=failure)[np.argsort(side.seeds)],
            has_failures=bool(np.isnan(table).any()),
        )
        for side, table in zip((entry, rival), tables, strict=True)
    ]


def _curves_at(
    runs: _Runs, *, log_budgets: np.ndarray, exponents: tuple[float, float] = _EXPONENTS
) -> np.ndarray:
    """Returns the mean curve, and after it the jackknife's curves, which each leave out a seed."""
    seeds = len(runs.losses)
    weights = np.vstack([np.ones(seeds), 1 - np.eye(seeds)]) if seeds > 1 else np.ones((1, 1))
    means = weights @ runs.losses / weights.sum(axis=1, keepdims=True)
    # Whoever has a larger budget is free to run the smaller one.
    losses = np.minimum.accumulate(means, axis=1)
    # A failure raises one point, which would bend the piece beside it downwards, as a reward.
    if runs.has_failures:
        exponents = exponents[0], 0
    return _interpolate(log_budgets, knots=runs.log_budgets, losses=losses, limits=exponents)


def _interpolate(
    log_budgets: np.ndarray, *, knots: np.ndarray, losses: np.ndarray, limits: tuple[float, float]
) -> np.ndarray:
    """Joins each two neighbouring losses of each row by a piece of a·D^−b + c.

    That curve's slope against log D is proportional to D^−b, so the slopes of neighbouring pieces
    give b. Unlike a spline, this is exact for a power law at evenly spaced log budgets.
    """
    widths = np.diff(knots)
    drops = -np.diff(losses, axis=1)
    log_slopes = np.log(np.maximum(drops / widths, 10.0**-_DECIMALS))
    at_knots = -np.diff(log_slopes, axis=1) / np.diff(knots[:-1] + widths / 2)
    at_knots = np.clip(at_knots, *limits)
    at_knots = np.pad(at_knots, [(0, 0), (1, 1)], mode="edge")
    exponents = (at_knots[:, :-1] + at_knots[:, 1:]) / 2

    piece = np.searchsorted(knots[1:-1], log_budgets)
    offset = log_budgets - knots[piece]
    # The fraction of the piece's drop is (1 − exp(−b·offset)) / (1 − exp(−b·width)).
    exponents[exponents == 0] = 1e-30  # This gives the limit, which is a straight line.
    scales = drops / np.expm1(-exponents * widths)
    loss, scale, exponent = (x.take(piece, axis=1) for x in (losses, scales, exponents))
    return loss - scale * np.expm1(-exponent * offset)


def _shifts(*, least: float, most: float) -> np.ndarray:
    """Returns the log speed-ups to test. 0 is among them, so that a tie gives exactly 1."""
    shifts = np.append(np.linspace(least, most, _SHIFTS), np.clip(0, least, most))
    return np.unique(shifts.round(_DECIMALS + 2))


def _t_margin(*, variances: np.ndarray, freedoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the 95% margin of a sum over the first axis, and Welch's degrees of freedom."""
    total = variances.sum(axis=0)
    fractions = (variances + 1e-100) / (variances + 1e-100).sum(axis=0)
    freedom = 1 / (fractions**2 / freedoms).sum(axis=0)
    return stdtrit(freedom, _QUANTILE) * np.sqrt(total), freedom


def _ratio_of(
    shifts: np.ndarray, *, gaps: np.ndarray, margins: np.ndarray | None = None, freedom: float = 0
) -> BudgetRatio:
    """Finds the shift at which the gap, the rival's loss less the entry's, falls through zero."""

    def first_zero(x: np.ndarray, y: np.ndarray) -> float:
        """Returns where y stops being positive: −∞ if it starts so, and ∞ if it never does."""
        y = y.round(_DECIMALS)
        if y[0] <= 0:
            return -math.inf
        if y.min() > 0:
            return math.inf
        after = int((y <= 0).argmax())
        return float(np.interp(0, y[[after, after - 1]], x[[after, after - 1]]))

    def level_range(margin: np.ndarray | float) -> tuple[float, float]:
        """Returns the least and the most shift at which the gap is within the margin."""
        return first_zero(shifts, gaps - margin), -first_zero(-shifts[::-1], (-gaps - margin)[::-1])

    least, most = shifts[[0, -1]]
    start, end = level_range(0)  # They differ only where both curves are flat.
    low, high = (-math.inf, math.inf) if margins is None else level_range(margins)
    return BudgetRatio(
        ratio=math.exp(np.clip([start, end], least, most).mean()),
        bound=">" if start == math.inf else "<" if end == -math.inf else "",
        low=math.exp(min(low, most)),
        high=math.exp(max(high, least)),
        measurable=(math.exp(least), math.exp(most)),
        freedom=freedom,
    )


def geometric_mean(ratios: Sequence[BudgetRatio], *, families: Sequence[str] = ()) -> BudgetRatio:
    """Returns the mean speed-up over workloads. Its interval is over seeds, not over workloads.

    A bound enters at its value, and makes the mean a bound, whose interval is open on that side.

    Args:
        ratios: One speed-up for each workload.
        families: Each workload's family, or "". The workloads of one family share their data and
            seeds, so their errors are taken to be fully correlated.
    """
    groups = [family or index for index, family in enumerate(families or [""] * len(ratios))]
    centre = _mean_of_logs([ratio.ratio for ratio in ratios])
    bounds = {ratio.bound for ratio in ratios} - {""}
    freedom = sum(r.freedom for r in ratios) if all(r.freedom for r in ratios) else 0
    low, high = 0.0, math.inf
    if freedom and "<" not in bounds:
        low = centre / math.exp(_margin_of_mean(ratios, groups=groups, side=0))
    if freedom and ">" not in bounds:
        high = centre * math.exp(_margin_of_mean(ratios, groups=groups, side=1))
    return BudgetRatio(
        ratio=centre,
        bound="mixed" if len(bounds) > 1 else bounds.pop() if bounds else "",
        low=low,
        high=high,
        measurable=(
            _mean_of_logs([ratio.measurable[0] for ratio in ratios]),
            _mean_of_logs([ratio.measurable[1] for ratio in ratios]),
        ),
        freedom=freedom,
    )


def _mean_of_logs(values: Sequence[float]) -> float:
    return math.exp(np.log(values).mean())


def _margin_of_mean(
    ratios: Sequence[BudgetRatio], *, groups: Sequence[str | int], side: Literal[0, 1]
) -> float:
    """Returns the distance in logarithms from the mean to its interval's lower or upper end.

    Closed ends give standard errors, which add in quadrature. An open end says nothing about the
    error, so its whole distance to the limit of what is measurable is added.
    """
    errors: dict[str | int, float] = {}
    freedoms: dict[str | int, float] = {}
    unknown = 0.0
    for ratio, group in zip(ratios, groups, strict=True):
        end = (ratio.low, ratio.high)[side]
        if 0 < end < math.inf:
            error = abs(math.log(end / ratio.ratio)) / stdtrit(ratio.freedom, _QUANTILE)
            errors[group] = errors.get(group, 0) + error
            freedoms[group] = min(freedoms.get(group, math.inf), ratio.freedom)
        else:
            unknown += abs(math.log(ratio.measurable[side] / ratio.ratio))
    if not errors:
        return math.inf
    margin, _ = _t_margin(
        variances=np.square(list(errors.values())), freedoms=np.array(list(freedoms.values()))
    )
    return float(margin + unknown) / len(ratios)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matchup:
    """A matchup compares an entry with a rival on one workload."""

    entry: Envelope
    rival: Envelope
    by_loss: BudgetRatio
    by_metric: BudgetRatio | None  # None if the metric only restates the loss.

    @property
    def disagrees(self) -> bool:
        """Returns whether the intervals by the loss and by the metric do not overlap."""
        loss, metric = self.by_loss, self.by_metric
        return metric is not None and (metric.low > loss.high or metric.high < loss.low)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadToHead:
    """A head-to-head compares an entry with a rival on all workloads that both ran."""

    matchups: dict[str, Matchup]  # By workload.
    by_loss: BudgetRatio  # The geometric mean.
    by_metric: BudgetRatio | None  # Likewise. A workload without its own metric enters by its loss.


def head_to_head(entry: Sequence[Envelope], rival: Sequence[Envelope]) -> HeadToHead | None:
    """Compares two entries' envelopes. Returns None if they can be compared on no workload."""
    rival_on = {envelope.workload: envelope for envelope in rival}
    matchups = {}
    for ours in entry:
        theirs = rival_on.get(ours.workload)
        if theirs is None or (by_loss := speedup(ours, theirs)) is None:
            continue
        has_metric = ours.has_own_metric and theirs.has_own_metric and ours.metric == theirs.metric
        by_metric = speedup(ours, theirs, quantity="metrics") if has_metric else None
        matchups[ours.workload] = Matchup(
            entry=ours, rival=theirs, by_loss=by_loss, by_metric=by_metric
        )
    if not matchups:
        return None
    found = matchups.values()
    families = [matchup.entry.family for matchup in found]
    by_metric = None
    if any(matchup.by_metric for matchup in found):
        by_metric = geometric_mean([m.by_metric or m.by_loss for m in found], families=families)
    return HeadToHead(
        matchups=matchups,
        by_loss=geometric_mean([matchup.by_loss for matchup in found], families=families),
        by_metric=by_metric,
    )


class Standings:
    """The standings compare every entry of a race with every other. The baseline is first."""

    def __init__(self, envelopes: Sequence[Envelope], *, baseline: str) -> None:
        self.baseline = baseline
        self.workloads = list(dict.fromkeys(envelope.workload for envelope in envelopes))
        self.entries = list(dict.fromkeys([baseline, *(envelope.entry for envelope in envelopes)]))
        self.envelopes = sorted(
            envelopes, key=lambda e: (self.workloads.index(e.workload), self.entries.index(e.entry))
        )
        self.pairs: dict[tuple[str, str], HeadToHead] = {}  # By entry and rival.
        for entry, rival in itertools.permutations(self.entries, 2):
            if pair := head_to_head(self.envelopes_of(entry), self.envelopes_of(rival)):
                self.pairs[entry, rival] = pair

    def envelopes_of(self, entry: str) -> list[Envelope]:
        """Returns an entry's envelope on each workload."""
        return [envelope for envelope in self.envelopes if envelope.entry == entry]

    def over_baseline(self, entry: str, workload: str) -> Matchup | None:
        """Returns an entry's matchup with the baseline on a workload, if there is one."""
        pair = self.pairs.get((entry, self.baseline))
        return pair.matchups.get(workload) if pair else None


def mean_with_margin(values: np.ndarray) -> tuple[float, float]:
    """Returns the mean of the finished runs and its 95% margin. Either is NaN with too few runs."""
    finished = values[~np.isnan(values)]
    if len(finished) < 2:
        return float(finished[0]) if len(finished) else math.nan, math.nan
    with np.errstate(over="ignore", invalid="ignore"):
        error = finished.std(ddof=1) / math.sqrt(len(finished))
        return float(finished.mean()), float(stdtrit(len(finished) - 1, _QUANTILE) * error)

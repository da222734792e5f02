"""An optimizer's final loss against its budget, and the speed-up of one such curve over another."""

import itertools
from typing import Any, Literal

import msgspec


class BudgetResult(msgspec.Struct, frozen=True, kw_only=True):
    """What an entry's best configuration reaches with one budget."""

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
    """The results of one entry on one workload, at three or more ascending budgets."""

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

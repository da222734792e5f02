"""Prints sprint's gains over its tuned rivals, from the logs of a study on `official_small`.

Sprint and Muon must have run on past the target, since one column races them to Muon's own result.
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from algoperf_shim.workloads import builtin_class, expanded

_RIVALS = ("tuned_nadamw", "tuned_muon", "tuned_normuon")
_STEPS, _TIME = "global_step", "accumulated_submission_time"
_MARGIN = 0.005  # A cosine ends flat, so the step at which it has its very last value says little.
_HEAD = [
    *("Case", "Sprint's steps", "Over NAdamW", "Muon", "NorMuon"),
    *("To Muon's result", "In time, over NAdamW", "Muon"),
]


def to_reach(runs: Sequence[pd.DataFrame], level: float, by: str) -> list[float]:
    return [min(run[by][run["cost"] <= level], default=math.inf) for run in runs]


def gains_on(name: str, logs: Path) -> tuple[list[float], list[float]]:
    """Returns sprint's steps with each seed, and the ratios of the medians."""
    case = builtin_class(name)
    metric, sign = case.target_metric_name, -1 if case.higher_is_better else 1
    runs = {}
    for label in ("sprint", *_RIVALS):
        files = sorted(logs.glob(f"{label}/*/{name}_jax/*/eval_measurements.csv"))
        tables = map(pd.read_csv, files)
        runs[label] = [run.assign(cost=sign * run[f"validation/{metric}"]) for run in tables]
    target = sign * case.validation_target_value
    final = statistics.median(run["cost"].iloc[-1] for run in runs["tuned_muon"])
    muons = final ** (1 + _MARGIN) if metric == "ppl" else final + _MARGIN * abs(final)

    def gain(rival: str, level: float, by: str) -> float:
        theirs, ours = (statistics.median(to_reach(runs[n], level, by)) for n in (rival, "sprint"))
        return theirs / ours

    gains = [gain(rival, target, _STEPS) for rival in _RIVALS] + [gain("tuned_muon", muons, _STEPS)]
    gains += [gain(rival, target, _TIME) for rival in _RIVALS[:2]]
    return to_reach(runs["sprint"], target, _STEPS), gains


def spelled(gain: float) -> str:
    if math.isnan(gain):
        return "both miss"
    return {0: "miss", math.inf: "it misses"}.get(gain, f"{gain:.2f}×")


def mean_of(gains: Sequence[float]) -> str:
    """The geometric mean leaves out a case that either side misses, and says how many count."""
    known = [gain for gain in gains if 0 < gain < math.inf]
    mean = spelled(statistics.geometric_mean(known) if known else math.nan)
    return f"**{mean}**" + f" on {len(known)}" * (len(known) < len(gains))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path)
    logs, every = parser.parse_args().logs, []
    rows = [_HEAD, ["---"] * len(_HEAD)]
    for group, title in (("held_out", "Held out"), ("seen", "Seen")):
        found = {name: gains_on(name, logs) for name in expanded([f"official_small_{group}"])}
        for name, (steps, gains) in found.items():
            counts = ", ".join(f"{n:,}" if n < math.inf else "miss" for n in steps)
            rows.append([f"`{name}`", counts, *map(spelled, gains)])
        every += (own := [gains for _, gains in found.values()])
        rows.append([f"**{title}**", "", *map(mean_of, zip(*own, strict=True))])
    rows.append(["**All**", "", *map(mean_of, zip(*every, strict=True))])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()

"""Prints sprint's gains over its tuned rivals, from the logs of two studies on `official_small`.

The first races all to the target. In the second, sprint and Muon run on past it, since one column
races them to Muon's own result.
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from algoperf_shim.results.logs import Trial, read_logs
from algoperf_shim.workloads import expanded

_RIVALS = ("tuned_nadamw", "tuned_muon", "tuned_normuon")
_MARGIN = 0.005  # A cosine ends flat, so the step at which it has its very last value says little.
_HEAD = [
    *("Case", "Sprint's steps", "Over NAdamW", "Muon", "NorMuon"),
    *("To Muon's result", "In time, over NAdamW", "Muon"),
]


def runs_of(trials: Sequence[Trial], label: str, name: str) -> list[Trial]:
    return [trial for trial in trials if (trial.submission, trial.workload) == (label, name)]


def gain_to_muons_result(trials: Sequence[Trial], name: str) -> float:
    theirs, ours = (runs_of(trials, label, name) for label in ("tuned_muon", "sprint"))
    target, final = theirs[0].target, statistics.median(t.evaluations[-1].value for t in theirs)
    slack = _MARGIN * abs(final) * (-1 if target.higher_is_better else 1)
    level = final ** (1 + _MARGIN) if target.metric == "ppl" else final + slack

    def steps(runs: Sequence[Trial]) -> float:
        raced = (replace(run, target=replace(target, value=level)) for run in runs)
        return statistics.median(run.to_target("steps") for run in raced)

    return steps(theirs) / steps(ours)


def gains_on(
    name: str, raced: Sequence[Trial], whole: Sequence[Trial]
) -> tuple[list[float], list[float]]:
    """Returns sprint's steps with each seed, and the ratios of the medians."""

    def taken(label: str, by: str) -> list[float]:
        return [run.to_target(by) for run in runs_of(raced, label, name)]

    def gain(rival: str, by: str) -> float:
        return statistics.median(taken(rival, by)) / statistics.median(taken("sprint", by))

    gains = [*(gain(rival, "steps") for rival in _RIVALS), gain_to_muons_result(whole, name)]
    return taken("sprint", "steps"), gains + [gain(rival, "time") for rival in _RIVALS[:2]]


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
    parser.add_argument("folders", type=Path, nargs=2)
    logs, every = [read_logs(folder).trials for folder in parser.parse_args().folders], []
    rows = [_HEAD, ["---"] * len(_HEAD)]
    for group, title in (("held_out", "Held out"), ("seen", "Seen")):
        found = {name: gains_on(name, *logs) for name in expanded([f"official_small_{group}"])}
        for name, (steps, gains) in found.items():
            counts = ", ".join(f"{n:,.0f}" if n < math.inf else "miss" for n in steps)
            rows.append([f"`{name}`", counts, *map(spelled, gains)])
        every += (own := [gains for _, gains in found.values()])
        rows.append([f"**{title}**", "", *map(mean_of, zip(*own, strict=True))])
    rows.append(["**All**", "", *map(mean_of, zip(*every, strict=True))])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()

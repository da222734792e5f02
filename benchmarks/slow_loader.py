"""Measures what echoing gains for sprint when the loader lags, on a simulated clock."""

import argparse
import functools
import json
import math
import statistics
from typing import Any

from algoperf_shim.workloads import load_workload

from . import loader_cases, simulated
from .measure import print_table

_CASES = ("plain", "deep", "post_norm", "lstm", "large_table", "siren", "read_once")
_SPEECH = {"conformer": loader_cases.Conformer, "deepspeech": loader_cases.Deepspeech}
_LAG, _SPEECH_LAG = 4, 3.5  # The loader's time for a batch, in steps.
# A speech model's time budget covers this fraction of the steps that it needs without echoing.
_AFFORDED = 0.4
_TARGET_SEED, _OFF = 100, {"echo_limit": 0}


class Race:
    """Times sprint to a target on one case.

    A case without a tuned baseline takes its target from sprint with an instant loader.
    """

    def __init__(self, case: str, data_dir: str | None, seeds: list[int]) -> None:
        own = _SPEECH | {"read_once": loader_cases.ReadOnce}
        self.workload: Any = own[case]() if case in own else load_workload(case)[1]
        self.workload.traces_rates, self._seeds = True, seeds
        self._curve = functools.partial(simulated.curve, self.workload, data_dir)
        if case in own:
            steps = self.workload.step_hint * (0.6 if case in _SPEECH else 0.8)
            last = self._curve(_OFF, _TARGET_SEED, 0, steps)[-3:]
            self.target = statistics.mean(evaluation.metric for evaluation in last)
        else:
            self.target = self.workload.validation_target_value

    def seconds(self, hparams: dict[str, Any], lag: float, budget: float) -> list[float]:
        """Returns the simulated seconds to the target for each seed, with infinity for a miss."""
        ends = (self._curve(hparams, seed, lag, budget, self.target)[-1] for seed in self._seeds)
        return [
            x.seconds if self.workload._meets(x.metric, self.target) else math.inf for x in ends
        ]


def shown(times: list[float]) -> str:
    """Returns times as text, with "miss" for infinity."""
    return ", ".join("miss" if time == math.inf else f"{time:,.0f}" for time in times)


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*_CASES, *_SPEECH])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--hparams",
        "--keys",
        type=json.loads,
        default={},
        help="Set these, as JSON, in the runs with echoing.",
    )
    parser.add_argument("--data_dir")
    args = parser.parse_args()
    rows = []
    for case in args.cases:
        race = Race(case, args.data_dir, args.seeds)
        hint = race.workload.step_hint
        if case in _SPEECH:
            instant = race.seconds(_OFF, 0, 2 * hint)
            budget = _AFFORDED * statistics.median(instant) * _SPEECH_LAG
            by_clock = ({**hparams, "finish_by_clock": True} for hparams in (_OFF, args.hparams))
            without, with_echoing = (
                race.seconds(hparams, _SPEECH_LAG, budget) for hparams in by_clock
            )
            cells = f"{race.target:.3f}", shown(instant), f"{budget:,.0f}", shown(without)
            ratio = statistics.median(with_echoing) / statistics.median(instant)
        else:
            without, with_echoing = (
                race.seconds(k, _LAG, 2 * _LAG * hint) for k in (_OFF, args.hparams)
            )
            cells = f"{race.target:.3f}", "", f"{2 * _LAG * hint:,.0f}", shown(without)
            ratio = statistics.median(without) / statistics.median(with_echoing)
        rows.append([f"`{case}`", *cells, shown(with_echoing), f"{ratio:.2f}×"])
    header = ["Case", "Target", "Instant loader", "Budget", "Without echoing", "With it", "Ratio"]
    print_table(header, rows)
    print("For speech, the ratio is the time with echoing over that with an instant loader.")
    print("For the other cases, it is the time without echoing over that with it.")


if __name__ == "__main__":
    main()

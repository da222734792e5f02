"""Part 4: races untuned sprint against tuned Muon on a decoder, for one pass over a text."""

import dataclasses
import functools
import json
from pathlib import Path

from algoperf_shim import workloads
from algoperf_shim.errors import ShimError
from algoperf_shim.workloads.shakespeare import CONTEXT

from .progress import Part, Row

_TRAINING_FRACTION = 0.9  # Of the text. The rest leaves room for the validation and test splits.
_FEWEST_STEPS = 16  # The smallest budget is a quarter of the steps.
_COLUMNS = ["entry", "rival", "bound", "speedup", "interval_low", "interval_high", "notes"]


@dataclasses.dataclass(frozen=True)
class _Size:
    width: int
    depth: int
    batch_size: int
    most_steps: int
    tuning_trials: int


# A block has 10 · width² weights, so the full size has 21 million.
_FULL = _Size(width=512, depth=8, batch_size=512, most_steps=4000, tuning_trials=16)
_TINY = _Size(width=32, depth=1, batch_size=8, most_steps=16, tuning_trials=4)


def part(text: Path, *, experiment_dir: Path, tiny: bool) -> Part:
    """Returns part 4, with as many steps as one pass over the text allows."""
    size = _TINY if tiny else _FULL
    bytes_per_step = size.batch_size * (CONTEXT + 1) / _TRAINING_FRACTION
    steps = min(int(text.stat().st_size / bytes_per_step), size.most_steps)
    if steps < _FEWEST_STEPS:
        raise ShimError(f"One pass over {text} has only {steps} steps. Give a longer --text.")
    case = functools.partial(_race, text, size=size, steps=steps, experiment_dir=experiment_dir)
    return Part(title="4. Sprint against Muon", cases={f"{steps} steps on {text.name}": case})


def _race(text: Path, *, size: _Size, steps: int, experiment_dir: Path) -> list[Row]:
    """Runs or resumes the race, and returns sprint's rows."""
    from algoperf_shim import api  # Parts 1 to 3 must run without the libraries that it needs.

    decoder = workloads.builtin(
        "small_lm",
        width=size.width,
        depth=size.depth,
        steps=steps,
        batch_size=size.batch_size,
        text=text,
    )
    result = api.race(
        {"sprint": "sprint", "muon": "muon"},
        [decoder],
        untuned=["sprint"],
        rivals=[],
        baseline="muon",
        budgets=(0.25, 0.5, 1),
        num_seeds=3,
        num_tuning_trials=size.tuning_trials,
        jobs=0,
        experiment_dir=experiment_dir,
    )
    frame = result.to_frame()
    wanted = (frame["entry"] == "sprint") & (frame["workload"] == decoder.name)
    return json.loads(frame.loc[wanted, _COLUMNS].to_json(orient="records"))

"""What a trial logged while it trained: its scalars, its layers and its faults."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .bands import Curve
from .logs import Logs, Trial
from .tables import STEP, read_cells, read_columns, read_headings

SCALARS = {"loss": "batch loss", "grad_norm": "gradient norm"}
TRAINING_LOSS = "training loss"
QUANTITIES = {
    "grad_norm": "gradient norm",
    "update_norm": "update norm",
    "weight_norm": "weight norm",
    "update_ratio": "update norm / weight norm",
}
_LAYER = re.compile(rf"layer/(.*)/({'|'.join(QUANTITIES)})", re.IGNORECASE)
_FAULT = re.compile(r"fault/(gradient|update)/(.*)", re.IGNORECASE)


class Fault(NamedTuple):
    """A fault names a skipped step and the first parameter that went wrong in it."""

    step: float
    kind: str  # "gradient" or "update"
    path: str


class Layers(NamedTuple):
    """These are the norms that a trial logged for each parameter."""

    paths: list[str]
    steps: np.ndarray
    values: dict[str, np.ma.MaskedArray]  # By quantity, then path and step. A gap is masked.

    def rows(self, quantity: str, submission: str) -> list[dict[str, Any]]:
        """Returns a row for each logged value of one quantity."""
        return [
            {"submission": submission, "path": self.paths[i], "step": self.steps[j], quantity: x}
            for (i, j), x in np.ma.ndenumerate(self.values[quantity])
        ]


def scalars(logs: Logs, trial: Trial) -> dict[str, Curve]:
    """Returns the curves that a trial logged while it trained, by their labels."""

    def label(heading: str) -> str | None:
        name = heading.lower()
        return heading if name.startswith("optimizer/") else SCALARS.get(name)

    steps, columns = _measurements(logs, trial, label)
    if (path := trial.folder / "eval_measurements.csv").exists():
        found = read_columns(path, (STEP, "train/loss", "train/ctc_loss"), lambda known: None)
        evaluated = found.pop(STEP, [])
    else:
        found = {}
        evaluated = []
    series = [(TRAINING_LOSS, zip(evaluated, values, strict=True)) for values in found.values()]
    curves = {}
    for name, pairs in [*series, *((n, zip(steps, v, strict=True)) for n, v in columns.items())]:
        if kept := [(x, y) for x, y in pairs if y is not None and math.isfinite(x)]:
            curves[name] = Curve(
                [x for x, _ in kept], [y for _, y in kept], trial.hit() is not None
            )
    return curves


def faults(logs: Logs, trial: Trial) -> list[Fault]:
    """Returns a trial's skipped steps, in order."""
    _, columns = _measurements(logs, trial, lambda h: h if _FAULT.fullmatch(h) else None)
    found = {
        Fault(step, match[1].lower(), match[2])
        for heading, steps in columns.items()
        if (match := _FAULT.fullmatch(heading))
        for step in steps
        if step is not None and math.isfinite(step)
    }
    return sorted(found)


def has_layers(trial: Trial) -> bool:
    """Returns whether a trial logged the norms of its layers."""
    headings = read_headings(trial.folder / "measurements.csv", lambda problem: None)
    return any(map(_LAYER.fullmatch, headings))


def layers(logs: Logs, trial: Trial) -> Layers | None:
    """Returns the norms that a trial logged for its layers, or `None` if it logged none."""
    steps, columns = _measurements(logs, trial, lambda h: h if _LAYER.fullmatch(h) else None)
    rows = {  # If a resumed run logged a step again, the later row counts.
        step: row
        for row, step in enumerate(steps)
        if math.isfinite(step) and any(column[row] is not None for column in columns.values())
    }
    if not rows:
        return None
    order = sorted(rows)
    matches = [match for heading in columns if (match := _LAYER.fullmatch(heading))]
    paths = sorted({match[1] for match in matches}, key=_naturally)
    values = {
        quantity: np.ma.array(np.zeros((len(paths), len(order))), mask=True)
        for quantity in QUANTITIES
        if any(match[2].lower() == quantity for match in matches)
    }
    for match in matches:
        cells = [columns[match[0]][rows[step]] for step in order]
        # The official logger writes a NaN as a blank. Only a weight of 0 has no ratio.
        quantity = match[2].lower()
        blank = [cell is None and quantity == "update_ratio" for cell in cells]
        values[quantity][paths.index(match[1])] = np.ma.array(np.array(cells, float), mask=blank)
    return Layers(paths, np.array(order), values)


def _naturally(path: str) -> tuple[str, str]:
    """Returns a sort key that puts Dense_2 before Dense_10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), path), path


def _measurements(
    logs: Logs, trial: Trial, name_of: Callable[[str], str | None]
) -> tuple[list[float], dict[str, list[float | None]]]:
    path = trial.folder / "measurements.csv"

    def note(problem: str) -> None:
        logs.note(path, problem)

    if not (path.exists() and any(map(name_of, read_headings(path, note)))):
        return [], {}
    columns = read_cells(path, lambda h: STEP if h.lower() == STEP else name_of(h), note)
    return [math.nan if step is None else step for step in columns.pop(STEP, [])], columns

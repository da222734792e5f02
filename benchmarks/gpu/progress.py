"""Saves each result as it comes, so that a run can stop at any moment and go on later."""

import contextlib
import dataclasses
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax

from algoperf_shim.errors import ShimError, summary
from algoperf_shim.files import read_json, write_json

Row: TypeAlias = dict[str, Any]  # A table's cells, by their columns' headings.
PROBLEM = "Problem"  # Only a row that failed has this column.


@dataclasses.dataclass(frozen=True)
class Part:
    """A part is one table. Each of its cases is measured in one go, and gives some of its rows."""

    title: str
    cases: Mapping[str, Callable[[], list[Row]]]


class Results:
    """Keeps the rows so far in `results.json`, and shows them in `results.md`."""

    def __init__(self, folder: Path, *, tiny: bool) -> None:
        self._path = folder / "results.json"
        devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
        self._setup = f"jax {jax.__version__} on {devices}, at {'tiny' if tiny else 'full'} size"
        self._rows: dict[str, dict[str, list[Row]]] = {}  # By the part's title, and then by case.
        folder.mkdir(parents=True, exist_ok=True)
        if self._path.exists():
            saved = read_json(self._path)
            if saved["setup"] != self._setup:
                raise ShimError(
                    f"{self._path} has results for {saved['setup']}, but this is {self._setup}. "
                    "They can't be compared, so choose another --output_dir."
                )
            self._rows = saved["rows"]

    def pending(self, parts: Sequence[Part]) -> list[tuple[Part, str]]:
        """Returns the new cases and then the failed ones, so that a failure holds nothing up."""
        new = []
        failed = []
        for part in parts:
            for case in part.cases:
                rows = self._rows.get(part.title, {}).get(case)
                if rows is None:
                    new.append((part, case))
                elif any(PROBLEM in row for row in rows):
                    failed.append((part, case))
        return new + failed

    def measure(self, part: Part, case: str) -> None:
        """Runs one case and saves its rows. An error is saved too, since it is a finding."""
        print(f"{part.title}: {case}", flush=True)
        try:
            rows = part.cases[case]()
        except Exception as error:
            traceback.print_exc()
            rows = [{PROBLEM: summary(error)}]
        self._rows.setdefault(part.title, {})[case] = rows
        write_json(self._path, {"setup": self._setup, "rows": self._rows})
        self._path.with_suffix(".md").write_text(self.report(), encoding="utf-8")

    def report(self) -> str:
        """Returns a table for each part, in Markdown."""
        sections = [f"Measured with {self._setup}."]
        for title, cases in sorted(self._rows.items()):
            rows = [{"Case": case} | row for case, own_rows in cases.items() for row in own_rows]
            sections += [f"## {title}", _table(rows)]
        return "\n\n".join(sections) + "\n"


def _table(rows: Sequence[Row]) -> str:
    """Returns rows as Markdown, without tabulate, which a borrowed GPU machine may lack."""

    def cell(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings)]
    lines += [[cell(row.get(heading, "")) for heading in headings] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Interrupts the block as Ctrl-C would. A compile that is under way finishes first."""
    if seconds is None:
        yield
        return
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        # A timer of zero would never go off. It repeats since JAX's callbacks can drop an error.
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6), 10)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)

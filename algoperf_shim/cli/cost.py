"""Usage: algoperf-shim cost SUBMISSION [flags]

Shows what a submission, given as a file or by name, needs on each official workload with four
A100s: its memory, its transfers, and the time that its update adds to the baseline's step. It uses
the self-tuning settings, and needs no data and no GPU. If the extra a100 and the official runner
are installed, XLA compiles the real step for those GPUs. Else the memory is a quick estimate.
"""

from collections.abc import Sequence
from pathlib import Path

import jax
from absl import flags
from rich.progress import track

from ..api.inspecting import cost
from ..api.running import RunArguments
from ..cost.account import Row
from ..cost.memory import SPARE_BYTES
from ..errors import ShimError
from . import options
from .console import errors, output, print_table

# For each table, its columns: the name in cost.csv, the heading and the format.
_MEMORY = (
    ("held_gb", "state and weights", ".2f"),
    ("training_gb", "in training", ".1f"),
    ("evaluation_gb", "in evaluation", ".1f"),
    ("spare_gb", "spare", ".1f"),
    ("fits", "fits", ""),
)
_PROGRAM = (
    ("program", "program", ""),
    ("peak_gb", "peak, GB", ".2f"),
    ("collectives", "collectives", "d"),
    ("collective_mb", "their results, MB", ",.0f"),
    ("stalling_branches", "stalling branches", "d"),
    ("compile_seconds", "compile, CPU s", ".0f"),
)
_WORK = (
    ("gflops", "GFLOPs", ",.1f"),
    ("traffic_gb", "traffic, GB", ".2f"),
    ("collectives", "collectives", ".1f"),
    ("collective_mb", "received, MB", ",.0f"),
    ("serial_kernels", "serial kernels", ".2f"),
    ("host_stalls", "host stalls", ".2f"),
)
_TIME = (
    ("update_ms", "update, ms", ".1f"),
    ("passes", "passes", "d"),
    ("added_ms", "added, ms", ".1f"),
    ("baseline_step_ms", "baseline's step, ms", ",.0f"),
    ("added_share", "added", ".1%"),
)
_MEASURED = (
    ("measured_update_ms", "update, ms", ",.1f"),
    ("measured_nadamw_ms", "NAdamW's update, ms", ",.1f"),
)


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `cost`."""
    options.define(values, RunArguments, "hparams")
    flags.DEFINE_list(
        "workloads", None, "Look at these official workloads. The default is all nine.", values
    )
    flags.DEFINE_string("output_dir", None, "Write the tables into this folder, as CSV.", values)
    flags.DEFINE_bool("compile", False, "Stop with an error if XLA can't compile here.", values)
    flags.DEFINE_bool("quick", False, "Estimate the memory in seconds, and do not compile.", values)
    flags.DEFINE_bool("measure", False, "Also time the update on the devices at hand.", values)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Runs `cost`, and prints its result."""
    if values.compile and values.quick:
        raise ShimError("--compile and --quick contradict each other. Keep one.")
    found = cost(
        options.one_submission(arguments),
        values.workloads or (),
        hparams=options.given(values, RunArguments).get("hparams"),
        compile=values.compile or (False if values.quick else None),
        measure=values.measure,
        track=lambda x: track(
            x, "Working", console=errors, transient=True, disable=not errors.is_terminal
        ),
    )
    rows = found.rows
    program_rows = found.programs.rows
    obstacle = found.obstacle
    folder = values.output_dir and Path(values.output_dir).expanduser()
    _show(f"Memory of {found.name} on one of four A100s, in GB", _MEMORY, rows)
    if program_rows:
        _show("Its programs on one device, by XLA's account", _PROGRAM, program_rows)
    _show("Estimated work of its update on one device, as a mean for a step", _WORK, rows)
    _show("Estimated time", _TIME, rows)
    if values.measure:
        devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
        _show(f"Measured time on {devices}; a dash means too little memory", _MEASURED, rows)
    output.print()
    if tight := [str(row["workload"]) for row in rows if not row["fits"]]:
        output.print(
            f"It leaves less than {SPARE_BYTES / 1e9:g} GB on {', '.join(tight)}. Try --hparam "
            "sharding=optimizer_state, less state or a smaller batch.",
            style="yellow",
            soft_wrap=True,
        )
    if not program_rows:
        reason = f" {obstacle}" if obstacle else ""
        output.print(f"The memory is a quick estimate, not compiled.{reason}", soft_wrap=True)
    output.print(
        "The times come from a model, which docs/official-runner.md states.", soft_wrap=True
    )
    for name, table in (("cost.csv", found), ("programs.csv", found.programs)):
        if folder and table.rows:
            table.to_csv(folder / name)
            output.print(f"Wrote {folder / name}", soft_wrap=True)
        elif folder:  # It would be that of an earlier submission.
            (folder / name).unlink(missing_ok=True)


def _show(title: str, columns: Sequence[tuple[str, str, str]], rows: list[Row]) -> None:
    def cell(value: object, form: str) -> str | None:
        if isinstance(value, bool):
            return "yes" if value else "NO"
        return None if value is None else format(value, form)

    cells = ([row["workload"], *(cell(row[key], form) for key, _, form in columns)] for row in rows)
    print_table(title, ["workload", *(heading for _, heading, _ in columns)], cells)

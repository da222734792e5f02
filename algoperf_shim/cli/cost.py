"""Usage: algoperf-shim cost SUBMISSION [flags]

Shows what a submission, given as a file or by name, needs on each official workload with four
A100s: its memory, its transfers, and the time that its update adds to the baseline's step. It uses
the self-tuning settings, and needs no data and no GPU. If the extra a100 and the official runner
are installed, XLA compiles the real step for those GPUs. Else the memory is a quick estimate.
"""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import flags
from rich.progress import track

from submissions.core import HyperparameterError

from ..cost import compiled, topology
from ..cost.estimate import Estimate, estimate
from ..cost.facts import Facts, official_facts
from ..cost.memory import SPARE_BYTES, Memory
from ..cost.timing import Measurement, measure
from ..errors import ShimError, did_you_mean
from ..files import atomic_write
from ..runner.loading import LoadedSubmission, load_submission
from ..runner.search_space import Point, check_keys
from ..runner.tuning import self_tuning_point
from . import options
from .console import errors, output, print_table

Row = dict[str, str | float | bool | None]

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
    options.define_overrides(values)
    flags.DEFINE_list(
        "workloads", None, "The official workloads to look at. The default is all nine.", values
    )
    flags.DEFINE_string("output_dir", None, "Write the tables into this folder, as CSV.", values)
    flags.DEFINE_bool("compile", False, "Stop with an error if XLA can't compile here.", values)
    flags.DEFINE_bool("quick", False, "Estimate the memory in seconds, and do not compile.", values)
    flags.DEFINE_bool("measure", False, "Also time the update on the devices at hand.", values)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    submission = load_submission(options.one_submission(arguments))
    overrides, workloads = options.options_of(values)["hparams"], _chosen(values.workloads)
    check_keys(overrides, "--hparam")
    point = self_tuning_point(submission, overrides)
    if values.compile and values.quick:
        raise ShimError("--compile and --quick contradict each other. Keep one.")
    obstacle = None if values.quick else topology.missing()
    if obstacle and values.compile:
        raise ShimError(f"{obstacle} Or pass --quick for an estimate.")
    if folder := values.output_dir and Path(values.output_dir).expanduser():
        folder.mkdir(parents=True, exist_ok=True)

    rows: list[Row] = []
    program_rows: list[Row] = []
    for facts in track(
        workloads, "Working", console=errors, transient=True, disable=not errors.is_terminal
    ):
        try:
            found = estimate(submission, point, facts)
        except HyperparameterError as error:
            raise ShimError(f"On {facts.name}: {error}") from None
        programs = {} if values.quick or obstacle else _compiled(submission, point, found)
        memory = compiled.memory_with(found.memory, programs) if programs else found.memory
        rows.append(_row(found, memory) | {"compiled": bool(programs)})
        program_rows += _program_rows(found, programs)
        if values.measure:
            rows[-1] |= _measured(measure(submission, point, found))

    _show(f"Memory of {submission.name} on one of four A100s, in GB", _MEMORY, rows)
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
    output.print("The times come from a model, which docs/cost.md states.", soft_wrap=True)
    for name, table in (("cost.csv", rows), ("programs.csv", program_rows)):
        if folder and table:
            _write(folder / name, table)
            output.print(f"Wrote {folder / name}", soft_wrap=True)
        elif folder:  # It would be that of an earlier submission.
            (folder / name).unlink(missing_ok=True)


def _compiled(
    submission: LoadedSubmission, point: Point | None, found: Estimate
) -> dict[str, compiled.Program]:
    task = str(submission.path), point, found.facts.name, found.batch_size
    return compiled.in_own_process(compiled.official_programs, *task)


def _program_rows(found: Estimate, programs: dict[str, compiled.Program]) -> list[Row]:
    peaks = compiled.peaks(found.memory, programs)
    return [
        {
            "workload": found.facts.name,
            "program": name,
            "peak_gb": peaks[name] / 1e9,
            "collectives": sum(program.contents.collectives.values()),
            "collective_mb": sum(program.contents.collective_bytes.values()) / 1e6,
            "stalling_branches": program.contents.stalls,
            "compile_seconds": program.seconds,
        }
        for name, program in programs.items()
    ]


def _chosen(names: list[str] | None) -> list[Facts]:
    known = official_facts()
    for name in names or ():
        if name not in known:
            raise ShimError(
                f"There is no official workload {name!r}.{did_you_mean(name, known)} "
                f"Choose from: {', '.join(known)}."
            )
    return [known[name] for name in dict.fromkeys(names or known)]


def _row(found: Estimate, memory: Memory) -> Row:
    totals = found.update.totals
    return {
        "workload": found.facts.name,
        "held_gb": memory.held / 1e9,
        "training_gb": memory.training / 1e9,
        "evaluation_gb": memory.evaluation / 1e9,
        "quick_training_gb": found.memory.training / 1e9,
        "spare_gb": memory.spare / 1e9,
        "fits": memory.fits,
        "gflops": totals.flops / 1e9,
        "traffic_gb": totals.traffic_bytes / 1e9,
        "collectives": totals.collectives,
        "collective_mb": totals.collective_bytes / 1e6,
        "serial_kernels": totals.serial_kernels,
        "host_stalls": found.update.stalls,
        "update_ms": totals.seconds * 1e3,
        "passes": found.update.passes,
        "added_ms": found.added_seconds * 1e3,
        "baseline_step_ms": found.facts.step_seconds * 1e3,
        "added_share": found.added_share,
    }


def _measured(times: Measurement | None) -> Row:
    return {
        "measured_update_ms": times.seconds * 1e3 if times else None,
        "measured_nadamw_ms": times.baseline_seconds * 1e3 if times else None,
    }


def _show(title: str, columns: Sequence[tuple[str, str, str]], rows: list[Row]) -> None:
    def cell(value: object, form: str) -> str | None:
        if isinstance(value, bool):
            return "yes" if value else "NO"
        return None if value is None else format(value, form)

    cells = ([row["workload"], *(cell(row[key], form) for key, _, form in columns)] for row in rows)
    print_table(title, ["workload", *(heading for _, heading, _ in columns)], cells)


def _write(path: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        {k: round(v, 6) if isinstance(v, float) else v for k, v in r.items()} for r in rows
    )
    with atomic_write(path) as file:
        file.write(text.getvalue().encode())

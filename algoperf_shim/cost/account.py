"""A submission's memory, work and time on each official workload, as rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from submissions.core import HyperparameterError

from ..errors import ShimError, did_you_mean
from ..runner.plan.loading import LoadedSubmission
from ..runner.plan.search_space import Configuration, check_hparam_names
from ..runner.plan.tuning import self_tuning_configuration
from . import compiled, timing, topology
from .estimate import Estimate, estimate
from .facts import Facts, official_facts
from .memory import Memory
from .timing import Measurement

Row = dict[str, Any]


def account(
    submission: LoadedSubmission,
    overrides: Configuration,
    names: Sequence[str],
    compiles: bool | None,
    measures: bool,
    track: Callable[[list[Facts]], Iterable[Facts]],
) -> tuple[list[Row], list[Row], str | None]:
    """Returns a row for each workload and for each program, and why it did not compile, if so."""
    check_hparam_names(overrides, "--hparam")
    configuration = self_tuning_configuration(submission, overrides)
    workloads = _chosen(names)
    obstacle = None if compiles is False else topology.missing()
    if obstacle and compiles:
        raise ShimError(f"{obstacle} Or pass --quick for an estimate.")
    rows = list[Row]()
    program_rows = list[Row]()
    for facts in track(workloads):
        try:
            found = estimate(submission, configuration, facts)
        except HyperparameterError as error:
            raise ShimError(f"On {facts.name}: {error}") from None
        programs = (
            {} if compiles is False or obstacle else _compiled(submission, configuration, found)
        )
        memory = compiled.memory_with(found.memory, programs) if programs else found.memory
        rows.append(_row(found, memory) | {"compiled": bool(programs)})
        program_rows += _program_rows(found, programs)
        if measures:
            rows[-1] |= _measured(timing.measure(submission, configuration, found))
    return rows, program_rows, obstacle


def _compiled(
    submission: LoadedSubmission, configuration: Configuration | None, found: Estimate
) -> dict[str, compiled.Program]:
    return compiled.in_own_process(
        compiled.official_programs,
        source=submission.source,
        configuration=configuration,
        name=found.facts.name,
        size=found.batch_size,
    )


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


def _chosen(names: Sequence[str]) -> list[Facts]:
    known = official_facts()
    for name in names:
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
        "added_share": found.added_fraction,
    }


def _measured(times: Measurement | None) -> Row:
    return {
        "measured_update_ms": times.seconds * 1e3 if times else None,
        "measured_nadamw_ms": times.baseline_seconds * 1e3 if times else None,
    }

"""Looks for the faults in a JAX submission that show only after hours on the official runner."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from ...errors import ShimError, summary
from ...old_api import changes_needed
from ...runner.plan.loading import find_submission
from ...runner.plan.objects import Source
from ...runner.plan.options import Options
from ...runner.plan.tuning import default_ruleset, search_space_of
from . import devices, fitting, interface, own_workload, saving, training
from .findings import Finding, Findings, Skipped, Subject

T = TypeVar("T")

_READING = (interface.functions, interface.batch_sizes, interface.search_space)
_TRAINING = (
    training.learning,
    training.recompiling,
    training.batch_norm,
    training.regularisation,
    training.masked_batch,
    training.repeatability,
    training.evaluation,
    saving.checkpoints,
    devices.devices,
    fitting.memory,
)
# If one of these fails, the checks that train after it would only repeat its finding.
_NEEDED = ("functions", "learning", "repeatability", "workload_training")


@dataclasses.dataclass(frozen=True)
class Result:
    """A result holds the findings of one check."""

    name: str
    findings: list[Finding]
    skipped: str = ""  # Why, if the check could say nothing.

    @property
    def failed(self) -> bool:
        """Returns whether any finding is a failure."""
        return any(finding.is_failure for finding in self.findings)


def check(
    options: Options, workload: Source | None = None, submission_too: bool = True
) -> Iterator[Result]:
    """Yields each check's result as it ends. Those on `workload` come first."""
    try:
        submission = find_submission(options.submission_path)
    except Exception as error:
        if not Path(str(options.submission_path)).expanduser().exists():
            raise
        problem = str(error) if isinstance(error, ShimError) else f"{summary(error)}."
        yield Result("import", [Finding(problem, "Make it import on the runner's versions.")])
        return
    space = None
    if (options.tuning_ruleset or default_ruleset(options, submission)) == "external":
        space = search_space_of(options, submission)
        if space is None or not space.is_file():
            raise ShimError(
                f"There is no search space {space or 'beside the submission'}. Pass "
                "--tuning_search_space=FILE, or --tuning_ruleset=self."
            )
    elif options.tuning_search_space:
        raise ShimError("Self-tuning reads no search space. Remove --tuning_search_space.")

    subject = Subject(submission, space, options.hparams)
    blocked = ""
    if workload is not None:
        yield from _on_workload(own_workload.OnWorkload(subject, workload, options.data_dir))
    if not submission_too:
        return
    reference = training.ReferenceRun(subject)
    for reading in _READING:
        yield (result := _run(reading, subject, subject))
        blocked = blocked or _blocks(result)
    for test in _TRAINING:
        yield (
            result := Result(test.__name__, [], blocked)
            if blocked
            else _run(test, reference, subject)
        )
        blocked = blocked or _blocks(result)


def _on_workload(run: own_workload.OnWorkload) -> Iterator[Result]:
    blocked = ""
    for test in own_workload.CHECKS:
        result = Result(test.__name__, [], blocked) if blocked else _run(test, run, run.subject)
        yield result
        blocked = blocked or _blocks(result)


def _blocks(result: Result) -> str:
    """Returns why the checks that train after this one can say nothing, if that is so."""
    if result.name not in _NEEDED:
        return ""
    return result.skipped or (f"{result.name} failed" if result.failed else "")


def _run(test: Callable[[T], Findings], argument: T, subject: Subject) -> Result:
    try:
        return Result(test.__name__, list(test(argument)))
    except Skipped as reason:
        return Result(test.__name__, [], str(reason))
    except Exception as error:
        fix = "Correct that: the official runner would stop there too."
        if changes := changes_needed(subject.submission.path, error):
            fix = f"Move it from the API before v1.0 to the present one. {changes}"
        return Result(test.__name__, [Finding(f"It stops with {subject.describe(error)}", fix)])

"""The functions that look at a submission, or fetch or write for it, without a trial."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from submissions.core.hyperparameters import fields_of

from .. import workloads as builtin
from ..authoring import check as checking
from ..authoring import explain as explaining
from ..authoring import export as exporting
from ..cost import account
from ..errors import ShimError
from ..runner.plan.accepting import (
    SubmissionLike,
    Submissions,
    WorkloadLike,
    several,
    workload_source,
)
from ..runner.plan.loading import builtin_names, load_submission
from ..runner.plan.options import Options, Ruleset
from ..runner.plan.run_configs import run_config_of
from .frames import PathLike, Rows, listed
from .running import single_options


@dataclasses.dataclass(frozen=True)
class Checks(Rows):
    """The result of `check` has a row for each finding, and for each check that has none."""

    failures: int
    warnings: int


def check(
    submission: SubmissionLike | None = None,
    *,
    workload: WorkloadLike | None = None,
    tuning_ruleset: Ruleset | None = None,
    tuning_search_space: PathLike | None = None,
    data_dir: PathLike | None = None,
    on_result: Callable[[checking.Result], None] = lambda result: None,
) -> Checks:
    """Trains on a tiny workload, and on `workload` if there is one, and looks for faults."""
    run_config = run_config_of("nadamw" if submission is None else submission)
    source = None if workload is None else workload_source(workload)
    options = Options(
        tuning_ruleset=tuning_ruleset, tuning_search_space=tuning_search_space, data_dir=data_dir
    )
    if source or not run_config.is_configured:
        options = single_options(run_config, options.but(workload=source))
    else:
        options = run_config.for_all_workloads(options.but(tuning_ruleset=tuning_ruleset or "self"))
    rows = []
    for result in checking.check(options, source, submission is not None or source is None):
        on_result(result)
        found = [
            ("failure" if x.is_failure else "warning", x.problem, x.fix) for x in result.findings
        ]
        for status, problem, fix in found or [
            ("skipped" if result.skipped else "ok", result.skipped, "")
        ]:
            rows.append({"check": result.name, "status": status, "problem": problem, "fix": fix})
    statuses = [row["status"] for row in rows]
    return Checks(rows, statuses.count("failure"), statuses.count("warning"))


@dataclasses.dataclass(frozen=True)
class Explained(Rows):
    """The result of `explain` has a row for each parameter."""

    explanation: explaining.Explanation = dataclasses.field(repr=False)


def explain(
    submission: SubmissionLike = "nadamw",
    workload: WorkloadLike = "digits",
    *,
    hparams: Mapping[str, Any] | None = None,
    tuning_search_space: PathLike | None = None,
    batch_size: int | None = None,
    data_dir: PathLike | None = None,
) -> Explained:
    """Works out what a submission would do on a workload in its first trial."""
    options = Options(
        workload=workload_source(workload),
        hparams=dict(hparams or {}),
        tuning_search_space=tuning_search_space,
        batch_size=batch_size,
        data_dir=data_dir,
    )
    found = explaining.explain(single_options(run_config_of(submission), options))
    return Explained([vars(p) | {"role": p.role.spelled} for p in found.parameters], found)


@dataclasses.dataclass(frozen=True)
class Cost(Rows):
    """The result of `cost` has a row for each official workload."""

    name: str
    programs: Rows  # A row for each program that XLA compiled.
    obstacle: str | None  # Why XLA could not compile here, if it could not.


def cost(
    submission: SubmissionLike,
    workloads: str | Sequence[str] = (),
    *,
    hparams: Mapping[str, Any] | None = None,
    compile: bool | None = None,
    measure: bool = False,
    track: Callable[[list[Any]], Iterable[Any]] = iter,
) -> Cost:
    """Works out a submission's memory and added time on four A100s.

    By default it covers all nine official workloads, and compiles with XLA if it can.
    """
    options = run_config_of(submission).for_all_workloads(Options(hparams=dict(hparams or {})))
    loaded = load_submission(options.submission_path)
    rows, programs, obstacle = account.account(
        loaded,
        overrides=options.hparams,
        names=listed(workloads),
        compiles=compile,
        measures=measure,
        track=track,
    )
    return Cost(rows, loaded.name, Rows(programs), obstacle)


@dataclasses.dataclass(frozen=True)
class Export(Rows):
    """The result of `export` has a row for each file."""

    folder: Path


def export(
    submission: SubmissionLike,
    tuning_ruleset: Ruleset,
    output_dir: PathLike,
    *,
    hparams: Mapping[str, Any] | None = None,
    tuning_search_space: PathLike | None = None,
    name: str | None = None,
    authors: str = "",
    affiliations: str = "",
    overwrite: bool = False,
) -> Export:
    """Writes a submission as a leaderboard entry that stands on its own."""
    options = Options(
        hparams=dict(hparams or {}),
        tuning_ruleset=tuning_ruleset,
        tuning_search_space=tuning_search_space,
        overwrite=overwrite,
    )
    run_config = run_config_of(submission)
    caveat = exporting.tuning_caveat(run_config.settings_file, options.tuning_search_space)
    entry = exporting.Entry(name, authors, affiliations, caveat)
    folder = exporting.export(
        run_config.for_all_workloads(options), entry, Path(output_dir).expanduser()
    )
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return Export([{"file": str(path), "bytes": path.stat().st_size} for path in files], folder)


def fetch(workloads: str | Sequence[str] = (), *, data_dir: PathLike | None = None) -> Rows:
    """Downloads and verifies data. A file that fails has its error in its row."""
    rows = []
    for file in builtin.files_to_fetch(builtin.expanded(listed(workloads))):
        rows.append({"file": f"{file.folder}/{file.name}", "error": ""})
        try:
            file.ensure(os.fspath(data_dir) if data_dir else None)
        except ShimError as error:
            rows[-1]["error"] = str(error)
    return Rows(rows)


def catalogue(submissions: Submissions = ()) -> Rows:
    """Returns a row for each hyperparameter of each submission, by default all built-in ones."""
    rows = []
    for reference in [item for _, item in several(submissions)] or builtin_names():
        options = run_config_of(reference).for_all_workloads(Options())
        submission = load_submission(options.submission_path)
        if (settings := submission.check(options.hparams, str(reference))) is None:
            raise ShimError(
                f"{submission.name} is not built on `Submission`, so its hyperparameters are not "
                "declared. Read its source or its search space."
            )
        for key, field in fields_of(type(settings)).items():
            described = {
                "default": getattr(settings, key),
                "allowed": field.allowed,
                "meaning": field.doc,
            }
            rows.append({"submission": submission.name, "key": key, **described})
    return Rows(rows)

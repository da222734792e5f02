"""Loads a command's submissions and workloads once, and notes which version of each it runs."""

import dataclasses
from typing import Any, NamedTuple

from ... import spec, workloads
from ...declaring import PathLike
from ...errors import ShimError
from ...importing import forget_file
from ..plan.accepting import several, workload_source
from ..plan.loading import LoadedSubmission, load_submission, load_workload, workload_name
from ..plan.objects import Source
from ..plan.run_configs import check_label
from ..store.origin import Origin, origin_of
from ..store.versions import Code, Version, WorkloadVersion, code_of, workload_version


class LoadedWorkload(NamedTuple):
    """A loaded workload comes with its name, its source and its version."""

    name: str
    source: Source
    workload: spec.Workload
    version: WorkloadVersion


def load_afresh(source: Source, data_dir: PathLike | None) -> LoadedWorkload:
    """Loads a workload, and runs its file again if it has one."""
    _forget_file_of(source)
    return _loaded(source, data_dir)


def _forget_file_of(source: Source) -> None:
    """Makes a workload's file run again at its next load, since its data may have changed."""
    if isinstance(source, str) and (path := workloads.file_of(source)):
        forget_file(path)


def _loaded(source: Source, data_dir: PathLike | None) -> LoadedWorkload:
    name, workload = load_workload(source)
    check_label(name)
    version = workload_version(source, workload, workloads.prepare_data(workload, data_dir))
    return LoadedWorkload(name, source, workload, version)


def load_workloads(given: Any, data_dir: PathLike | None) -> dict[str, LoadedWorkload]:
    """Takes workloads in any form, and returns them by name. Their data is checked."""
    sources: dict[str, Source] = {}
    for label, item in several(given):
        source = workload_source(item, label)
        _forget_file_of(source)
        for one in workloads.expanded([source]) if isinstance(source, str) else [source]:
            if sources.setdefault(name := workload_name(one), one) != one:
                raise ShimError(
                    f"Two workloads are named {name}. Give each a file of its own name, or in "
                    "Python pass a mapping from names to workloads."
                )
    if not sources:
        raise ShimError("There is nothing to train on. Name at least one workload.")
    return {name: _loaded(source, data_dir) for name, source in sources.items()}


@dataclasses.dataclass(frozen=True)
class Subject:
    """A subject records the versions of a submission and a workload when a command began.

    It is sent to the workers, which check that they run the same versions.
    """

    submission: Source
    workload: Source
    code: Code
    workload_version: WorkloadVersion
    origin: Origin
    seconds: float  # The workload's time budget under external tuning.

    @property
    def version(self) -> Version:
        """Returns the digests of the user's code, the plugin and the workload."""
        return Version(self.code.users, self.code.ours, self.workload_version.digest)

    def is_unchanged(self, data_digest: str) -> bool:
        """Returns whether the code on disk and the data are still those of this subject."""
        is_on_disk = self.code.is_on_disk() and self.workload_version.code.is_on_disk()
        return is_on_disk and data_digest == self.workload_version.data


class Subjects:
    """Works out the version of each submission once."""

    def __init__(self) -> None:
        self._known: dict[Source, tuple[LoadedSubmission, Code, Origin]] = {}

    def submission(self, source: Source) -> LoadedSubmission:
        """Returns the loaded submission, and records its version at the first call."""
        if source not in self._known:
            submission = load_submission(source)
            code = code_of(submission)
            self._known[source] = submission, code, origin_of(code)
        return self._known[source][0]

    def of(self, source: Source, loaded: LoadedWorkload) -> Subject:
        """Returns the subject for a submission on a workload."""
        self.submission(source)
        submission, code, origin = self._known[source]
        return Subject(
            submission=submission.source,
            workload=loaded.source,
            code=code,
            workload_version=loaded.version,
            origin=origin,
            seconds=loaded.workload.max_allowed_runtime_sec,
        )

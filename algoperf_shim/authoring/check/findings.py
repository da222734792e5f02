"""What a check is given, and what it finds."""

import dataclasses
import functools
import traceback
from collections.abc import Iterator
from pathlib import Path

from ...errors import ShimError, summary
from ...runner.plan.loading import LoadedSubmission
from ...runner.plan.search_space import Configuration, read_search_space
from ...runner.plan.tuning import self_tuning_configuration


@dataclasses.dataclass(frozen=True)
class Finding:
    """A finding names a problem and its fix."""

    problem: str
    fix: str
    is_failure: bool = True  # Or else a warning.


Findings = Iterator[Finding]


class Skipped(Exception):
    """The check can say nothing, for the reason given."""


@dataclasses.dataclass(frozen=True)
class Subject:
    """The subject of the checks is a submission, with its search space unless it self-tunes."""

    submission: LoadedSubmission
    search_space: Path | None
    # The hyperparameters from a settings file.
    tuned: Configuration = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def configuration(self) -> Configuration | None:
        """Returns the configuration that the checks train with."""
        if self.search_space is None:
            return self_tuning_configuration(self.submission, self.tuned) if self.tuned else None
        try:
            (configuration,) = read_search_space(self.search_space).configurations(1, 0)
            self.submission.check(configuration, str(self.search_space))
        except ShimError:
            raise Skipped("search_space failed") from None
        return configuration

    def describe(self, error: BaseException) -> str:
        """Returns an error in one line, with its last place in the submission's folder."""
        folder = Path(str(self.submission.module.__file__)).parent
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).parent == folder]
        where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        return f"{summary(error)}{where}."

"""Usage: algoperf-shim list [SUBMISSION ...]

Shows the submissions and the workloads. For each SUBMISSION named, describes every hyperparameter.
"""

import inspect
import json
from collections.abc import Sequence

from absl import flags

from submissions.core import Settings
from submissions.core.fields import fields_of

from .. import workloads
from ..errors import ShimError
from ..runner.loading import LoadedSubmission, builtin_names, load_submission
from .console import output, print_table


def define_flags(values: flags.FlagValues) -> None:
    """It takes none."""


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    for name in arguments:
        _describe(load_submission(name))
    if arguments:
        return
    output.print("Submissions", style="bold")
    shared = fields_of(Settings)
    for submission in map(load_submission, builtin_names()):
        assert submission.definition is not None
        own = [
            f"{name}={_default(field.default)}"
            for name, field in fields_of(submission.definition.settings).items()
            if name not in shared or field.default != shared[name].default
        ]
        summary = (inspect.getdoc(submission.module) or "").partition("\n")[0]
        lines = (f"{submission.name}: {summary}", " ".join(own), str(submission.search_space))
        output.print("\n    ".join(lines), soft_wrap=True)
    _print_fields("Hyperparameters of every submission", Settings)
    print_table("Workloads", ("name", "target", "step hint", "what"), map(_row, workloads.NAMES))


def _describe(submission: LoadedSubmission) -> None:
    if submission.definition is None:
        raise ShimError(
            f"{submission.name} is not built on `Submission`, so its hyperparameters are not "
            "declared. Read its source or its search space."
        )
    settings = submission.definition.settings
    _print_fields(f"{submission.name} ({submission.search_space})", settings)
    output.print(f"\nSelf-tuning also sets {json.dumps(settings.SELF_TUNING)}.", soft_wrap=True)


def _default(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else json.dumps(value, default=str)


def _print_fields(title: str, settings: type) -> None:
    rows = ((f.name, _default(f.default), f.allowed, f.doc) for f in fields_of(settings).values())
    print_table(title, ("key", "default", "allowed", "meaning"), rows)


def _row(name: str) -> tuple[object, ...]:
    cls = workloads.builtin_class(name)
    sign = ">=" if cls.higher_is_better else "<="
    target = f"{cls.target_metric_name} {sign} {cls.validation_target_value:g}"
    return name, target, cls.step_hint, cls.__doc__

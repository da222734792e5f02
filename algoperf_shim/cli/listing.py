"""Usage: algoperf-shim list [SUBMISSION ...]

Shows the submissions and the workloads. For each SUBMISSION named, describes every hyperparameter.
"""

import inspect
import json
import math
from collections.abc import Sequence

from absl import flags

from submissions.core import Settings
from submissions.core.hyperparameters import fields_of

from .. import workloads
from ..api.inspecting import catalogue
from ..runner.plan.loading import builtin_names, load_submission
from ..runner.plan.run_configs import run_config_of
from ..workloads.official_small.resizable import Resizable
from ..workloads.variants import options_of
from .console import output, print_table


def define_flags(values: flags.FlagValues) -> None:
    """Defines no flags, since the command takes none."""


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Runs `list`, and prints its result."""
    for name in arguments:
        _describe(name)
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
    _print_options()
    print_table(
        "Groups", ("name", "workloads"), ((k, " ".join(v)) for k, v in workloads.GROUPS.items())
    )


def _describe(reference: str) -> None:
    rows = catalogue(reference).rows
    cells = ((row["key"], _default(row["default"]), row["allowed"], row["meaning"]) for row in rows)
    print_table(rows[0]["submission"], ("hyperparameter", "default", "allowed", "meaning"), cells)
    if run_config_of(reference).is_configured:
        return
    if definition := (own := load_submission(reference)).definition:
        output.print(
            f"\nSelf-tuning also sets {json.dumps(definition.settings.SELF_TUNING)}.",
            soft_wrap=True,
        )
        output.print(f"Its search space is {own.search_space}.", soft_wrap=True)


def _default(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else json.dumps(value, default=str)


def _print_fields(title: str, settings: type) -> None:
    rows = ((f.name, _default(f.default), f.allowed, f.doc) for f in fields_of(settings).values())
    print_table(title, ("hyperparameter", "default", "allowed", "meaning"), rows)


def _print_options() -> None:
    rows = []
    for name in workloads.NAMES:
        if issubclass(cls := workloads.builtin_class(name), Resizable):
            defaults = cls.defaults()
            sizes = (defaults.width, defaults.depth, defaults.steps, defaults.batch_size)
            rows.append((name, *sizes, "PATH" if "text" in options_of(cls) else ""))
    header = ("name", "width", "depth", "steps", "batch_size", "text")
    print_table("Options of the workloads, and their defaults", header, rows)
    output.print(
        "Write them after the name: small_lm:width=128:depth=4:steps=300, or small_lm:text=PATH "
        "for a text file or a folder of them.",
        soft_wrap=True,
    )


def _row(name: str) -> tuple[object, ...]:
    cls = workloads.builtin_class(name)
    sign = ">=" if cls.higher_is_better else "<="
    target = f"{cls.target_metric_name} {sign} {cls.validation_target_value:g}"
    if not math.isfinite(cls.validation_target_value):
        target = "none"
    return name, target, cls.step_hint, cls.__doc__

"""Usage: algoperf-shim sensitivity [flags]

Runs tuned configurations with one hyperparameter times each of several factors, and draws their
final losses in one figure. For a β, such as a momentum's, the factor multiplies 1 − β.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from ..api.varying import SensitivityArguments, sensitivity
from . import compare, options
from .console import output


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `sensitivity`."""
    options.define(values, SensitivityArguments)
    compare.define_output(values)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Runs `sensitivity`, and prints its result."""
    options.refuse_arguments(arguments)
    found = sensitivity(**options.launched(values, SensitivityArguments))
    compare.show(found, values.output_dir)
    for kind in ("png", "pdf"):
        path = Path(values.output_dir or values.experiment_dir, f"sensitivity.{kind}")
        found.write_chart(path)
        output.print(f"Drew {path}.", soft_wrap=True)

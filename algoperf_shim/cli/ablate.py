"""Usage: algoperf-shim ablate SUBMISSION --change=KEY=VALUE [flags]

Runs a tuned configuration, or a submission at its self-tuning settings, as it is and with each
change. All runs take their whole budget, and are compared seed by seed.
"""

from collections.abc import Sequence

from absl import flags

from ..api.varying import AblateArguments, ablate
from . import compare, options


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `ablate`."""
    options.define(values, AblateArguments)
    compare.define_output(values)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Runs `ablate`, and prints its result."""
    found = ablate(options.one_submission(arguments), **options.launched(values, AblateArguments))
    compare.show(found, values.output_dir)

"""Usage: algoperf-shim ablate SUBMISSION --change=KEY=VALUE [flags]

Runs a tuned point, or a submission at its self-tuning settings, as it is and with each change. All
take their whole budget, and are compared seed by seed.
"""

from collections.abc import Sequence

from absl import flags

from ..api.varying import ablate
from . import compare, launching, options


def define_flags(values: flags.FlagValues) -> None:
    text = "One change, as KEY=VALUE, or as several of those with a semicolon between."
    flags.DEFINE_multi_string("change", [], text, values)
    options.define_overrides(values)
    compare.define_output(values)
    launching.define_study_flags(values, "experiments/variations")


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    given = launching.with_launch(options.options_of(values))
    changes = [options.point_of(text.split(";"), "change") for text in given.pop("change")]
    folder = given.pop("output_dir")
    compare.show(ablate(options.one_submission(arguments), changes=changes, **given), folder)

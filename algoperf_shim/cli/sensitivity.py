"""Usage: algoperf-shim sensitivity [flags]

Runs tuned points with one key times each of several factors, and draws their final losses in one
figure. For a decay rate such as a momentum's, the factor is on its distance from 1.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from ..api.varying import FACTORS, sensitivity
from ..errors import ShimError
from ..runner.plan.presets import BASELINE
from . import compare, launching, options
from .console import output


def define_flags(values: flags.FlagValues) -> None:
    options.define_submissions(values, [BASELINE])
    flags.DEFINE_string("key", "learning_rate", "The key to vary.", values)
    flags.DEFINE_list("factors", list(map(str, FACTORS)), "The factors on its value.", values)
    options.define_overrides(values)
    compare.define_output(values)
    launching.define_study_flags(values, "experiments/variations")


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    options.refuse_arguments(arguments)
    given = launching.with_launch(options.options_of(values))
    try:
        given["factors"] = list(map(float, given["factors"]))
    except ValueError:
        raise ShimError("--factors takes numbers, as in --factors=0.5,1,2.") from None
    folder = given.pop("output_dir")
    compare.show(found := sensitivity(**given), folder)
    for kind in ("png", "pdf"):
        found.write_chart(path := Path(folder or given["experiment_dir"], f"sensitivity.{kind}"))
        output.print(f"Drew {path}.", soft_wrap=True)

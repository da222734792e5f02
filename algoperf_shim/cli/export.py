"""Usage: algoperf-shim export SUBMISSION --tuning_ruleset=self|external --output_dir=OUT [flags]

Writes a submission, given as a file or by name, as a leaderboard entry that stands on its own.
SUBMISSION may also be a settings file, such as the shared.json that `tune` writes.
"""

from collections.abc import Sequence

from absl import flags

from ..api.inspecting import export
from ..errors import ShimError
from . import options
from .console import output


def define_flags(values: flags.FlagValues) -> None:
    options.define_ruleset(values, "The ruleset to export for. It is required.")
    flags.DEFINE_string(
        "output_dir", None, "Write RULESET_tuning/NAME into this folder. It is required.", values
    )
    options.define_tuning(values)
    flags.DEFINE_string("name", None, "The entry's name. The default is the submission's.", values)
    flags.DEFINE_string("authors", "", "This text is written into submission_info.yml.", values)
    flags.DEFINE_string(
        "affiliations", "", "This text is written into submission_info.yml.", values
    )
    flags.DEFINE_bool("overwrite", False, "Replace an earlier export of that name.", values)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    path, chosen = options.one_submission(arguments), options.options_of(values)
    if not (chosen["tuning_ruleset"] and chosen["output_dir"]):
        raise ShimError("Give --tuning_ruleset=self or external, and --output_dir=FOLDER.")
    folder = export(path, **chosen).folder
    output.print(f"Wrote {folder}", soft_wrap=True)
    if not chosen["authors"]:
        output.print("Name the authors in its submission_info.yml before you hand it in.")

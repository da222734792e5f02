"""Usage: algoperf-shim export SUBMISSION --tuning_ruleset=self|external --output_dir=OUT [flags]

Writes a submission, given as a file or by name, as a leaderboard entry that stands on its own.
SUBMISSION may also be a settings file, such as the shared.json that `tune` writes.
"""

from collections.abc import Sequence

from absl import flags

from ..api.inspecting import export
from ..api.running import RunArguments
from ..errors import ShimError
from . import options
from .console import output


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `export`."""
    flags.DEFINE_enum(
        "tuning_ruleset",
        None,
        ["self", "external"],
        "Export for this ruleset. It is required.",
        values,
    )
    flags.DEFINE_string(
        "output_dir", None, "Write RULESET_tuning/NAME into this folder. It is required.", values
    )
    options.define(values, RunArguments, "tuning_search_space", "hparams")
    flags.DEFINE_string(
        "name", None, "Name the entry. The default is the submission's name.", values
    )
    flags.DEFINE_string("authors", "", "Write these authors into submission_info.yml.", values)
    flags.DEFINE_string(
        "affiliations", "", "Write these affiliations into submission_info.yml.", values
    )
    flags.DEFINE_bool("overwrite", False, "Replace an earlier export of that name.", values)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Runs `export`, and prints its result."""
    path = options.one_submission(arguments)
    chosen = values.flag_values_dict()
    chosen["hparams"] = options.parse_assignments(chosen.pop("hparam") or [], "hparam")
    if not (chosen["tuning_ruleset"] and chosen["output_dir"]):
        raise ShimError("Give --tuning_ruleset=self or external, and --output_dir=FOLDER.")
    folder = export(path, **chosen).folder
    output.print(f"Wrote {folder}", soft_wrap=True)
    if not chosen["authors"]:
        output.print("Name the authors in its submission_info.yml before you hand it in.")

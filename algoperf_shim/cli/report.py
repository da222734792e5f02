"""Usage: algoperf-shim report DIR [flags]

Writes one self-contained HTML page on the logs in DIR: scores, curves, tuned hyperparameters,
layers and trials. It can also save each chart and table as a file for a paper.
"""

from collections.abc import Sequence

from absl import flags

from ..api.judging import TABLES, report
from ..errors import ShimError, did_you_mean
from ..results import pictures
from .console import errors, output
from .score import define_scoring, one_folder, scoring_of, warn

REPORT_NAME = "report.html"
_PICTURES = tuple(f".{kind}" for kind in pictures.FORMATS)
_FORMATS = (*pictures.FORMATS, *TABLES)


def define_formats(values: flags.FlagValues, default: str) -> None:
    """Defines the flag --formats."""
    text = f"Save these types of file into --output_dir. Choose among {', '.join(_FORMATS)}."
    flags.DEFINE_list("formats", default, text, values)


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `report`."""
    define_scoring(values)
    flags.DEFINE_string(
        "output", None, f"Write the page to this file. The default is DIR/{REPORT_NAME}.", values
    )
    flags.DEFINE_string(
        "output_dir", None, "Also save every chart and table into this folder.", values
    )
    define_formats(values, default="pdf,tex,md")
    flags.DEFINE_list(
        "show",
        None,
        "Show only these submissions. Their scores are still those in the whole pool.",
        values,
    )
    flags.DEFINE_string(
        "profile_image",
        None,
        f"Also save the performance profile to this file, of a type among {', '.join(_PICTURES)}.",
        values,
    )


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Runs `report`, and prints its result."""
    formats = _formats(values)
    found = report(one_folder(arguments), show=values.show, **scoring_of(values))
    warn(scores := found.scores, values)
    found.write_page(path := values.output or found.logs.root / REPORT_NAME)
    if scores.why_steps:
        output.print(scores.why_steps, soft_wrap=True)
    output.print(f"Written to {path}", soft_wrap=True)
    if values.profile_image:
        found.write_chart("profile", values.profile_image, "--profile_image")
    if values.output_dir:
        count = found.save(values.output_dir, formats)
        output.print(f"Saved {count} files in {values.output_dir}", soft_wrap=True)
    if values.profile_image or (values.output_dir and set(formats) & set(pictures.FORMATS)):
        for name in filter(pictures.lacks_glyphs, [*found.gallery.names, *scores.workloads]):
            warning = f"Warning: The saved charts' font can't show {name!r}. Rename its folder."
            errors.print(warning, style="yellow", soft_wrap=True)


def _formats(values: flags.FlagValues) -> list[str]:
    if values.profile_image and not values.profile_image.lower().endswith(_PICTURES):
        raise ShimError(f"--profile_image must end in one of {', '.join(_PICTURES)}.")
    if values["formats"].present and not values.output_dir:
        raise ShimError("--formats needs --output_dir, the folder to save the files into.")
    return checked_formats(values.formats)


def checked_formats(given: Sequence[str]) -> list[str]:
    """Returns the file formats in lower case and each once, or refuses an unknown one."""
    formats = list(dict.fromkeys(kind.lower().lstrip(".") for kind in given))
    for kind in formats or [""]:
        if kind not in _FORMATS:
            hint = did_you_mean(kind, _FORMATS)
            raise ShimError(f"--formats takes {', '.join(_FORMATS)}, and not {kind!r}.{hint}")
    return formats

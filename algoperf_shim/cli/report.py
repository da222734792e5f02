"""Usage: algoperf-shim report DIR [flags]

Writes one self-contained HTML page on the logs in DIR: scores, profile, curves and trials.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from ..errors import ShimError
from ..files import atomic_write
from ..results.charts import save_profile
from ..results.report import render
from .console import output
from .score import define_scoring, load_scores

REPORT_NAME = "report.html"
_PICTURES = (".png", ".svg", ".pdf")


def define_flags(values: flags.FlagValues) -> None:
    define_scoring(values)
    flags.DEFINE_string(
        "output", None, f"Write the page to this file. The default is DIR/{REPORT_NAME}.", values
    )
    flags.DEFINE_string(
        "profile_image",
        None,
        f"Also save the performance profile to this file, of a type among {', '.join(_PICTURES)}.",
        values,
    )


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    if values.profile_image and not values.profile_image.lower().endswith(_PICTURES):
        raise ShimError(f"--profile_image must end in one of {', '.join(_PICTURES)}.")
    logs, scores = load_scores(values, arguments)
    page = render(logs, scores, values.baseline)
    path = Path(values.output).expanduser() if values.output else logs.root / REPORT_NAME
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(page.encode(errors="replace"))
    except OSError as error:
        raise ShimError(
            f"{path} can't be written: {error.strerror}. Choose another --output."
        ) from None
    output.print(f"Written to {path}", soft_wrap=True)
    if values.profile_image:
        profiles = scores.profiles()
        ranked = {name: profiles[name] for name in scores.ranking()}
        save_profile(Path(values.profile_image).expanduser(), ranked, scores.by)

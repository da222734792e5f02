"""Usage: algoperf-shim report DIR [flags]

Writes one self-contained HTML page on the logs in DIR: scores, curves, tuned keys, layers and
trials. It can also save each chart and table as a file for a paper.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from ..errors import ShimError, did_you_mean
from ..files import atomic_write
from ..results import pictures, typeset
from ..results.gallery import Gallery
from ..results.report import render
from .console import errors, output
from .score import define_scoring, load_scores

REPORT_NAME = "report.html"
_PICTURES = tuple(f".{kind}" for kind in pictures.FORMATS)
_TABLES = {"tex": typeset.latex, "md": typeset.markdown}
_FORMATS = (*pictures.FORMATS, *_TABLES)


def define_flags(values: flags.FlagValues) -> None:
    define_scoring(values)
    flags.DEFINE_string(
        "output", None, f"Write the page to this file. The default is DIR/{REPORT_NAME}.", values
    )
    flags.DEFINE_string(
        "output_dir", None, "Also save every chart and table into this folder.", values
    )
    flags.DEFINE_list(
        "formats",
        "pdf,tex,md",
        f"The types of file to save into --output_dir, among {', '.join(_FORMATS)}.",
        values,
    )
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
    formats = _formats(values)
    logs, scores = load_scores(values, arguments)
    for name in values.show or ():
        scores.require(name)
    names = [name for name in scores.ranking() if name in (values.show or [name])]
    gallery = Gallery(logs, scores, names, values.baseline)
    path = Path(values.output).expanduser() if values.output else logs.root / REPORT_NAME
    _write(path, render(gallery).encode(errors="replace"), "--output")
    output.print(f"Written to {path}", soft_wrap=True)
    if values.profile_image:
        kind = values.profile_image.lower().rpartition(".")[2]
        picture = pictures.standalone(gallery.profile, names, [kind])[kind]
        _write(Path(values.profile_image).expanduser(), picture, "--profile_image")
    if values.output_dir:
        _save(gallery, Path(values.output_dir).expanduser(), formats)
    if values.profile_image or (values.output_dir and set(formats) & set(pictures.FORMATS)):
        for name in filter(pictures.lacks_glyphs, [*names, *scores.workloads]):
            warning = f"Warning: The saved charts' font can't show {name!r}. Rename its folder."
            errors.print(warning, style="yellow", soft_wrap=True)


def _formats(values: flags.FlagValues) -> list[str]:
    if values.profile_image and not values.profile_image.lower().endswith(_PICTURES):
        raise ShimError(f"--profile_image must end in one of {', '.join(_PICTURES)}.")
    if values["formats"].present and not values.output_dir:
        raise ShimError("--formats needs --output_dir, the folder to save the files into.")
    formats = list(dict.fromkeys(kind.lower().lstrip(".") for kind in values.formats))
    for kind in formats or [""]:
        if kind not in _FORMATS:
            hint = did_you_mean(kind, _FORMATS)
            raise ShimError(f"--formats takes {', '.join(_FORMATS)}, and not {kind!r}.{hint}")
    return formats


def _save(gallery: Gallery, folder: Path, formats: Sequence[str]) -> None:
    count = 0
    for kind in _TABLES.keys() & formats:
        for name, table in gallery.tables.items():
            _write(folder / f"{name}.{kind}", _TABLES[kind](table).encode(), "--output_dir")
            count += 1
    kinds = [kind for kind in formats if kind in pictures.FORMATS]
    for chart in gallery.charts() if kinds else ():
        for kind, content in pictures.standalone(chart, gallery.names, kinds).items():
            _write(folder / f"{chart.name}.{kind}", content, "--output_dir")
            count += 1
    output.print(f"Saved {count} files in {folder}", soft_wrap=True)


def _write(path: Path, content: bytes, flag: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)
    except OSError as error:
        raise ShimError(
            f"{path} can't be written: {error.strerror}. Choose another {flag}."
        ) from None

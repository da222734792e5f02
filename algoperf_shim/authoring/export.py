"""Writes a submission as a folder that the leaderboard takes."""

import dataclasses
import importlib.metadata
import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path

from ml_collections import ConfigDict

from submissions.core.fields import fields_of
from submissions.core.hyperparameters import field_name

from ..errors import ShimError
from ..runner.loading import LoadedSubmission, load_submission
from ..runner.search_space import Point, check_keys, overridden, read_search_space
from ..runner.tuning import search_space_of, self_tuning_point
from .bundle import Bundle

_INFO = "submission_info.yml"
_POINTS_CHECKED = 64
# An entry may not change the versions of what the official runner installs.
_THE_RUNNERS = {
    *("absl", "algoperf", "chex", "clu", "flax", "jax", "jaxlib", "jraph", "ml_collections"),
    *("ml_dtypes", "numpy", "optax", "pandas", "scipy", "sklearn", "tensorflow", "torch"),
}


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str | None = None
    authors: str = ""
    affiliations: str = ""


def export(config: ConfigDict, entry: Entry, root: Path) -> Path:
    """Returns the entry's folder, which is written whole or not at all."""
    submission = load_submission(config.submission_path)
    source, name = submission.path, entry.name or submission.name
    if not name.isidentifier():
        raise ShimError(
            f"The runner imports an entry by its name, and {name!r} won't do. Pass --name with "
            "letters, digits and underscores."
        )
    folder = root / f"{config.tuning_ruleset}_tuning" / name
    _check_replaceable(folder, source, config.overwrite)
    check_keys(config.hparams, "--hparam")

    bundle = Bundle(source)
    files = bundle.files | {
        "requirements.txt": _requirements(bundle.libraries),
        _INFO: _info(submission, dataclasses.replace(entry, name=name), config.tuning_ruleset),
    }
    if config.tuning_ruleset == "external":
        files["tuning_search_space.json"] = _search_space(config, submission)
    elif config.tuning_search_space:
        raise ShimError("Self-tuning reads no search space. Give its values with --hparam.")
    else:
        files["submission.py"] += _frozen_values(submission, dict(config.hparams))
    _write(files, folder)
    return folder


def _check_replaceable(folder: Path, source: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if source.is_relative_to(folder.resolve()) or not (folder / _INFO).is_file():
        raise ShimError(f"{folder} is not an earlier export. Choose another --name or folder.")
    if not overwrite:
        raise ShimError(f"{folder} exists. Pass --overwrite to replace it, or another --name.")


def _write(files: dict[str, str], folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Not in the ruleset's folder, where upstream's checker would take a leftover for an entry.
    with tempfile.TemporaryDirectory(dir=folder.parents[1], prefix=".export") as scratch:
        for place, text in files.items():
            path = Path(scratch, "new", place)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
        old = Path(scratch, "old")
        try:
            if folder.exists():
                shutil.move(folder, old)
            shutil.move(Path(scratch, "new"), folder)
        finally:
            if old.exists() and not folder.exists():
                shutil.move(old, folder)


def _requirements(libraries: set[str]) -> str:
    extra = libraries - _THE_RUNNERS - sys.stdlib_module_names
    owners = importlib.metadata.packages_distributions() if extra else {}  # It takes a second.
    needed = sorted({owner for library in extra for owner in owners.get(library, ())})
    lines = [f"{owner}=={importlib.metadata.version(owner)}\n" for owner in needed]
    return "".join(lines) or "# Nothing besides what the official runner installs.\n"


def _info(submission: LoadedSubmission, entry: Entry, ruleset: str) -> str:
    summary = (inspect.getdoc(submission.module) or "").partition("\n\n")[0]
    # The leaderboard's workflow files any ruleset but "external" under self-tuning, and puts the
    # ruleset's folder before `submission_folder` itself.
    fields = {
        "submission_name": entry.name,
        "submission_folder": entry.name,
        "authors": entry.authors,
        "affiliations": entry.affiliations,
        "ruleset": "external" if ruleset == "external" else "self-tuning",
        "framework": "JAX",
        "description": " ".join(summary.split()),
    }
    # A JSON string is a YAML one, whatever it holds.
    return "".join(f"{k}: {json.dumps(v, ensure_ascii=False)}\n" for k, v in fields.items())


def _search_space(config: ConfigDict, submission: LoadedSubmission) -> str:
    if (path := search_space_of(config, submission)) is None:
        raise ShimError(
            f"{submission.name} comes with no search space. Pass --tuning_search_space=FILE."
        )
    space, own = read_search_space(path), submission.field_names
    for number, point in enumerate(space.points(_POINTS_CHECKED, 0), 1):
        submission.check(overridden(point, config.hparams, own), f"{path}, trial {number}")
    return json.dumps(space.official_form(config.hparams, own), indent=2) + "\n"


def _frozen_values(submission: LoadedSubmission, overrides: Point) -> str:
    """Code to append, which spells out every value that a self-tuning run has."""
    definition = submission.definition
    if definition is None:
        if overrides:
            raise ShimError(
                f"{submission.name} is not built on `Submission`, so --hparam can't reach it. "
                "Write the values in its file."
            )
        return ""
    point = self_tuning_point(submission, overrides)
    settings = submission.check(point, "--hparam")
    given = {field_name(key, submission.field_names): value for key, value in point.items()}
    values: dict[str, object] = {}
    for key in fields_of(definition.settings):
        if _is_literal(value := getattr(settings, key)):
            values[key] = value
        elif key in given and _is_literal(given[key]):  # As it was before it was parsed.
            values[key] = given[key]
        elif key in given:
            raise ShimError(f"Write {key} in SELF_TUNING as JSON would, so that it can be frozen.")
    if values.get("warmup_steps") is not None:
        del values["warmup_factor"]
    names = (name for name, value in vars(submission.module).items() if value is definition)
    owner = next(names, "init_optimizer_state.__self__")
    lines = "".join(f"    {json.dumps(k)}: {_source(v)},\n" for k, v in values.items())
    return (
        f"\n# The values that this entry runs with.\n{owner}.settings.SELF_TUNING = {{\n{lines}}}\n"
    )


def _is_literal(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else value
        return type(value) in (list, tuple, dict) and all(map(_is_literal, items))
    return value is None or type(value) in (bool, int, float, str)


def _source(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

"""Writes a submission as a folder that the leaderboard takes."""

import dataclasses
import importlib.metadata
import inspect
import json
import keyword
import logging
import math
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from submissions import __version__
from submissions.core.hyperparameters import field_name, fields_of

from ..cost.facts import official_facts
from ..declaring import PathLike
from ..errors import ShimError
from ..runner.plan.loading import LoadedSubmission, load_submission
from ..runner.plan.objects import Given
from ..runner.plan.options import Options
from ..runner.plan.search_space import (
    Configuration,
    check_hparam_names,
    overridden,
    read_search_space,
)
from ..runner.plan.settings_files import SettingsFile, read_settings_file
from ..runner.plan.tuning import search_space_of, self_tuning_configuration
from .bundle import Bundle
from .check.interface import TRIALS
from .entry_features import optional_modules

_INFO = "submission_info.yml"
_CONFIGURATIONS_CHECKED = 64
# An entry may not change the versions of what the official runner installs. These are the
# distributions of its pyproject.toml, and those that they bring and that a submission may import.
_THE_RUNNERS = {
    *("absl-py", "networkx", "docker", "numpy", "pandas", "tensorflow", "tensorflow-datasets"),
    *("tensorflow-probability", "tensorflow-text", "gputil", "psutil", "clu", "matplotlib"),
    *("tabulate", "wandb", "importlib-resources", "ruff", "pytest", "pre-commit", "scikit-learn"),
    *("h5py", "scikit-image", "jraph", "sentencepiece", "pydub", "transformers", "datasets"),
    *("flax", "optax", "chex", "ml-dtypes", "protobuf", "jax", "torch", "torchvision"),
    *("setuptools", "algoperf", "jaxlib", "ml-collections", "scipy", "orbax-checkpoint", "etils"),
    *("msgpack", "pyyaml", "rich", "tensorstore", "toolz", "typing-extensions", "opt-einsum"),
}
_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str | None = None
    authors: str = ""
    affiliations: str = ""
    caveat: str = ""  # It goes into the entry as a comment.


def tuning_caveat(tuned: SettingsFile | None, space: PathLike | None) -> str:
    """Says so if the values come from `tune`, on runs far shorter than the official ones."""
    if space and Path(space).name == "five_points.json":
        beside = Path(space).expanduser().with_name("shared.json")
        tuned = read_settings_file(str(beside)) if beside.is_file() else None
    shortest = min(facts.step_hint for facts in official_facts().values())
    if not tuned or tuned.tuning_seed is None or (tuned.tuning_steps or 0) > shortest / 2:
        return ""
    length = f"runs of {tuned.tuning_steps:,} steps" if tuned.tuning_steps else "small workloads"
    return (
        f"Its learning rate and other values were tuned on {length}, and the shortest official run "
        f"has {shortest:,} steps. Longer runs usually need a lower rate."
    )


def export(options: Options, entry: Entry, root: Path) -> Path:
    """Returns the entry's folder, which is written whole or not at all."""
    submission = load_submission(options.submission_path)
    if isinstance(submission.source, Given):
        raise ShimError(
            f"An entry is made of files, and {submission.name} is a Python object. Put its code in "
            "a .py file that ends as examples/my_optimizer.py does, and export that. For a "
            "function that returns an optax optimizer, write SUBMISSION = from_optax(function)."
        )
    source, name = submission.path, entry.name or submission.name.replace(".", "_")
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name.lower()):
        raise ShimError(
            f"The runner imports an entry by its name, and {name!r} won't do. Pass --name with "
            "letters, digits and underscores."
        )
    folder = root / f"{options.tuning_ruleset}_tuning" / name.lower()
    _check_replaceable(folder, source, options.overwrite)
    check_hparam_names(options.hparams, "--hparam")

    bundle, files = Bundle(source), {}
    if options.tuning_ruleset == "external":
        files["tuning_search_space.json"], configurations = _search_space(options, submission)
    elif options.tuning_search_space:
        raise ShimError("Self-tuning reads no search space. Give its values with --hparam.")
    else:
        frozen, configurations = _frozen_values(submission, dict(options.hparams))
        files["submission.py"] = bundle.files["submission.py"] + frozen
    bundle.add_from_plugin(*optional_modules(bundle, submission.definition, configurations))
    files = (
        bundle.files
        | files
        | {
            "README.md": _readme(name, bundle, options.tuning_ruleset),
            "requirements.txt": _requirements(bundle.libraries),
            _INFO: _info(submission, dataclasses.replace(entry, name=name), options.tuning_ruleset),
        }
    )
    if entry.caveat:
        files[_INFO] = f"# {entry.caveat}\n{files[_INFO]}"
        _LOG.warning("%s", entry.caveat)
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


def _readme(name: str, bundle: Bundle, ruleset: str | None) -> str:
    authors = ", ".join(f"`{path}`" for path in bundle.authors_files)
    values = "`tuning_search_space.json` has" if ruleset == "external" else "Its last lines have"
    paragraphs = [
        f"# {name}",
        f"This AlgoPerf entry was exported by algoperf-submissions {__version__}.",
        f"The author's own code is in {authors}. All other modules are that release's.",
    ]
    if "core/step.py" not in bundle.files:
        return "\n\n".join([*paragraphs, "Start reading at `submission.py`.\n"])
    reading = [
        f"1. `submission.py` has the algorithm. {values} its hyperparameters.",
        "2. `core/step.py` has the training step: gradient, norm, clip, update and jit.",
        "3. `core/submission.py` has the five functions that the runner calls, and `core/trial.py`"
        " what they do on the host.",
    ]
    features = sorted({x.split("/")[2] for x in bundle.files if x.startswith("core/features/")})
    if features := [f"`{feature}`" for feature in features if feature != "__init__.py"]:
        reading.append(f"4. `core/features/` has the optional parts in use: {', '.join(features)}.")
    others = (
        "The entry holds only the code that its hyperparameters use. To turn on anything else, "
        "such as mixed precision, export it again with that hyperparameter.\n"
    )
    return "\n\n".join([*paragraphs, "Read it in this order:", "\n".join(reading), others])


def _requirements(libraries: set[str]) -> str:
    extra = libraries - sys.stdlib_module_names - {"algoperf", "jax", "numpy", "optax"}
    owners = importlib.metadata.packages_distributions() if extra else {}  # It takes a second.
    needed = {owner: library for library in sorted(extra) for owner in owners.get(library, ())}
    lines = [
        f"# The entry imports {library}.\n{owner}=={importlib.metadata.version(owner)}\n"
        for owner, library in sorted(needed.items())
        if re.sub(r"[-_.]+", "-", owner).lower() not in _THE_RUNNERS
    ]
    return "".join(lines) or "# Nothing besides what the official runner installs.\n"


def _info(submission: LoadedSubmission, entry: Entry, ruleset: str | None) -> str:
    summary = (inspect.getdoc(submission.module) or "").partition("\n\n")[0]
    # The leaderboard's workflow files any ruleset but "external" under self-tuning, and puts the
    # ruleset's folder before `submission_folder` itself.
    fields = {
        "submission_name": entry.name,
        "submission_folder": str(entry.name).lower(),
        "authors": entry.authors,
        "affiliations": entry.affiliations,
        "ruleset": "external" if ruleset == "external" else "self-tuning",
        "framework": "JAX",
        "description": " ".join(summary.split()),
    }
    style: Any = {"allow_unicode": True, "default_style": '"', "width": math.inf}
    return "".join(f"{key}: {yaml.safe_dump(value, **style)}" for key, value in fields.items())


def _search_space(
    options: Options, submission: LoadedSubmission
) -> tuple[str, list[Configuration]]:
    """Returns the file's text, and a sample of the configurations that it allows."""
    if (path := search_space_of(options, submission)) is None:
        raise ShimError(
            f"{submission.name} comes with no search space. Pass --tuning_search_space=FILE."
        )
    space, own = read_search_space(path), submission.field_names
    if space.listed is not None and len(space.listed) != TRIALS:
        raise ShimError(
            f"{path} lists {len(space.listed)} configurations, and the rules want exactly "
            f"{TRIALS}. List that many, or give ranges."
        )
    configurations = [
        overridden(x, options.hparams, own)
        for x in space.configurations(_CONFIGURATIONS_CHECKED, 0)
    ]
    for number, configuration in enumerate(configurations, 1):
        submission.check(configuration, f"{path}, trial {number}")
    return json.dumps(space.official_form(options.hparams, own), indent=2) + "\n", configurations


def _frozen_values(
    submission: LoadedSubmission, overrides: Configuration
) -> tuple[str, list[Configuration]]:
    """Returns code to append, which spells out every value of a self-tuning run, and the values."""
    definition = submission.definition
    if definition is None:
        if overrides:
            raise ShimError(
                f"{submission.name} is not built on `Submission`, so --hparam can't reach it. "
                "Write the values in its file."
            )
        return "", []
    configuration = self_tuning_configuration(submission, overrides)
    settings = submission.check(configuration, "--hparam")
    given = {field_name(key, submission.field_names): value for key, value in configuration.items()}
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
    code = f"{owner}.settings.SELF_TUNING = {{\n{lines}}}\n"
    return f"\n# The values that this entry runs with.\n{code}", [values]


def _is_literal(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else value
        return type(value) in (list, tuple, dict) and all(map(_is_literal, items))
    return value is None or type(value) in (bool, int, float, str)


def _source(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

"""Loads a submission or a workload, and reads what the runner needs from it."""

import copy
import dataclasses
import functools
import importlib
import inspect
import logging
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

import submissions
from submissions.core import HyperparameterError, Settings, Submission
from submissions.core.hyperparameters import fields_of, read_settings

from ... import spec, workloads
from ...errors import ShimError, did_you_mean
from ...importing import import_file
from ...old_api import old_api_notice
from . import optax_names
from .accepting import submission_of
from .objects import Given, Source, is_description
from .search_space import Configuration

_LOG = logging.getLogger(__name__)
_REQUIRED = ("init_optimizer_state", "update_params", "data_selection", "get_batch_size")
_FUNCTIONS = (*_REQUIRED, "prepare_for_eval")
PLUGIN = Path(submissions.__file__).resolve().parent
_FALLBACK_BATCH_SIZE = 64


@dataclasses.dataclass(frozen=True)
class LoadedSubmission:
    """A loaded submission holds the module with the API functions, and its search space."""

    name: str
    module: ModuleType
    search_space: Path | None  # The file that comes with it, if any.
    source: Source = ""  # It loads the submission again, in any process.

    @property
    def path(self) -> Path:
        """Returns the file or notebook cell that defines the submission."""
        return Path(str(self.module.__file__))

    @property
    def definition(self) -> Submission[Any] | None:
        """Returns the `Submission` behind the module's functions, or `None` if there is none."""
        owner = getattr(getattr(self.module, "init_optimizer_state", None), "__self__", None)
        return owner if isinstance(owner, Submission) else None

    @functools.cached_property
    def field_names(self) -> set[str]:
        """Returns the names of the declared hyperparameters."""
        return set(fields_of(self.definition.settings)) if self.definition else set()

    def check(self, configuration: Configuration | None, source: str) -> Settings | None:
        """Returns the settings for a configuration, or raises a `ShimError` that names `source`.

        It returns `None` for a submission that declares no hyperparameters.
        """
        if self.definition is None:
            return None
        try:
            return read_settings(self.definition.settings, configuration)
        except HyperparameterError as error:
            raise ShimError(f"{source}: {error}") from None

    def own_batch_size(self, workload_name: str) -> int | None:
        """Returns the submission's batch size, or `None` if it does not know the workload."""
        try:
            return self.module.get_batch_size(workload_name)
        except (ValueError, KeyError):
            return None

    def batch_size(self, workload_name: str, workload: spec.Workload) -> int:
        """Returns the workload's chosen batch size, else the submission's, else a default."""
        chosen = getattr(workload, "chosen_batch_size", None)
        if (size := chosen or self.own_batch_size(workload_name)) is None:
            size = getattr(workload, "default_batch_size", _FALLBACK_BATCH_SIZE)
            _LOG.warning("%s has no batch size for %s; using %d.", self.name, workload_name, size)
        return size

    def eval_batch_size(self, workload_name: str, workload: spec.Workload) -> int:
        """Returns the submission's batch size for evaluation, or else the workload's."""
        if hasattr(self.module, "get_eval_batch_size"):
            try:
                return self.module.get_eval_batch_size(workload_name)
            except (ValueError, KeyError):
                pass
        return workload.eval_batch_size


def check_divisible(size: int, what: str, fix: str) -> None:
    """Raises `ShimError` if a size is no multiple of the number of devices."""
    if size % jax.device_count():
        raise ShimError(
            f"The {what} ({size}) must divide by the {jax.device_count()} devices. {fix}"
        )


def builtin_names() -> list[str]:
    """Returns the names of the built-in submissions."""
    modules = pkgutil.iter_modules([str(PLUGIN)])
    return sorted(m.name for m in modules if not m.ispkg and not m.name.startswith("_"))


def hparams_dir() -> Path:
    """Returns the folder of the built-in search spaces, in a wheel or in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "hparams" if (package / "hparams").is_dir() else package.parent / "hparams"


def workload_name(source: Source) -> str:
    """Returns the name that folders and tables use for a workload."""
    return source.name if isinstance(source, Given) else workloads.workload_name(source)


def load_workload(source: Source) -> tuple[str, spec.Workload]:
    """Returns a workload's name and a new object, which a trial is free to change."""
    if isinstance(source, Given):
        return source.name, copy.copy(source.value)
    _refuse_description(source)
    return workloads.load_workload(source)


def load_submission(source: Source) -> LoadedSubmission:
    """Loads a submission, and checks that it defines the required API functions."""
    loaded = find_submission(source)
    if isinstance(source, Given):
        return loaded
    if notice := old_api_notice(loaded.path):  # No refusal: code that splits its own batch works.
        _LOG.warning("%s", notice)
    missing = [name for name in _REQUIRED if not callable(getattr(loaded.module, name, None))]
    if missing:
        raise ShimError(f"{source} is not a submission: define {', '.join(missing)} in it.")
    return loaded


def find_submission(source: Source) -> LoadedSubmission:
    """Loads a submission from an object, a file, an optax name or a built-in name."""
    if isinstance(source, Given):
        return _load_object(source)
    _refuse_description(source)
    path = Path(source).expanduser()
    if source.startswith("optax.") and not path.exists():
        return LoadedSubmission(source, import_file(optax_names.file_for(source)), None, source)
    if path.is_dir() and (path / "submission.py").is_file():
        path /= "submission.py"
    if path.is_file() and path.resolve().parent != PLUGIN:
        return _load_file(path.resolve())
    if path.stem in builtin_names() and (
        path.is_file() or str(path.parent) in (".", "submissions")
    ):
        module = importlib.import_module(f"submissions.{path.stem}")
        space = hparams_dir() / f"{path.stem}.json"
        return LoadedSubmission(path.stem, module, space if space.is_file() else None, path.stem)
    raise ShimError(
        f"There is no submission {source!r}.{did_you_mean(path.stem, builtin_names())} "
        f"Give the path of a .py file, a name such as optax.lion, or one of: "
        f"{', '.join(builtin_names())}."
    )


def _load_file(path: Path) -> LoadedSubmission:
    is_entry = path.stem == "submission"  # The leaderboard's layout.
    space = path.with_name("tuning_search_space.json") if is_entry else path.with_suffix(".json")
    name = path.parent.name if is_entry else path.stem
    return LoadedSubmission(name, import_file(path), space if space.is_file() else None, str(path))


@functools.lru_cache(maxsize=64)  # Trials share a compile only if they share a `Submission`.
def _load_object(source: Given) -> LoadedSubmission:
    definition = submission_of(source.value)
    module = ModuleType(source.name)
    vars(module).update({name: getattr(definition, name) for name in _FUNCTIONS})
    function = source.value if inspect.isfunction(source.value) else definition.build
    module.__file__ = getattr(getattr(function, "__code__", None), "co_filename", "")
    return LoadedSubmission(source.name, module, None, source)


def _refuse_description(reference: str) -> None:
    if is_description(reference):
        raise ShimError(f"That was {reference[1:-1]}, which no file holds. Pass it from Python.")

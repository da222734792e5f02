"""Finds a submission, ours or a user's, and reads what the runner needs from it."""

import dataclasses
import importlib
import logging
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

import submissions
from submissions.core import HyperparameterError, Settings, Submission
from submissions.harness import fields_of, read_settings

from ... import spec
from ...errors import ShimError, did_you_mean
from ...importing import import_file
from ...old_api import old_api_notice
from .search_space import Point

_LOG = logging.getLogger(__name__)
_REQUIRED = ("init_optimizer_state", "update_params", "data_selection", "get_batch_size")
PLUGIN = Path(submissions.__file__).resolve().parent
_FALLBACK_BATCH_SIZE = 64


@dataclasses.dataclass(frozen=True)
class LoadedSubmission:
    name: str
    module: ModuleType
    search_space: Path | None  # The file that comes with it, if any.

    @property
    def path(self) -> Path:
        return Path(str(self.module.__file__))

    @property
    def definition(self) -> Submission[Any] | None:
        """The `Submission` behind the module's functions, if it is built on the shared step."""
        owner = getattr(getattr(self.module, "init_optimizer_state", None), "__self__", None)
        return owner if isinstance(owner, Submission) else None

    @property
    def field_names(self) -> set[str]:
        return set(fields_of(self.definition.settings)) if self.definition else set()

    def check(self, point: Point | None, source: str) -> Settings | None:
        """Refuses bad hyperparameters before anything is trained, where the keys are known."""
        if self.definition is None:
            return None
        try:
            return read_settings(self.definition.settings, point)
        except HyperparameterError as error:
            raise ShimError(f"{source}: {error}") from None

    def own_batch_size(self, workload_name: str) -> int | None:
        """What the module answers, or `None` if it does not know the workload."""
        try:
            return self.module.get_batch_size(workload_name)
        except (ValueError, KeyError):
            return None

    def batch_size(self, workload_name: str, workload: spec.Workload) -> int:
        chosen = getattr(workload, "chosen_batch_size", None)
        if (size := chosen or self.own_batch_size(workload_name)) is None:
            size = getattr(workload, "default_batch_size", _FALLBACK_BATCH_SIZE)
            _LOG.warning("%s has no batch size for %s; using %d.", self.name, workload_name, size)
        return size

    def eval_batch_size(self, workload_name: str, workload: spec.Workload) -> int:
        if hasattr(self.module, "get_eval_batch_size"):
            try:
                return self.module.get_eval_batch_size(workload_name)
            except (ValueError, KeyError):
                pass
        return workload.eval_batch_size


def check_divisible(size: int, what: str, fix: str) -> None:
    if size % jax.device_count():
        raise ShimError(
            f"The {what} ({size}) must divide by the {jax.device_count()} devices. {fix}"
        )


def builtin_names() -> list[str]:
    return sorted(m.name for m in pkgutil.iter_modules([str(PLUGIN)]) if not m.ispkg)


def hparams_dir() -> Path:
    """Inside the package when it came from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "hparams" if (package / "hparams").is_dir() else package.parent / "hparams"


def load_submission(name_or_path: str) -> LoadedSubmission:
    loaded = find_submission(name_or_path)
    if notice := old_api_notice(loaded.path):  # No refusal: code that splits its own batch works.
        _LOG.warning("%s", notice)
    missing = [name for name in _REQUIRED if not callable(getattr(loaded.module, name, None))]
    if missing:
        raise ShimError(f"{name_or_path} is not a submission: define {', '.join(missing)} in it.")
    return loaded


def find_submission(name_or_path: str) -> LoadedSubmission:
    """Takes a file, or one of ours as `nadamw` or `submissions/nadamw.py` from any folder."""
    path = Path(name_or_path).expanduser()
    if path.is_dir() and (path / "submission.py").is_file():
        path /= "submission.py"
    if path.is_file() and path.resolve().parent != PLUGIN:
        return _load_file(path.resolve())
    if path.stem in builtin_names() and (
        path.is_file() or str(path.parent) in (".", "submissions")
    ):
        module = importlib.import_module(f"submissions.{path.stem}")
        space = hparams_dir() / f"{path.stem}.json"
        return LoadedSubmission(path.stem, module, space if space.is_file() else None)
    raise ShimError(
        f"There is no submission {name_or_path!r}.{did_you_mean(path.stem, builtin_names())} "
        f"Give the path of a .py file, or one of: {', '.join(builtin_names())}."
    )


def _load_file(path: Path) -> LoadedSubmission:
    is_entry = path.stem == "submission"  # The leaderboard's layout.
    space = path.with_name("tuning_search_space.json") if is_entry else path.with_suffix(".json")
    name = path.parent.name if is_entry else path.stem
    return LoadedSubmission(name, import_file(path), space if space.is_file() else None)

"""A settings file: a submission with its hyperparameters and batch size, as `tune` writes it."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from submissions.core.fields import fields_of
from submissions.core.hyperparameters import field_name

from ..errors import ShimError, did_you_mean
from ..files import JsonObject
from .json_file import read_user_json
from .loading import LoadedSubmission, load_submission
from .search_space import Point, check_keys, overridden

CLOCK_KEY = "finish_by_clock"  # Tuning has no clock, so an entry keeps its protection.

_LOG = logging.getLogger(__name__)
_OF_A_SETTING = {"hparams": dict, "batch_size": int}
_OF_THE_FILE = {
    **_OF_A_SETTING,
    "name": str,
    "submission_path": str,
    "workloads": dict,
    "tuning_seed": int,
    "tuning_search_space": str,
}
_KINDS = {dict: "an object", int: "a whole number", str: "text"}


class Setting(NamedTuple):
    hparams: Point
    batch_size: int | None = None


@dataclasses.dataclass(frozen=True)
class Preset:
    name: str
    submission_path: str
    general: Setting  # For a workload that has none of its own.
    by_workload: dict[str, Setting]
    tuning_seed: int | None
    search_space: str | None

    def export_options(self, given: JsonObject) -> JsonObject:
        """Returns the options of `run_config`, with those that the user gave on top."""
        if any(s.hparams != self.general.hparams for s in self.by_workload.values()):
            _LOG.warning("An entry can't have a point for each workload; it gets the shared one.")
        if self.general.batch_size:
            _LOG.warning(
                "The entry keeps the submission's own batch sizes, though these values go with a "
                "size of %d. Change the sizes in its file.",
                self.general.batch_size,
            )
        space, point = given["tuning_search_space"], self.general.hparams
        if given["tuning_ruleset"] == "self":
            defaults = without_self_tuning(load_submission(self.submission_path))
            defaults.pop(CLOCK_KEY, None)
            point = overridden(defaults, point)
        elif self.search_space and not space:
            space, point = self.search_space, {}
        return {
            "submission_path": self.submission_path,
            "tuning_search_space": space,
            "hparams": overridden(point, given["hparams"]),
        }


def without_self_tuning(submission: LoadedSubmission) -> Point:
    """The plain defaults of the keys that self-tuning would set, such as dropout."""
    if submission.definition is None:
        return {}
    settings = submission.definition.settings
    changed = {field_name(key, submission.field_names) for key in settings.SELF_TUNING}
    return {name: field.default for name, field in fields_of(settings).items() if name in changed}


def is_preset(reference: str) -> bool:
    return reference.lower().endswith(".json")


def read_preset(reference: str) -> Preset:
    """Paths in the file start from its folder."""
    path = Path(reference).expanduser()
    content = read_user_json(path)
    if not (isinstance(content, dict) and content.get("submission_path")):
        raise ShimError(
            f"{path} is not a settings file: it has no submission_path. Name the tuned.json or "
            "shared.json that `tune` wrote. A search space goes to --tuning_search_space."
        )
    general = _setting(content, _OF_THE_FILE, str(path))
    own = {
        name: _setting(value, _OF_A_SETTING, f"{path}, workload {name}")
        for name, value in (content.get("workloads") or {}).items()
    }
    source, space = content["submission_path"], content.get("tuning_search_space")
    beside = path.parent / Path(source).expanduser()
    return Preset(
        name=content.get("name") or path.stem,
        submission_path=str(beside.resolve()) if source.endswith(".py") else source,
        general=general,
        by_workload={
            name: Setting(overridden(general.hparams, point), size or general.batch_size)
            for name, (point, size) in own.items()
        },
        tuning_seed=content.get("tuning_seed"),
        search_space=space and str(path.parent / space),
    )


def _setting(content: object, kinds: Mapping[str, type], source: str) -> Setting:
    if not isinstance(content, dict):
        raise ShimError(f'{source} must be an object, such as {{"hparams": {{"beta1": 0.9}}}}.')
    for key, value in content.items():
        if key not in kinds:
            raise ShimError(
                f"{source}: {key!r} is not known.{did_you_mean(key, kinds)} The keys are "
                f"{', '.join(kinds)}."
            )
        if value is not None and type(value) is not kinds[key]:
            raise ShimError(f"{source}: {key} must be {_KINDS[kinds[key]]}, not {value!r}.")
    setting = Setting(content.get("hparams") or {}, content.get("batch_size"))
    if setting.batch_size is not None and setting.batch_size < 1:
        raise ShimError(f"{source}: batch_size must be above 0, not {setting.batch_size}.")
    check_keys(setting.hparams, source)
    return setting

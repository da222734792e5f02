"""A settings file: a submission with its hyperparameters and batch size, as `tune` writes it."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import msgspec

from submissions.core.hyperparameters import field_name, fields_of

from ... import rivals, spec
from ...errors import ShimError, did_you_mean
from ...workloads import NAMES
from ..store.versions import digest_of_code
from .json_file import read_user_json
from .loading import LoadedSubmission, load_submission
from .options import Options
from .search_space import Configuration, check_hparam_names, overridden

BASELINE = "tuned_nadamw"
TUNING_SEED = 100  # Studies count from 0, so theirs are fresh.
# Tuning turns it off, and an exported entry must get its default back.
FINISH_BY_CLOCK = "finish_by_clock"

_LOG = logging.getLogger(__name__)


class TunedSettings(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """Tuned settings hold hyperparameters and a batch size, and the effort that found them."""

    hparams: dict[str, Any] | None = None
    batch_size: Annotated[int, msgspec.Meta(gt=0)] | None = None
    tuning_trials: int | None = None  # How many trials chose it, and the most steps that one took.
    tuning_steps: int | None = None


class SettingsFile(TunedSettings, kw_only=True):
    """A settings file names a submission, with settings for all workloads and for single ones.

    The inherited fields hold the shared settings, which those in `workloads` override.
    """

    submission_path: str
    name: str | None = None
    workloads: dict[str, TunedSettings] | None = None
    tuning_seed: int | None = None
    tuning_search_space: str | None = None
    tuned_code: str | None = None  # The digest of the submission's code when it was tuned.

    def settings_on(self, submission: LoadedSubmission, workload: str | None) -> TunedSettings:
        """Returns the workload's own setting, laid over the shared one."""
        own = (self.workloads or {}).get(workload or "", TunedSettings())
        configuration = _untuned(submission)
        for layer in (self.hparams, own.hparams):
            configuration = overridden(configuration, layer or {}, submission.field_names)
        return TunedSettings(
            hparams=configuration,
            batch_size=own.batch_size or self.batch_size,
            tuning_trials=own.tuning_trials or self.tuning_trials,
        )

    def under(self, options: Options, workload: str | None) -> Options:
        """Returns the options for a trial on a workload. Values in `options` take precedence."""
        submission = load_submission(options.submission_path)
        own = self.settings_on(submission, workload)
        if self.tuning_seed is not None and self.tuning_seed == options.rng_seed:
            _LOG.warning(
                "%s was tuned on seed %d, so that study flatters it. Choose another --rng_seed.",
                self.name,
                self.tuning_seed,
            )
        is_stale = bool(own.tuning_trials) and self.tuned_code != digest_of_code(submission)
        if is_stale:
            _LOG.warning(
                "%s was tuned on another version of the code, and tables will say so. Run `tune` "
                "again to tune this version.",
                self.name,
            )
        return options.but(
            hparams=overridden(own.hparams or {}, options.hparams, submission.field_names),
            batch_size=options.batch_size or own.batch_size,
            tuned_with=own.tuning_trials,
            tuned_on_other_code=is_stale,
        )

    def check_workloads(self, asked: Collection[str]) -> None:
        """Refuses a workload that it has no configuration for, or whose name is misspelled."""
        named = (self.workloads or {}).keys()
        if (lacking := set(asked) - named) and (unused := named - {*asked, *NAMES}):
            raise ShimError(
                f"{self.name} has a configuration for {min(unused)!r}, which is not among the "
                f"workloads, and none for {min(lacking)}.{did_you_mean(min(unused), lacking)} "
                "Correct the name, or take a file without `workloads`, such as shared.json."
            )
        if lacking and named and (self.hparams is None or self.tuning_seed is not None):
            raise ShimError(
                f"{self.name} has no configuration for {min(lacking)}, and is tuned only for "
                f"{', '.join(named)}. Run `algoperf-shim tune` on that workload, or take a file "
                "without `workloads`, such as shared.json."
            )

    def for_entry(self, options: Options) -> Options:
        """Returns the options for an exported entry, which has one setting for all workloads."""
        if any(s.hparams not in (None, self.hparams) for s in (self.workloads or {}).values()):
            raise ShimError(
                f"{self.name} has a configuration for each workload, which an entry can't have. "
                "Take the shared.json beside it."
            )
        if self.batch_size:
            raise ShimError(
                f"The values of {self.name} go with a batch size of {self.batch_size}, and an "
                "entry has the sizes of its get_batch_size. Set them there, and tune again."
            )
        if options.tuning_ruleset == "external" and not options.tuning_search_space:
            space = self.tuning_search_space
            if space:
                return options.but(tuning_search_space=space)
        found = self.under(options, None)
        if FINISH_BY_CLOCK not in {*(self.hparams or {}), *options.hparams}:
            found.hparams.pop(FINISH_BY_CLOCK, None)
        if options.tuning_ruleset == "external":  # A search space's own values stay.
            own = load_submission(options.submission_path).field_names
            found.hparams = overridden(self.hparams or {}, options.hparams, own)
        return found


def _untuned(submission: LoadedSubmission) -> Configuration:
    """Returns the plain defaults of the hyperparameters that self-tuning sets, such as dropout."""
    if submission.definition is None:
        return {}
    settings = submission.definition.settings
    changed = {field_name(hparam, submission.field_names) for hparam in settings.SELF_TUNING}
    return {name: field.default for name, field in fields_of(settings).items() if name in changed}


def baseline_for(name: str | None, workload: spec.Workload | None) -> SettingsFile:
    """Returns the configuration of NAdamW that set a built-in workload's target."""
    if not (configuration := getattr(workload, "baseline", None)):
        raise ShimError(
            f"{BASELINE} has settings for the built-in groups, but not for "
            f"{name or 'the official workloads'}. Run `algoperf-shim tune` for nadamw, and name "
            "the file that it writes."
        )
    return SettingsFile(
        submission_path="nadamw",
        name=BASELINE,
        hparams=configuration,
        tuning_seed=TUNING_SEED,
        tuning_trials=getattr(workload, "baseline_trials", None),
        tuned_code=rivals.code_of_rival("nadamw"),
    )


def tuned_rival(rival: str) -> SettingsFile:
    """Returns a rival's configurations for the largest budget at which they were measured."""
    settings = {}
    for envelope in rivals.read_rival(rival).envelopes:
        best = envelope.budgets[-1]
        settings[envelope.workload] = TunedSettings(
            hparams=best.hparams,
            tuning_trials=sum(budget.tuning_trials for budget in envelope.budgets),
            tuning_steps=best.steps,
        )
    return SettingsFile(
        submission_path=rival,
        name=f"tuned_{rival}",
        workloads=settings,
        tuning_seed=TUNING_SEED,
        tuned_code=rivals.code_of_rival(rival),
    )


def read_settings_file(reference: str) -> SettingsFile:
    """Reads and checks a settings file.

    Paths in the file start from its folder.
    """
    path = Path(reference).expanduser()
    content = read_user_json(path)
    if not (isinstance(content, dict) and content.get("submission_path")):
        raise ShimError(
            f"{path} is not a settings file: it has no submission_path. Name the tuned.json or "
            "shared.json that `tune` wrote. A search space goes to --tuning_search_space."
        )
    try:
        settings_file = msgspec.convert(content, SettingsFile)
    except msgspec.ValidationError as error:
        unknown = re.search("unknown field `(.*?)`", str(error))
        hint = did_you_mean(unknown[1], SettingsFile.__struct_fields__) if unknown else ""
        raise ShimError(f"{path}: {error}.{hint}") from None
    for setting in (settings_file, *(settings_file.workloads or {}).values()):
        check_hparam_names(setting.hparams or {}, str(path))
    source, space = settings_file.submission_path, settings_file.tuning_search_space
    beside = path.parent / Path(source).expanduser()
    settings_file.submission_path = str(beside.resolve()) if source.endswith(".py") else source
    settings_file.name = settings_file.name or path.stem
    settings_file.tuning_search_space = space and str(path.parent / space)
    return settings_file

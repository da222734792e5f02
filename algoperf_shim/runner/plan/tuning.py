"""Decides the ruleset and each trial's hyperparameters."""

import json
import logging
from pathlib import Path

from submissions.core.settings import takes_dropout_rate

from ... import spec
from ...errors import ShimError
from .loading import LoadedSubmission, hparams_dir
from .options import Options, Ruleset
from .search_space import Point, check_keys, load_points, overridden

_LOG = logging.getLogger(__name__)
_EXTERNAL_ONLY = ("tuning_search_space", "hparam_start_index", "hparam_end_index")


def default_ruleset(options: Options, submission: LoadedSubmission) -> Ruleset:
    """Returns "external" if there is a search space or an override, and else "self"."""
    tunable = options.tuning_search_space or submission.search_space or options.hparams
    return "external" if tunable else "self"


def self_tuning_point(submission: LoadedSubmission, overrides: Point) -> Point:
    """Returns the hyperparameters that self-tuning sets, with the overrides applied."""
    own = submission.definition.settings.SELF_TUNING if submission.definition else {}
    point = overridden(own, overrides, submission.field_names)
    submission.check(point, "--hparam")
    return point


def search_space_of(options: Options, submission: LoadedSubmission) -> Path | None:
    """Returns the path of the search space that was given, or else of the submission's own."""
    path = options.tuning_search_space or submission.search_space
    return Path(path).expanduser() if path else None


def suited(
    point: Point | None, options: Options, submission: LoadedSubmission, workload: spec.Workload
) -> Point | None:
    """Returns a configuration without the dropout or label smoothing that a workload lacks.

    Only our own defaults are dropped. Label smoothing that the user asked for is refused.
    """
    smooths = getattr(workload, "smooths_labels", True)
    takes = {"dropout_rate": takes_dropout_rate(workload), "label_smoothing": smooths}
    lacking = {key for key, is_taken in takes.items() if not is_taken}
    space = None if options.tuning_ruleset == "self" else search_space_of(options, submission)
    is_ours = space is None or space.resolve().parent == hparams_dir()
    dropped = {key for key in lacking if is_ours and options.hparams.get(key) is None}
    if "label_smoothing" in lacking - dropped and (point or {}).get("label_smoothing"):
        raise ShimError(
            "label_smoothing would have no effect, since the workload's loss has no argument of "
            "that name. Add one, or remove the key."
        )
    return point and {key: value for key, value in point.items() if key not in dropped}


def under_step_limit(
    point: Point | None, submission: LoadedSubmission, workload: spec.Workload
) -> Point | None:
    """Returns the hyperparameters with which a slow loader can't change a budget of steps.

    Echoing buys time, and on a small data set its extra updates overfit. So it is off unless the
    hyperparameters ask for it, and then an echo does not advance the schedule.
    """
    if submission.definition is None:
        return point
    given = self_tuning_point(submission, {}) if point is None else point
    if point is None and not takes_dropout_rate(workload):  # Only as a default may it be unused.
        given.pop("dropout_rate", None)
    if given.get("echo_limit"):
        return {"echo_worth": 0.0, **given}
    return {**given, "echo_limit": 0} if submission.definition.settings.echo_limit else point


def trial_points(options: Options, submission: LoadedSubmission) -> dict[int, Point | None]:
    """Returns each trial's checked configuration, by its number from 1."""
    overrides = dict(options.hparams)
    check_keys(overrides, "--hparam")
    ignored = submission.definition.settings.IGNORED if submission.definition else {}
    for key in overrides.keys() & ignored.keys() - submission.field_names:
        raise ShimError(f"--hparam {key} would have no effect: {ignored[key]}. Remove it.")
    if options.tuning_ruleset == "self":
        asked = [name for name in _EXTERNAL_ONLY if getattr(options, name) is not None]
        if (options.num_tuning_trials or 1) > 1:
            asked.append("num_tuning_trials")
        if asked:
            raise ShimError(
                f"Self-tuning runs one trial and reads no search space. Remove --{asked[0]}, or "
                "pass --tuning_ruleset=external with a --tuning_search_space."
            )
        return {1: self_tuning_point(submission, overrides) if overrides else None}

    path = search_space_of(options, submission)
    if path is None and not overrides:
        raise ShimError(
            f"External tuning needs a search space, and {submission.name} comes with none. Pass "
            "--tuning_search_space=FILE, or --tuning_ruleset=self."
        )
    start, end = options.hparam_start_index or 0, options.hparam_end_index
    count = options.num_tuning_trials or end or start + 1
    points = load_points(path, count, options.rng_seed or 0) if path else [{}]
    if len(points) < count:
        _LOG.warning("%d trials were asked for, but %s has only %d.", count, path, len(points))
    chosen: dict[int, Point | None] = {}
    for number, point in list(enumerate(points, 1))[start:end]:
        chosen[number] = overridden(point, overrides, submission.field_names)
        sources = [f"{path}, trial {number}"] * bool(path) + ["--hparam"] * bool(overrides)
        submission.check(chosen[number], ", with ".join(sources))
    if not chosen:
        raise ShimError(
            f"--hparam_start_index and --hparam_end_index select none of the {len(points)} trials. "
            "They count from 0, and the end is left out."
        )
    _warn_of_repeats(chosen)
    return chosen


def _warn_of_repeats(points: dict[int, Point | None]) -> None:
    first: dict[str, int] = {}
    pairs = [(n, first.setdefault(json.dumps(p, sort_keys=True), n)) for n, p in points.items()]
    if repeats := [pair for pair in pairs if pair[0] != pair[1]]:
        _LOG.warning(
            "Trial %d repeats the point of trial %d, and the %d trials try only %d points. To try "
            "each combination once, list the points, or use `algoperf-shim tune --grid`.",
            *repeats[0],
            len(points),
            len(first),
        )

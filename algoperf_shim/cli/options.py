"""Flags and arguments that several commands take."""

import json
from collections.abc import Sequence
from typing import Any

from absl import flags

from ..errors import ShimError
from ..runner.plan.options import Options

MAX_TRIALS = 10_000

_MOST_BRACKETS = 200
_PYTHON_WORDS = {"none": None, "null": None, "true": True, "false": False}


def define_submission(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "submission_path",
        Options.submission_path,
        "The submission: a .py file, a settings file, or the name of a built-in one.",
        values,
    )


def define_submissions(values: flags.FlagValues, default: list[str]) -> None:
    text = "The submissions: names, .py files, settings files, all or tuned_nadamw. LABEL=NAME "
    flags.DEFINE_list("submissions", default, f"{text}renames one.", values)


def define_stop_at_target(values: flags.FlagValues) -> None:
    text = "End a trial at its target, which is the default. `compare` needs --nostop_at_target."
    flags.DEFINE_bool("stop_at_target", None, text, values)


def define_keeping(values: flags.FlagValues) -> None:
    text = "Keep every checkpoint, and not only the last two."
    flags.DEFINE_bool("save_intermediate_checkpoints", False, text, values)


def define_subject(values: flags.FlagValues) -> None:
    """The flags that say what to train."""
    define_submission(values)
    flags.DEFINE_string(
        "workload",
        Options.workload,
        "The workload: the name of a built-in one, FILE.py or FILE.py:NAME.",
        values,
    )
    define_tuning(values)
    define_data_dir(values)


def define_ruleset(values: flags.FlagValues, text: str, default: str | None = None) -> None:
    flags.DEFINE_enum("tuning_ruleset", default, ["external", "self"], text, values)


def define_search_space(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "tuning_search_space",
        None,
        "The search space, a JSON file. The default is the one that comes with the submission.",
        values,
    )


def define_tuning(values: flags.FlagValues) -> None:
    define_search_space(values)
    define_overrides(values)


def define_overrides(values: flags.FlagValues, more: str = "") -> None:
    flags.DEFINE_multi_string(
        "hparam",
        [],
        f"Set KEY=VALUE in every trial. VALUE is read as JSON, or else as text.{more}",
        values,
    )


def define_eval_period(values: flags.FlagValues) -> None:
    define_count(values, "eval_period_steps", "Evaluate every so many steps.")
    flags.DEFINE_float(
        "eval_period_sec", None, "Evaluate every so many seconds.", 1e-3, None, values
    )


def define_data_dir(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "data_dir",
        None,
        "The folder with the data. Without it, the data is downloaded into a cache.",
        values,
    )


def define_wandb(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "use_wandb", False, "Also log each trial to Weights & Biases, as a run of its own.", values
    )


def define_workloads(values: flags.FlagValues) -> None:
    flags.DEFINE_list(
        "workloads",
        ["suite"],
        "The workloads, as names or .py files. A group, such as suite or zoo, stands for its own.",
        values,
    )


def define_count(
    values: flags.FlagValues, name: str, text: str, low: int = 1, high: int | None = None
) -> None:
    flags.DEFINE_integer(name, None, text, low, high, values)


def options_of(values: flags.FlagValues) -> dict[str, Any]:
    """The flags as a dict, with those of `--hparam` parsed into `hparams`."""
    options = values.flag_values_dict()
    options["hparams"] = point_of(options.pop("hparam"), "hparam")
    return options


def point_of(assignments: Sequence[str], flag: str) -> dict[str, Any]:
    point: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise ShimError(f"--{flag}={assignment} needs KEY=VALUE, as in learning_rate=0.01.")
        if text.count("[") + text.count("{") > _MOST_BRACKETS:
            raise ShimError(f"--{flag} {key} has too many brackets. Give a plain value.")
        if repr(point.setdefault(key, _value(text))) != repr(_value(text)):
            raise ShimError(f"--{flag} gives {key} two values. Keep one.")
    return point


def _value(text: str) -> object:
    for parse in (json.loads, float):  # `float` also reads .5, which JSON does not.
        try:
            return parse(text)
        except ValueError:
            continue
    return _PYTHON_WORDS.get(text.lower(), text)


def batch_size_from(text: str, flag: str) -> int:
    if not (text.strip().isdecimal() and 0 < int(text[:20]) < 2**31):
        raise ShimError(f"--{flag} has {text!r}. A batch size is a whole number above 0.")
    return int(text)


def refuse_arguments(arguments: Sequence[str]) -> None:
    if arguments:
        raise ShimError(f"Unexpected argument {arguments[0]!r}. Write flags as --name=value.")


def one_submission(arguments: Sequence[str]) -> str:
    if not arguments:
        raise ShimError("Name a submission: a .py file, an entry's folder, or one of ours.")
    refuse_arguments(arguments[1:])
    return arguments[0]

"""Makes flags from declared options, and reads them back."""

import json
import typing
from collections.abc import Sequence
from typing import Any

import jax
from absl import flags

from ..declaring import Option, options_in
from ..errors import ShimError
from ..runner.launch.display import show_progress

_MOST_BRACKETS = 200
_PYTHON_WORDS = {"none": None, "null": None, "true": True, "false": False}
_REPEATED = ("hparams", "sbatch", "changes")  # Their values may hold commas, so the flag repeats.


def define(values: flags.FlagValues, arguments: type, *names: str) -> None:
    """Defines a flag for each of a class's options, or for those that are named."""
    for declared in options_in(arguments).values():
        if declared.flag and (declared.name in names or not names):
            _define(values, declared)


def _flag_of(declared: Option) -> str:
    return declared.flag if isinstance(declared.flag, str) else declared.name


def _item_type(declared: Option) -> Any:
    """Returns the type of the items if the option takes a sequence, and else `None`."""
    sequences = (kind for kind in declared.types if typing.get_origin(kind) is Sequence)
    return next((typing.get_args(kind)[0] for kind in sequences), None)


def _is_by_label(declared: Option) -> bool:
    return declared.types[0] is int and len(declared.types) > 1


def _define(values: flags.FlagValues, declared: Option) -> None:
    name = _flag_of(declared)
    default = declared.default
    doc = declared.doc
    if declared.name in _REPEATED or _is_by_label(declared):
        flags.DEFINE_multi_string(name, None, doc, values)
    elif _item_type(declared):
        items = [default] if isinstance(default, str) else [str(item) for item in default]
        flags.DEFINE_list(name, items, doc, values)
    elif declared.choices:
        flags.DEFINE_enum(name, default, declared.choices, doc, values)
    elif declared.types == (bool,):
        flags.DEFINE_bool(name, default, doc, values)
    elif declared.types == (int,):
        flags.DEFINE_integer(name, default, doc, flag_values=values)
    elif declared.types == (float,):
        flags.DEFINE_float(name, default, doc, flag_values=values)
    else:
        flags.DEFINE_string(name, default, doc, values)


def given(values: flags.FlagValues, arguments: type) -> dict[str, Any]:
    """Returns the flags that were given, as arguments for the command's function."""
    return {
        declared.name: _read(declared, values[flag].value)
        for declared in options_in(arguments).values()
        if declared.flag and (flag := _flag_of(declared)) in values and values[flag].present
    }


def launched(values: flags.FlagValues, arguments: type, watched: bool = True) -> dict[str, Any]:
    """Returns what `given` does, for a command whose trials run in workers."""
    if values.jobs != 0:
        jax.config.update("jax_platforms", "cpu")  # Planning must leave the GPUs to the workers.
    return given(values, arguments) | ({"watch": show_progress} if watched else {})


def _read(declared: Option, value: Any) -> Any:
    flag = _flag_of(declared)
    if declared.name == "hparams":
        return parse_assignments(value, flag)
    if declared.name == "changes":
        return [parse_assignments(text.split(";"), flag) for text in value]
    if _is_by_label(declared):
        labelled = (item.rpartition(":") for item in value)
        return {label: _number(int, size, flag) for label, _, size in labelled}
    if (kind := _item_type(declared)) in (int, float):
        return [_number(kind, item, flag) for item in value]
    return value


def _number(kind: type, text: str, flag: str) -> Any:
    try:
        if 0 < (number := kind(text)) < 2**31:
            return number
    except ValueError:
        pass
    noun = "a whole number" if kind is int else "a number"
    raise ShimError(f"--{flag} has {text!r}. Give {noun} above 0.")


def parse_assignments(assignments: Sequence[str], flag: str) -> dict[str, Any]:
    """Parses KEY=VALUE assignments into a dict. An error names them as `flag`."""
    configuration: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise ShimError(f"--{flag}={assignment} needs KEY=VALUE, as in learning_rate=0.01.")
        if text.count("[") + text.count("{") > _MOST_BRACKETS:
            raise ShimError(f"--{flag} {key} has too many brackets. Give a plain value.")
        if repr(configuration.setdefault(key, _value(text))) != repr(_value(text)):
            raise ShimError(f"--{flag} gives {key} two values. Keep one.")
    return configuration


def _value(text: str) -> object:
    for parse in (json.loads, float):  # `float` also reads .5, which JSON does not.
        try:
            return parse(text)
        except ValueError:
            continue
    return _PYTHON_WORDS.get(text.lower(), text)


def refuse_arguments(arguments: Sequence[str]) -> None:
    """Raises `ShimError` if there are any positional arguments."""
    if arguments:
        raise ShimError(f"Unexpected argument {arguments[0]!r}. Write flags as --name=value.")


def one_submission(arguments: Sequence[str]) -> str:
    """Returns the one positional argument, which names a submission."""
    if not arguments:
        raise ShimError("Name a submission: a .py file, an entry's folder, or one of ours.")
    refuse_arguments(arguments[1:])
    return arguments[0]

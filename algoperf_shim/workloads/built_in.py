"""The built-in workloads by name, and their references: `small_lm:width=128:depth=4`."""

import importlib
import re
from collections.abc import Iterable, Mapping

from .. import spec
from ..errors import ShimError, did_you_mean
from . import official_small, zoo
from .base import SmallWorkload
from .corpora import dictionary
from .corpora.own_text import OwnText
from .data import DataFile
from .official_small.resizable import Resizable
from .variants import make_variant, options_of, resolved, variant_name

# Outside the cases, each is the class `Workload` in the module of that name.
SUITE = ("adult", "mri", "fashion", "fsdd", "tox21", "cmudict", "shakespeare")
_CASES = official_small.CASES | dictionary.CASES | zoo.CASES
NAMES = ("digits", "mnist", *SUITE, *_CASES)
GROUPS = {"suite": list(SUITE), **official_small.GROUPS, **dictionary.GROUPS, **zoo.GROUPS}


def builtin_class(name: str) -> type[SmallWorkload]:
    """Returns the class of a built-in workload."""
    return _CASES.get(name) or importlib.import_module(f"{__package__}.{name}").Workload


def builtin(name: str, **options: object) -> SmallWorkload:
    """Returns a built-in workload, such as `builtin("small_lm", width=128, depth=4, steps=300)`.

    The workloads of the groups `official_small` and `one_pass` take options. One that an option
    changes has a name of its own and no target, and stops at its steps.

    Args:
        name: A name that `algoperf-shim list` shows.
        **options: `width`, `depth`, `steps` and `batch_size`. Without `steps`, another batch size
            keeps the number of examples. `small_lm` also takes `text`, the path of a text file or
            of a folder of them.
    """
    return with_text_checked(without_data(name, options))


def with_text_checked(workload: SmallWorkload) -> SmallWorkload:
    """Reads the option `text`, if there is one, so that a problem with it shows at once."""
    if isinstance(workload, OwnText):
        workload.splits(None)
    return workload


def without_data(name: str, options: Mapping[str, object]) -> SmallWorkload:
    """Returns what `builtin` does, and reads no file."""
    if name not in NAMES:
        raise unknown_workload(name)
    cls = builtin_class(name)
    if options and not issubclass(cls, Resizable):
        raise ShimError(
            f"{name} takes no options. Leave them out, or choose a workload of the groups "
            "official_nine and one_pass, such as small_lm."
        )
    if issubclass(cls, Resizable) and (variant := resolved(name, cls, options)) != cls.defaults():
        if (own_name := variant_name(cls, variant)) in NAMES:
            return without_data(own_name, options={})
        changed = make_variant(cls, variant)
        given = (option for option in options_of(cls) if option in options)
        changed.name = own_name
        changed.reference = ":".join([name, *(f"{x}={getattr(variant, x)}" for x in given)])
        return changed
    workload = cls()
    workload.name = workload.reference = name
    return workload


def unknown_workload(reference: object) -> ShimError:
    """Returns the error for a reference that names no workload, with the likely fix."""
    text = str(reference)
    name = text.partition(":")[0]
    if name in GROUPS:
        return ShimError(f"{name} is a group. Choose one of {', '.join(GROUPS[name])}.")
    if name in NAMES:
        return ShimError(
            f"{text!r} is not a name. Pass options by keyword: builtin({name!r}, ...)."
        )
    if "=" in name:
        return ShimError(
            f"There is no workload {text!r}. Options follow a workload's name after colons, as in "
            "small_lm:width=128:depth=4."
        )
    return ShimError(
        f"There is no workload {text!r}.{did_you_mean(name, NAMES)} Give the path of a "
        ".py file, or a name that `algoperf-shim list` shows, such as digits or mnist. The "
        "full-size ones need the official runner."
    )


def is_builtin(reference: str) -> bool:
    """Returns whether a reference names a built-in workload."""
    return reference.partition(":")[0] in NAMES


def parsed(reference: str) -> tuple[str, dict[str, object]]:
    """Splits `NAME:OPTION=VALUE:...` into the name and the options. A path may hold colons."""
    name, colon, rest = reference.partition(":")
    options: dict[str, object] = {}
    for part in re.split(r":(?=[\w-]+=)", rest) if colon else ():
        option, equals, value = part.partition("=")
        if not equals:
            raise ShimError(
                f"{reference!r} has {part!r} in the place of an option. Write each as "
                "OPTION=VALUE, as in small_lm:width=128:depth=4."
            )
        if option in options:
            raise ShimError(f"{reference!r} gives {option} twice. Keep one.")
        is_number = option != "text" and re.fullmatch(r"-?\d{1,18}", value)
        options[option] = int(value) if is_number else value
    return name, options


def reference_of(workload: spec.Workload) -> str | None:
    """Returns the text reference of an object that `builtin` made, unless it has been changed."""
    if not isinstance(workload, SmallWorkload) or workload.reference is None:
        return None
    try:
        fresh = without_data(*parsed(workload.reference))
    except ShimError:  # Its text is gone, or has a path that reads like an option.
        return None
    state, expected = workload.__getstate__(), fresh.__getstate__()
    if type(workload) is not type(fresh) or state.keys() != expected.keys():
        return None
    is_same = all(type(state[key]) is type(x) and state[key] == x for key, x in expected.items())
    return workload.reference if is_same else None


def files_to_fetch(references: Iterable[str]) -> list[DataFile]:
    """Returns the data files of these built-in workloads, or by default all that have a URL."""
    chosen = [without_data(*parsed(reference)) for reference in references]
    every = chosen or [without_data(name, options={}) for name in NAMES]
    files = list(dict.fromkeys(file for workload in every for file in workload.files))
    return files if chosen else [file for file in files if file.url]

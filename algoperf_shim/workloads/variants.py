"""Gives a built-in workload another width, depth, number of steps, batch size or text."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ShimError, did_you_mean
from . import official_small
from .base import SmallWorkload
from .corpora import dictionary
from .corpora.own_text import OwnText
from .official_small.resizable import Resizable, Variant
from .official_small.text import SmallLm

_SIZES = ("width", "depth", "steps", "batch_size")
# The cases with a suffix, such as small_lm_128, are subclasses of these.
_ARCHITECTURES: list[type[Resizable]] = [
    dictionary.DictionaryLm,
    *(official_small.CASES[name] for name in official_small.GROUPS["official_nine"]),
]


def _architecture_of(cls: type[Resizable]) -> type[Resizable]:
    return next(base for base in cls.__mro__ if base in _ARCHITECTURES)


def options_of(cls: type[SmallWorkload]) -> tuple[str, ...]:
    """Returns the names of the options that a workload takes."""
    if not issubclass(cls, Resizable):
        return ()
    return (*_SIZES, "text") if _architecture_of(cls) is SmallLm else _SIZES


def resolved(name: str, cls: type[Resizable], options: Mapping[str, object]) -> Variant:
    """Checks the options of the workload `name`, and fills in the others."""
    values: dict[str, Any] = {}
    for option, value in options.items():
        if option not in (known := options_of(cls)):
            hint = " Only small_lm has." if option == "text" else did_you_mean(option, known)
            raise ShimError(
                f"{name} has no option {option!r}.{hint} Its options are {', '.join(known)}."
            )
        values[option] = _path(value) if option == "text" else _count(name, option, value)
    defaults = cls.defaults()
    variant = dataclasses.replace(defaults, **values)
    if "steps" not in values:
        variant = dataclasses.replace(variant, steps=_steps_at(variant.batch_size, defaults))
    _check_fits(name, cls, variant)
    return variant


def _count(name: str, option: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ShimError(f"The {option} of {name} is {value!r}. Give a whole number above 0.")
    return int(value)


def _path(value: object) -> Path:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise ShimError(f"text is {value!r}. Give the path of a text file, or of a folder of them.")
    path = Path(os.path.normpath(Path(value).expanduser().absolute()))
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises if the name is too long.)
        raise ShimError(
            f"There is no file or folder {str(value)[:200]!r}. Give `text` the path of one."
        )
    return path


def _steps_at(batch_size: int, defaults: Variant) -> int:
    """Returns the steps that read as many examples at this batch size as the defaults do."""
    return max(round(defaults.steps * defaults.batch_size / batch_size), 1)


def _check_fits(name: str, cls: type[Resizable], variant: Variant) -> None:
    if variant.width % (multiple := cls.width_multiple):
        raise ShimError(
            f"The width of {name} is {variant.width}, and must be a multiple of {multiple}. Give "
            f"{math.ceil(variant.width / multiple) * multiple}, for instance."
        )
    if cls.max_depth and variant.depth > cls.max_depth:
        raise ShimError(f"The depth of {name} is {variant.depth}. Give at most {cls.max_depth}.")
    most_steps = cls.num_train_examples // variant.batch_size
    if issubclass(cls, dictionary.DictionaryLm) and variant.steps > most_steps:
        raise ShimError(
            f"{name} makes one pass over {cls.num_train_examples:,} examples, which is "
            f"{most_steps:,} steps at a batch size of {variant.batch_size}, and not "
            f"{variant.steps:,}. Give fewer steps, or a smaller batch size."
        )


def variant_name(cls: type[Resizable], variant: Variant) -> str:
    """Returns the architecture's name, followed by the options that differ from its defaults."""
    architecture = _architecture_of(cls)
    defaults = architecture.defaults()
    is_dictionary = architecture is dictionary.DictionaryLm
    if is_dictionary:
        parts = [dictionary.case_name(width=variant.width, batch_size=variant.batch_size)]
    else:
        parts = [architecture.family]
    if variant.width != defaults.width and not is_dictionary:
        parts.append(f"width{variant.width}")
    if variant.depth != defaults.depth:
        parts.append(f"depth{variant.depth}")
    if variant.steps != _steps_at(variant.batch_size, defaults):
        parts.append(f"steps{variant.steps}")
    if variant.batch_size != defaults.batch_size and not is_dictionary:
        parts.append(f"batch{variant.batch_size}")
    if variant.text:
        parts.append(_text_label(variant.text))
    return "_".join(parts)


def _family(architecture: type[Resizable], variant: Variant) -> str:
    defaults, parts = architecture.defaults(), [architecture.family]
    if variant.depth != defaults.depth:
        parts.append(f"depth{variant.depth}")
    if variant.steps != _steps_at(variant.batch_size, defaults):
        parts.append(f"examples{variant.steps * variant.batch_size}")
    if variant.text:
        parts.append(_text_label(variant.text))
    return "_".join(parts)


def _text_label(path: Path) -> str:
    words = re.findall(r"\w+", path.name.removesuffix(".txt")[:40])
    return "_".join(["text", *words])


def make_variant(cls: type[Resizable], variant: Variant) -> Resizable:
    """Returns the changed workload. It has no target or baseline, and stops at its steps."""
    architecture = _architecture_of(cls)
    defaults = architecture.defaults()
    workload: Any = OwnText() if variant.text else architecture()
    if variant.text:
        workload.text = variant.text
    workload.family = _family(architecture, variant)
    workload.model = workload.model.clone(width=variant.width, depth=variant.depth)
    workload.chosen_batch_size = workload.default_batch_size = variant.batch_size
    workload.step_hint = workload.max_global_steps = variant.steps
    length = variant.steps / defaults.steps
    workload.eval_period_steps = max(round(workload.eval_period_steps * length), 1)
    # The time budget grows with the arithmetic, so that it is the steps that end a run.
    factors = (
        length,
        (variant.width / defaults.width) ** 2,
        variant.depth / defaults.depth,
        variant.batch_size / defaults.batch_size,
    )
    workload.max_allowed_runtime_sec *= math.ceil(math.prod(max(x, 1) for x in factors))
    unreachable = math.inf if workload.higher_is_better else -math.inf
    workload.validation_target_value = workload.test_target_value = unreachable
    workload.baseline, workload.baseline_trials = {}, None
    return workload

"""Small workloads on real data, and the loading of a user's own."""

import copy
import importlib
import inspect
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import jax

from .. import spec
from ..errors import ShimError, did_you_mean
from ..importing import import_file
from . import official_small, zoo
from .base import SmallWorkload
from .batches import Batch
from .own.made import MadeWorkload, make_workload

__all__ = ["make_workload"]

# Outside the cases, each is the class `Workload` in the module of that name.
SUITE = ("adult", "mri", "fashion", "fsdd", "tox21", "cmudict", "shakespeare")
_CASES = official_small.CASES | zoo.CASES
NAMES = ("digits", "mnist", *SUITE, *_CASES)
GROUPS = {"suite": list(SUITE), **official_small.GROUPS, **zoo.GROUPS}


def builtin_class(name: str) -> type[SmallWorkload]:
    return _CASES.get(name) or importlib.import_module(f"{__name__}.{name}").Workload


def expanded(references: Iterable[str]) -> list[str]:
    """Puts each group's workloads in the place of its name."""
    return [name for reference in references for name in GROUPS.get(reference, [reference])]


def file_of(reference: str) -> Path | None:
    return None if reference in NAMES else _split(reference)[0]


def _split(reference: str) -> tuple[Path, str]:
    file, _, class_name = reference.partition(".py:")
    return Path(f"{file}.py" if class_name else reference).expanduser(), class_name


def workload_name(reference: str) -> str:
    """The name for `get_batch_size` and for folders, of `NAME`, `FILE.py` or `FILE.py:NAME`."""
    path = _split(reference)[0]
    if reference in NAMES or path.is_file():
        return path.stem
    raise ShimError(
        f"There is no workload {reference!r}.{did_you_mean(reference, NAMES)} Give the path of a "
        ".py file, or a name that `algoperf-shim list` shows, such as digits or mnist. The "
        "full-size ones need the official runner."
    )


def load_workload(reference: str) -> tuple[str, spec.Workload]:
    name = workload_name(reference)
    return name, builtin_class(name)() if reference in NAMES else _users_own(*_split(reference))


def prepare_data(workload: spec.Workload, data_dir: str | None) -> str:
    """Returns the `data_dir` to pass to the workload. For ours, "" means the download cache.

    It reads and verifies the data of one of ours, so that a problem shows before training.
    """
    if not isinstance(workload, SmallWorkload):
        return str(Path(data_dir or "~/data").expanduser())  # As the official runner passes it.
    workload.splits(data_dir or "")
    return data_dir or ""


def example_batch(workload: spec.Workload, batch_size: int, data_dir: str | None) -> Batch:
    """A batch to trace with. Ours need no data for that."""
    if hasattr(workload, "example_batch"):
        return workload.example_batch(batch_size)
    rng = jax.random.PRNGKey(0)
    return next(
        workload._build_input_queue(rng, "train", prepare_data(workload, data_dir), batch_size)
    )


def _users_own(path: Path, chosen: str) -> spec.Workload:
    """What `make_workload` made in the file, or else an instance of the class that it defines."""
    module = import_file(path)
    made = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, MadeWorkload) and chosen in ("", name)
    }
    if len(set(made.values())) > 1:
        raise ShimError(f"{path} defines {', '.join(made)}. Choose one: {path}:NAME.")
    # A trial may change its facts, such as the step hint, and the module is imported only once.
    return copy.copy(made.popitem()[1]) if made else _users_class(module, path, chosen)()


def _users_class(module: ModuleType, path: Path, class_name: str) -> type:
    classes = {
        name: value
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, spec.Workload)
        if (name == class_name if class_name else value.__module__ == module.__name__)
    }
    complete = [cls for cls in classes.values() if not inspect.isabstract(cls)]
    if len(complete) == 1:
        return complete[0]
    if complete:
        raise ShimError(f"{path} defines {', '.join(classes)}. Choose one: {path}:CLASS.")
    if classes:
        name, cls = classes.popitem()
        raise ShimError(f"{path}: {name} must define {', '.join(sorted(cls.__abstractmethods__))}.")
    raise ShimError(
        f"{path} defines no {class_name or 'class'} that extends spec.Workload. Define one, or "
        f"write `{class_name or 'workload'} = make_workload(...)`."
    )

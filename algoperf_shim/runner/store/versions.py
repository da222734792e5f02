"""Digests of the code and the data that a trial runs, which tell one version from another."""

import functools
import hashlib
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from ... import spec
from ...importing import code_digest
from ...workloads import file_of
from ..plan.loading import PLUGIN, LoadedSubmission

_MOST_BYTES = 2**24  # Of a larger array, evenly spaced rows stand for all.
_SHIM = Path(__file__).resolve().parents[2]
_FACTS = ("target_metric_name", "validation_target_value", "num_train_examples")


class Version(NamedTuple):
    code: str  # The user's files that the submission imports, or the name of a built-in one.
    plugin: str
    workload: str


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


@functools.cache
def _plugin() -> str:
    return _digest(path.read_bytes() for path in sorted(PLUGIN.rglob("*.py")))


def code_of(submission: LoadedSubmission) -> str:
    is_builtin = submission.path.resolve().parent == PLUGIN
    return submission.name if is_builtin else code_digest(submission.path)


def version_of(submission: LoadedSubmission, workload: str) -> Version:
    """`workload` is from `workload_digest`."""
    return Version(code_of(submission), _plugin(), workload)


def workload_digest(reference: str, workload: spec.Workload) -> str:
    """Ours verify their data, so their code says all. A user's data counts if it is in memory."""
    parts = [repr([getattr(workload, name) for name in _FACTS]).encode()]
    if path := file_of(reference):
        parts.append(f"{code_digest(path)}:{reference.partition('.py:')[2]}".encode())
    else:
        ours = (c for c in type(workload).mro() if c.__module__.startswith(_SHIM.name))
        parts += [reference.encode(), *(Path(inspect.getfile(c)).read_bytes() for c in ours)]
    for array in jax.tree.leaves(getattr(workload, "examples", ())):
        parts.append(np.asarray(array[:: array.nbytes // _MOST_BYTES + 1]).tobytes())
    return _digest(parts)

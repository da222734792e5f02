"""Digests of the code and the data that a trial runs, which tell one version from another."""

import dataclasses
import importlib.metadata
import inspect
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np

from ... import spec, workloads
from ...errors import ShimError
from ...fingerprint import Fingerprint
from ...importing import is_edited
from ...imports import Imports, code_digest, digest_of, is_ours
from ..plan.loading import PLUGIN, LoadedSubmission
from ..plan.objects import Given, Source

_FACTS = ("target_metric_name", "validation_target_value", "num_train_examples", "step_hint")
_DIGESTS: weakref.WeakKeyDictionary[ModuleType, str] = weakref.WeakKeyDictionary()


class Version(NamedTuple):
    """A version holds the digests of the user's code, of the plugin and of the workload."""

    code: str  # Of the user's code that the submission imports, or the name of a built-in one.
    plugin: str  # Of the files of ours that it imports.
    workload: str  # Of the workload's code, data and target.


@dataclasses.dataclass(frozen=True)
class Code:
    """This records the code that a submission or a workload runs.

    Attributes:
        users: The digest of the user's part, and of the versions of the libraries that it imports.
        ours: The digest of our part.
        files: Each file's own digest.
        sources: The text of the user's files and notebook cells, by their paths.
    """

    users: str
    ours: str
    files: Mapping[Path, str]
    sources: Mapping[str, bytes]

    @property
    def digest(self) -> str:
        """Returns one digest of the user's part and ours."""
        return digest_of([self.users, self.ours])

    def is_on_disk(self) -> bool:
        """Returns whether every file still has the code that was digested."""
        return all(path.is_file() and code_digest(path) == x for path, x in self.files.items())


def code_of(submission: LoadedSubmission) -> Code:
    """Returns the digests and the sources of all that a submission imports."""
    if isinstance(submission.source, Given):
        found = submission.source.fingerprint
        found.imports.add_module("submissions.core", used=["Submission", "from_optax"])
        return _code(found.imports, found)
    code = _code(Imports().add_entry(submission.path))
    is_builtin = submission.path.resolve().parent == PLUGIN
    return dataclasses.replace(code, users=submission.name) if is_builtin else code


def digest_of_code(submission: LoadedSubmission) -> str:
    """Returns `code_of(submission).digest` quickly. An edit gives a submission a new module."""
    if submission.module not in _DIGESTS:
        _DIGESTS[submission.module] = code_of(submission).digest
    return _DIGESTS[submission.module]


def _code(imports: Imports, found: Fingerprint | None = None) -> Code:
    for path in imports.files:
        if is_ours(path) and is_edited(path):
            raise ShimError(f"{path} has changed since Python started. Restart Python to run it.")
    files = {path: code_digest(path) for path in imports.files}
    users = sorted(digest for path, digest in files.items() if not is_ours(path))
    users += [f"{name} {_version_of_library(name)}" for name in sorted(imports.libraries)]
    sources = {str(path): path.read_bytes() for path in imports.users_files}
    if found:
        users.append(found.digest)
        sources |= {name: text.encode(errors="replace") for name, text in found.sources.items()}
    ours = sorted(digest for path, digest in files.items() if is_ours(path))
    return Code(digest_of(users), digest_of(ours), files, sources)


def _version_of_library(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return ""


class WorkloadVersion(NamedTuple):
    """A workload's version holds one digest of all of it, and those of its code and its data."""

    digest: str
    code: Code
    data: str
    is_builtin: bool


def workload_version(source: Source, workload: spec.Workload, data_dir: str) -> WorkloadVersion:
    """Returns the version of a workload that no trial has changed yet.

    `data_dir` must be the result of `prepare_data`.
    """
    parts: list[object] = [getattr(workload, name) for name in _FACTS]
    imports = Imports()
    found = None
    is_builtin = False
    if isinstance(source, Given):
        found = source.fingerprint
        imports = found.imports
    elif path := workloads.file_of(source):
        imports.add_entry(path)
        parts += [source.partition(".py:")[2], _weights_digest(workload)]
    else:
        is_builtin = True
        parts.append(workloads.workload_name(source))
        for cls in (*type(workload).mro(), type(getattr(workload, "model", None))):
            if cls.__module__.startswith("algoperf_shim."):
                imports.add_entry(Path(inspect.getfile(cls)))
    code = _code(imports, found)
    data = workloads.data_digest(workload, data_dir)
    return WorkloadVersion(digest_of([*parts, code.digest, data]), code, data, is_builtin)


def _weights_digest(workload: spec.Workload) -> str:
    """Digests the initial weights' shapes and constants, which may come from outside the code."""
    try:
        start = jax.make_jaxpr(workload.init_model_fn)(jax.random.PRNGKey(0))
    except (TypeError, ValueError):  # JAX's errors for a function that it can't trace.
        return ""
    shapes = [np.shape(leaf) for leaf in start.out_avals]
    return Fingerprint([shapes, list(start.consts)]).digest

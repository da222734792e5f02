"""Imports a user's file, which may have been written for the official harness."""

import contextlib
import importlib
import importlib.util
import sys
import time
from pathlib import Path
from types import ModuleType

from . import jax_sharding_utils, param_utils, spec
from .errors import ShimError, summary
from .imports import Imports, code_digest, modules_from
from .old_api import old_api_notice

_STARTED = time.time()
_DIGESTS: dict[Path, str] = {}  # Of each file's code, as this process has imported it.
_IMPORTED_WITH: dict[Path, dict[Path, str]] = {}  # For a user's file, those of it and its helpers.
_LOADED_BY: dict[Path, set[str]] = {}  # The user's modules that the import of a file loaded.
_TORCH = " The shim runs JAX code only; use the official runner for PyTorch."


def stand_in_for_algoperf() -> None:
    """Makes `from algoperf import spec` give ours, unless the official one is already loaded."""
    if "algoperf" in sys.modules:
        return
    package = sys.modules["algoperf"] = ModuleType("algoperf", "Provided by algoperf_shim.")
    package.__path__ = []
    for module in (spec, jax_sharding_utils, param_utils):
        name = module.__name__.rpartition(".")[2]
        setattr(package, name, module)
        sys.modules[f"algoperf.{name}"] = module


def _forget_stale(path: Path) -> None:
    """Unloads a user's modules that were edited, or that are namesakes from another folder."""
    files = Imports(with_ours=False).add_entry(path).users_files
    digests = {file: code_digest(file) for file in files}
    namesakes = {
        file for file in _DIGESTS.keys() - set(files) if path.with_name(file.name) in files
    }
    stale = [name for name in modules_from(namesakes) if "." not in name]
    if any(is_edited(file) for file in files) or _IMPORTED_WITH.get(path, digests) != digests:
        stale += modules_from(files)
        for file in files:
            with contextlib.suppress(OSError):  # Cached bytecode goes by whole seconds.
                Path(importlib.util.cache_from_source(str(file))).unlink()
    for name in stale:
        sys.modules.pop(name, None)
    if namesakes:
        sys.path.insert(0, str(path.parent))
    _DIGESTS.update(digests)
    _IMPORTED_WITH[path] = digests


def is_edited(path: Path) -> bool:
    """Returns whether a file's code may differ from what this process has imported of it."""
    if path not in _DIGESTS and path.stat().st_mtime > _STARTED and any(modules_from([path])):
        return True
    return _DIGESTS.setdefault(path, code_digest(path)) != code_digest(path)


def forget_file(path: Path) -> None:
    """Lets the next `import_file` run a file and its helpers again, which may read new data."""
    for name in _LOADED_BY.pop(path.resolve(), ()):
        sys.modules.pop(name, None)


def import_file(path: Path) -> ModuleType:
    """Imports `path` so that absolute, relative and sibling imports in it all work."""
    stand_in_for_algoperf()
    _forget_stale(path := path.resolve())
    # The official runner imports from the working directory.
    sys.path.extend(p for p in (str(Path.cwd()), str(path.parent)) if p not in sys.path)
    # Its folder becomes a package of its own, so that two files named `submission.py` can coexist.
    package = f"_algoperf_user_{str(path.parent).encode().hex()}"
    if package not in sys.modules:
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(path.parent)]
    name = f"{package}.{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        module_spec = importlib.util.spec_from_file_location(name, path)
        if module_spec is None or module_spec.loader is None:
            raise ShimError(f"{path} is not a Python file. Give the path of a .py file.")
        before = set(sys.modules)
        module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
        try:
            module_spec.loader.exec_module(module)
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, Exception) and (notice := old_api_notice(path, error)):
                hint = _TORCH if "torch" in str(error) else ""
                raise ShimError(f"{notice} Its import stops with {summary(error)}.{hint}") from None
            if isinstance(error, (ImportError, SyntaxError)):
                raise ShimError(f"{path} can't be imported: {error}.{_hint(error)}") from None
            raise
        _LOADED_BY[path] = {name, *modules_from(_IMPORTED_WITH[path])} - before
    return sys.modules[name]


def _hint(error: Exception) -> str:
    missing = getattr(error, "name", None) or ""
    if "torch" in missing:
        return _TORCH
    if missing.startswith("algoperf"):
        return " Of algoperf, the shim provides spec, jax_sharding_utils and param_utils."
    return " Install what it needs, or correct the file."

"""Imports a user's file, which may have been written for the official harness."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from . import jax_sharding_utils, param_utils, spec
from .errors import ShimError, summary
from .old_api import old_api_notice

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


def import_file(path: Path) -> ModuleType:
    """Imports `path` so that absolute, relative and sibling imports in it all work."""
    stand_in_for_algoperf()
    path = path.resolve()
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
        module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
        try:
            module_spec.loader.exec_module(module)
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, Exception) and (notice := old_api_notice(path, error)):
                hint = _TORCH * ("torch" in str(error))
                raise ShimError(f"{notice} Its import stops with {summary(error)}.{hint}") from None
            if isinstance(error, (ImportError, SyntaxError)):
                raise ShimError(f"{path} can't be imported: {error}.{_hint(error)}") from None
            raise
    return sys.modules[name]


def _hint(error: Exception) -> str:
    missing = getattr(error, "name", None) or ""
    if "torch" in missing:
        return _TORCH
    if missing.startswith("algoperf"):
        return " Of algoperf, the shim provides spec, jax_sharding_utils and param_utils."
    return " Install what it needs, or correct the file."

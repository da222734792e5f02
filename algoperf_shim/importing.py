"""Imports a user's file, which may have been written for the official harness."""

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import itertools
import sys
from pathlib import Path
from types import ModuleType

from . import jax_sharding_utils, param_utils, spec
from .errors import ShimError, summary
from .old_api import old_api_notice

_OURS = [Path(__file__).resolve().parents[1] / name for name in ("algoperf_shim", "submissions")]
_IMPORTED: dict[Path, str] = {}
_SEEN: set[Path] = set()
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


def _sources(path: Path) -> dict[Path, ast.Module]:
    """A user's file, and the files that it imports from its own folder or the working one."""
    found: dict[Path, ast.Module] = {}
    waiting = [path.resolve()]
    while waiting:
        if (file := waiting.pop()) in found or any(map(file.is_relative_to, _OURS)):
            continue
        try:
            found[file] = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # Its import reports that.
            continue
        for node in ast.walk(found[file]):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, start = getattr(node, "level", 0), getattr(node, "module", None) or ""
                roots = file.parents[level - 1 : level] if level else (path.parent, Path.cwd())
                for root, alias in itertools.product(roots, node.names):
                    parts = [part for part in f"{start}.{alias.name}".split(".") if part]
                    stems = [root.joinpath(*parts[: n + 1]) for n in range(len(parts))]
                    files = (f for s in stems for f in (s.with_suffix(".py"), s / "__init__.py"))
                    waiting += [file.resolve() for file in files if file.is_file()]
    return found


def _digest_of(sources: dict[Path, ast.Module]) -> str:
    code = sorted(map(ast.unparse, sources.values()))
    return hashlib.sha256("\0".join(code).encode(errors="replace")).hexdigest()[:16]


def code_digest(path: Path) -> str:
    """Of the code as it was last imported. Comments and layout don't count, and nor do names."""
    return _IMPORTED.get(path.resolve()) or _digest_of(_sources(path))


def _forget_stale(path: Path) -> None:
    """A notebook imports a file again after an edit, and two folders may each have a helper.py."""
    digest = _digest_of(sources := _sources(path))
    edited = set(sources) if _IMPORTED.get(path, digest) != digest else set()
    namesakes = {file for file in _SEEN - set(sources) if path.with_name(file.name) in sources}
    for name, module in list(sys.modules.items()) if edited or namesakes else ():
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if name != "__main__" and (file in edited or (file in namesakes and name == file.stem)):
            del sys.modules[name]
    for file in edited:
        with contextlib.suppress(OSError):  # Cached bytecode goes by whole seconds.
            Path(importlib.util.cache_from_source(str(file))).unlink()
    if namesakes:
        sys.path.insert(0, str(path.parent))
    _SEEN.update(sources)
    _IMPORTED[path] = digest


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

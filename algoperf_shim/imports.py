"""Finds the source files that a module really imports, and digests their code."""

import ast
import dataclasses
import functools
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_OUR_PACKAGES = ("algoperf_shim", "submissions")
_LIBRARY_FOLDERS = [
    Path(folder).resolve()
    for folder in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
]
_EVERYTHING = "*"
_WITHOUT_EFFECT = ("ctx", "kind", "type_comment", "type_ignores")  # Fields of a syntax tree.


@functools.cache
def is_ours(path: Path) -> bool:
    """Returns whether a file belongs to one of our two packages."""
    return any(path.is_relative_to(_ROOT / package) for package in _OUR_PACKAGES)


def is_installed(path: Path) -> bool:
    """Returns whether a file belongs to Python or to a library, and not to the user or to us."""
    return not is_ours(path) and any(map(path.is_relative_to, _LIBRARY_FOLDERS))


def digest_of(parts: Iterable[object]) -> str:
    """Returns a short hex digest of these values."""
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:16]


def code_digest(path: Path) -> str:
    """Returns a digest of a file's code, without comments, docstrings and layout."""
    return _parsed(path.read_bytes())[1]


@functools.lru_cache(maxsize=1024)
def _parsed(source: bytes) -> tuple[ast.Module, str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Its import reports that.
        return ast.Module([], []), digest_of([source])
    words: list[str] = []
    _spell(tree, words)
    return tree, digest_of(words)


def _spell(node: object, words: list[str]) -> None:
    """Appends a syntax tree's words. It leaves out empty fields, which new Pythons add."""
    if isinstance(node, list):
        for item in node:
            _spell(item, words)
    elif not isinstance(node, ast.AST):
        words.append(repr(node))
    elif not _is_mere_text(node):
        words.append(f"{type(node).__name__}(")
        for name, value in ast.iter_fields(node):
            if name not in _WITHOUT_EFFECT and value is not None and value != []:
                words.append(name)
                _spell(value, words)
        words.append(")")


def _is_mere_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@dataclasses.dataclass
class Imports:
    """Gathers files with all that they import, by reading them.

    Our own packages import many modules only to offer their names. Of those, only the modules
    behind the names in use count, so that Muon does not depend on sprint.

    Attributes:
        with_ours: If false, it stops at our own packages, which is much quicker.
        files: Ours and the user's.
        libraries: The installed libraries that the user's files import.
    """

    with_ours: bool = True
    files: set[Path] = dataclasses.field(default_factory=set)
    libraries: set[str] = dataclasses.field(default_factory=set)
    _folders: list[Path] = dataclasses.field(default_factory=lambda: [Path.cwd()])
    _followed: set[object] = dataclasses.field(default_factory=set)

    @property
    def users_files(self) -> list[Path]:
        """Returns the gathered files that are not ours, in order."""
        return sorted(path for path in self.files if not is_ours(path))

    def add_entry(self, path: Path) -> "Imports":
        """Adds a file that is run by its path, and so may import the files beside it."""
        if not is_ours(path := path.resolve()):
            self._folders.append(path.parent)
        self._add_file(path)
        return self

    def add_module(self, name: str, used: Iterable[str] = (_EVERYTHING,)) -> None:
        """Adds a module by its absolute name. `used` are the names that are taken from it."""
        self._add_dotted(self._roots_of(name, by_user=True), name.split("."), set(used))

    def _add_file(self, path: Path) -> None:
        if path in self.files:
            return
        self.files.add(path)
        tree = _parsed(path.read_bytes())[0]
        for node in _imports_in(tree):
            for alias in node.names:
                self._add_import(path, node, alias, _attributes(tree, alias.asname or alias.name))

    def _add_import(
        self, path: Path, node: ast.Import | ast.ImportFrom, alias: ast.alias, used: set[str]
    ) -> None:
        """Adds the files behind one import, of whose result the attributes `used` are read."""
        by_user = not is_ours(path)
        if isinstance(node, ast.Import):
            self._add_dotted(self._roots_of(alias.name, by_user), alias.name.split("."), used)
            return
        parts = node.module.split(".") if node.module else []
        if node.level:
            roots = list(path.parents[node.level - 1 : node.level])
        else:
            roots = self._roots_of(node.module or "", by_user)
        self._add_dotted(roots, [*parts, alias.name], used)

    def _add_dotted(self, roots: list[Path], parts: list[str], used: set[str]) -> None:
        """Follows a dotted name, whose last part may be a module or a name in one."""
        for folder in roots:
            if (step := (folder, tuple(parts), frozenset(used))) not in self._followed:
                self._followed.add(step)
                self._add_from(folder, parts, used)

    def _add_from(self, folder: Path, parts: list[str], used: set[str]) -> None:
        first, *rest = parts
        if not rest and self._add_offered(folder, first, used):
            return
        if (module := folder / f"{first}.py").is_file():
            self._add_file(module.resolve())
        if (package := folder / first).is_dir():
            index = (package / "__init__.py").resolve()
            if index.is_file() and not is_ours(index):
                self._add_file(index)
            for inner in [rest] if rest else [[name] for name in used]:
                self._add_dotted([package], inner, used if rest else {_EVERYTHING})

    def _add_offered(self, package: Path, name: str, used: set[str]) -> bool:
        """Adds what a package's `__init__.py` needs to give a name. Returns whether it gave it."""
        if not (index := package / "__init__.py").is_file():
            return False
        if not is_ours(index := index.resolve()):
            self._add_file(index)
            return False
        tree = _parsed(index.read_bytes())[0]
        for node in _imports_in(tree):
            for alias in node.names:
                is_submodule = getattr(node, "level", 0) == 1 and not getattr(node, "module", None)
                if (alias.asname or alias.name) == name and not is_submodule:
                    self._add_import(index, node, alias, used)
                    return True
        if not ((package / f"{name}.py").is_file() or (package / name).is_dir()):
            self._add_file(index)  # It defines the name itself.
        return False

    def _roots_of(self, name: str, by_user: bool) -> list[Path]:
        """Returns the folders in which an absolute name may start. A library has none."""
        top = name.partition(".")[0]
        if top in _OUR_PACKAGES:  # The leaderboard's entries lie in another `submissions` folder.
            others = [x for x in self._folders if x != _ROOT and by_user and top == "submissions"]
            return [_ROOT, *others] if self.with_ours else others
        if not by_user or top in sys.stdlib_module_names:
            return []
        try:
            found = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            found = None
        places = found and (found.submodule_search_locations or [found.origin or ""])
        folders = [Path(place).resolve().parent for place in places or []]
        if any(map(is_installed, folders)):
            self.libraries.add(top)
            return []
        beside = [
            x for x in self._folders[::-1] if (x / f"{top}.py").exists() or (x / top).is_dir()
        ]
        return beside or folders


@functools.lru_cache(maxsize=1024)
def _imports_in(tree: ast.Module) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in _nodes(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


@functools.lru_cache(maxsize=1024)
def _nodes(tree: ast.Module) -> list[ast.AST]:
    return list(ast.walk(tree))


def _attributes(tree: ast.Module, variable: str) -> set[str]:
    return _attributes_by_variable(tree).get(variable, {_EVERYTHING})


@functools.lru_cache(maxsize=1024)
def _attributes_by_variable(tree: ast.Module) -> dict[str, set[str]]:
    """Returns the attributes that are read of each variable, or "*" if it is used as a whole."""
    read = {node.value: node.attr for node in _nodes(tree) if isinstance(node, ast.Attribute)}
    found: dict[str, set[str]] = {}
    for node in _nodes(tree):
        if isinstance(node, ast.Name):
            found.setdefault(node.id, set()).add(read.get(node, _EVERYTHING))
    return found


def modules_from(files: Iterable[Path]) -> Iterator[str]:
    """Yields the names under which these files are imported at present."""
    wanted = {str(file) for file in files}
    for name, module in list(sys.modules.items()):
        if name != "__main__" and getattr(module, "__dict__", {}).get("__file__") in wanted:
            yield name

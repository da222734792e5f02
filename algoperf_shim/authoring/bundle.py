"""Gathers a submission's file and the modules that it needs, of the plugin and from beside it.

All land in one folder, and their imports of each other become relative, so that the folder works
under any name. The plugin imports an optional module inside a function, so in its files only the
imports at the top are followed.
"""

import ast
import collections
import tokenize
from pathlib import Path

from ..errors import ShimError
from ..runner.plan.loading import PLUGIN

Name = tuple[str, ...]  # A module's dotted name inside the bundle.
_EVERYTHING = "*"
_SHARED_WITH_THE_RUNNER = {"spec", "jax_sharding_utils", "param_utils"}


def _file_of(root: Path, name: Name) -> Path | None:
    path = root.joinpath(*name)
    options = [path / "__init__.py", path.with_name(f"{path.name}.py")] if name else []
    return next((option for option in options if option.is_file()), None)


def _read(path: Path) -> str:
    with tokenize.open(path) as file:  # As Python does: any declared encoding, any line ending.
        return file.read()


class Bundle:
    """A submission's file, and all that it imports.

    Attributes:
        files: The text of each file, by its path in the bundle.
        libraries: The top-level names of all else that they import.
    """

    def __init__(self, entry: Path) -> None:
        self.files: dict[str, str] = {}
        self.libraries: set[str] = set()
        self._entry, self._home = entry, entry.parent
        self._origins: dict[str, Path] = {}
        # The plugin's packages only gather names, so each keeps those that someone uses.
        self._used: dict[Name, set[str]] = collections.defaultdict(set)
        self._add_file("submission.py", entry, self._home, ())
        self.add_from_plugin()

    @property
    def authors_files(self) -> list[str]:
        """The paths of the files that are not the plugin's own."""
        tops = {top for top, origin in self._origins.items() if origin != PLUGIN}
        own = (place for place in self.files if place.partition("/")[0].removesuffix(".py") in tops)
        return ["submission.py", *sorted(set(own) - {"submission.py"})]

    def add_from_plugin(self, *modules: str) -> None:
        """Adds modules of the plugin by their dotted names, such as "core.features.echo"."""
        for module in modules:
            self._need(PLUGIN, tuple(module.split(".")), {_EVERYTHING})
        for package, names in self._used.items():
            self.files["/".join((*package, "__init__.py"))] = _trimmed(package, names)

    def _need(self, root: Path, name: Name, attributes: set[str]) -> None:
        if len(name) > 1:
            self._need(root, name[:-1], set())
        if (path := _file_of(root, name)) is None:
            return
        if path == self._entry:
            raise ShimError(
                f"A module that {path.name} imports also imports it. Move what they share into "
                "a third file."
            )
        place = path.relative_to(root).as_posix()
        if root != PLUGIN or path.name != "__init__.py":
            self._add_file(place, path, root, name if path.name == "__init__.py" else name[:-1])
            return
        self._claim(place, path)
        self._used[name] |= attributes
        for module, names in _exports(name).items():
            if attributes & {_EVERYTHING, *names}:
                self._need(root, (*name, module), set())

    def _claim(self, place: str, path: Path) -> None:
        top = place.partition("/")[0].removesuffix(".py")
        origin = path.parents[place.count("/")]
        if self._origins.setdefault(top, origin) != origin or (
            top == "submission" and path != self._entry
        ):
            raise ShimError(f"The entry can't hold two modules named {top!r}. Rename your own.")

    def _add_file(self, place: str, path: Path, root: Path, package: Name) -> None:
        self._claim(place, path)
        if place in self.files:
            return
        self.files[place] = text = _read(path)
        tree, lines = ast.parse(text), text.encode().splitlines(keepends=True)
        nodes = tree.body if root == PLUGIN else ast.walk(tree)
        imports = [node for node in nodes if isinstance(node, (ast.Import, ast.ImportFrom))]
        for node in sorted(imports, key=lambda n: (n.lineno, n.col_offset), reverse=True):
            try:
                statements = self._follow(node, tree, root, package)
            except ValueError as error:
                raise ShimError(f"{path}, line {node.lineno}: {error}") from None
            if statements != [node]:
                assert node.end_lineno is not None
                new = "; ".join(map(ast.unparse, statements)).encode()
                first, last = lines[node.lineno - 1], lines[node.end_lineno - 1]
                line = first[: node.col_offset] + new + last[node.end_col_offset :]
                lines[node.lineno - 1 : node.end_lineno] = [line]
        self.files[place] = b"".join(lines).decode()

    def _follow(
        self, node: ast.Import | ast.ImportFrom, tree: ast.AST, root: Path, package: Name
    ) -> list[ast.stmt]:
        """Adds what an import needs. Returns the statements that replace it, or itself."""
        if isinstance(node, ast.Import):
            parts = [self._follow_plain(alias, tree, root, package) for alias in node.names]
            return [node] if all(isinstance(part, ast.Import) for part in parts) else parts
        name = tuple(node.module.split(".")) if node.module else ()
        if node.level > len(package) + 1:
            raise ValueError("it imports from above its folder. Move that module beside it.")
        if node.level:
            name = (*package[: len(package) + 1 - node.level], *name)
        elif name[0] == "algoperf_shim":
            return [_from_the_runner(node, name)]
        elif found := self._locate(name, root):
            root, name = found
        else:
            return [node]
        self._need(root, name, {alias.name for alias in node.names})
        for alias in node.names:
            self._need(root, (*name, alias.name), _attributes(tree, alias.asname or alias.name))
        relative = ast.ImportFrom(".".join(name) or None, node.names, len(package) + 1)
        return [node if node.level else relative]

    def _follow_plain(self, alias: ast.alias, tree: ast.AST, root: Path, package: Name) -> ast.stmt:
        *parents, last = name = tuple(alias.name.split("."))
        if name[0] != "algoperf_shim" and not self._locate(name, root):
            return ast.Import([alias])
        if (parents and not alias.asname) or name in (("submissions",), ("algoperf_shim",)):
            raise ValueError(f"`import {alias.name}` can't be moved. Write `from ... import ...`.")
        names = [ast.alias(last, alias.asname)]
        if parents:
            return self._follow(ast.ImportFrom(".".join(parents), names, 0), tree, root, package)[0]
        return self._follow(ast.ImportFrom(None, names, len(package) + 1), tree, root, package)[0]

    def _locate(self, name: Name, root: Path) -> tuple[Path, Name] | None:
        """Where an absolute name lives and its name in the bundle, unless it is a library's."""
        if name[0] == "submissions":
            if not name[1:] or _file_of(PLUGIN, name[1:]):
                return PLUGIN, name[1:]
            folder = self._home.parts
            if "submissions" in folder:  # A leaderboard entry that names its own folder.
                own = folder[len(folder) - 1 - folder[::-1].index("submissions") :]
                if name[: len(own)] == own:
                    return self._home, name[len(own) :]
            raise ValueError(f"{'.'.join(name)} is not part of this entry. Copy it beside it.")
        if root != PLUGIN and (_file_of(root, name) or any(root.joinpath(*name).glob("*.py"))):
            return root, name
        self.libraries.add(name[0])
        return None


def _from_the_runner(node: ast.ImportFrom, name: Name) -> ast.ImportFrom:
    if not set(name[1:2] or (alias.name for alias in node.names)) <= _SHARED_WITH_THE_RUNNER:
        raise ValueError("the official runner has no such module. Import only its `algoperf`.")
    return ast.ImportFrom(".".join(("algoperf", *name[1:])), node.names, 0)


def _attributes(tree: ast.AST, variable: str) -> set[str]:
    """Those that the code reads of a module; all, if it passes the module itself around."""
    nodes = list(ast.walk(tree))
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id == variable}
    read = {n.value: n.attr for n in nodes if isinstance(n, ast.Attribute) and n.value in uses}
    return set(read.values()) if read.keys() == uses else {_EVERYTHING}


def _index(package: Name) -> ast.Module:
    return ast.parse(_read(PLUGIN.joinpath(*package, "__init__.py")))


def _exports(package: Name) -> dict[str, list[str]]:
    imports = (node for node in _index(package).body if isinstance(node, ast.ImportFrom))
    return {str(node.module): [alias.name for alias in node.names] for node in imports}


def _trimmed(package: Name, used: set[str]) -> str:
    lines = [f'"""{ast.get_docstring(_index(package))}"""', ""]
    for module, names in _exports(package).items():
        if kept := [name for name in names if used & {name, _EVERYTHING}]:
            lines.append(f"from .{module} import {', '.join(kept)}")
    return "\n".join(lines).rstrip() + "\n"

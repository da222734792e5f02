import ast
import importlib
import sys

import pytest

from .support import ROOT, python

PLUGIN = ROOT / "submissions"
# What each part of the plugin may import, besides itself.
MAY_IMPORT = {
    "algorithm": {"core", "optim"},
    "harness": {"core", "optim", "precision", "sharding"},
    "core": {"optim", "precision", "sharding"},
    "optim": set(),
    "precision": set(),
    "sharding": set(),
}


@pytest.mark.parametrize(
    "path", sorted(PLUGIN.rglob("*.py")), ids=lambda p: str(p.relative_to(PLUGIN))
)
def test_imports_point_one_way(path):
    package = path.relative_to(PLUGIN).parts[:-1]
    part = package[0] if package else "algorithm"
    inside, outside = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            outside |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            outside.add(node.module.split(".")[0])
        elif isinstance(node, ast.ImportFrom) and node.level > len(package):
            inside |= {node.module.split(".")[0]} if node.module else {a.name for a in node.names}
    assert inside <= MAY_IMPORT[part]
    assert outside - sys.stdlib_module_names <= {"jax", "optax", "numpy"}
    if not MAY_IMPORT[part]:
        assert "algoperf" not in path.read_text().lower()


def test_the_shim_uses_only_what_the_plugins_packages_export():
    for path in (ROOT / "algoperf_shim").rglob("*.py"):
        imports = (
            x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.ImportFrom)
        )
        for node in (x for x in imports if (x.module or "").startswith("submissions.")):
            assert node.module.count(".") == 1, path
            exported = importlib.import_module(node.module).__all__
            assert {alias.name for alias in node.names} <= set(exported), path


def test_the_leaderboards_entries_import_beside_ours(tmp_path):
    entry = tmp_path / "submissions" / "self_tuning" / "theirs"
    entry.mkdir(parents=True)
    (entry / "submission.py").write_text("NAME = 'theirs'")
    code = (
        "import submissions.nadamw, submissions.self_tuning.theirs.submission as s; print(s.NAME)"
    )
    assert python("-c", code, cwd=tmp_path).strip() == "theirs"


def test_each_file_of_the_core_names_its_job():
    jobs = ("Authoring: ", "The step: ", "The trial: ", "Placement: ")
    for path in (PLUGIN / "core").glob("[a-z]*"):
        file, name = (path / "__init__.py", f"{path.name}/") if path.is_dir() else (path, path.name)
        assert ast.get_docstring(ast.parse(file.read_text())).startswith(jobs), path
        assert f"`{name}`" in (ROOT / "docs" / "contributing.md").read_text("utf-8"), path


def test_no_two_modules_share_a_name():
    """A command's file is named for what it calls, and so is an algorithm's."""
    paths = (*PLUGIN.glob("*/*.py"), *(ROOT / "algoperf_shim").rglob("*.py"))
    names = [path.stem for path in paths if path.parent.name != "cli" and path.stem != "__init__"]
    assert sorted(names) == sorted(set(names))

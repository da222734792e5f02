import ast
import sys

import pytest

from .support import ROOT, python

PLUGIN = ROOT / "submissions"
# What each part of the plugin may import, besides itself.
MAY_IMPORT = {
    "algorithm": {"core", "optim"},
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
    assert inside <= MAY_IMPORT[part] | {"_jax_versions", "_version"}
    assert outside - sys.stdlib_module_names <= {"jax", "optax", "numpy"}
    if not MAY_IMPORT[part]:
        assert "algoperf" not in path.read_text().lower()


def test_the_leaderboards_entries_import_beside_ours(tmp_path):
    entry = tmp_path / "submissions" / "self_tuning" / "theirs"
    entry.mkdir(parents=True)
    (entry / "submission.py").write_text("NAME = 'theirs'")
    code = (
        "import submissions.nadamw, submissions.self_tuning.theirs.submission as s; print(s.NAME)"
    )
    assert python("-c", code, cwd=tmp_path).strip() == "theirs"

"""Recognises code that was written for AlgoPerf before v1.0, and says what to change."""

import ast
import traceback
from collections.abc import Iterable
from pathlib import Path

_CHANGES = {
    "algorithmic_efficiency": "Import `algoperf` in place of `algorithmic_efficiency`.",
    "pmap": "Replace `pmap` with `jax.jit`, and remove `jax_utils.replicate` and `lax.psum`: "
    "parameters, states and batches no longer have a leading axis for the devices.",
}
_ALSO = "Pass the dropout rate to `model_fn`, and define `prepare_for_eval`."


def changes_needed(path: Path, error: BaseException | None = None) -> str:
    """Returns the changes that code for the old API needs, or an empty text for current code.

    It looks at the file, and at the files beside it that are in the traceback of `error`.
    """
    frames = traceback.extract_tb(error.__traceback__) if error else []
    files = {path, *(p for f in frames if (p := Path(f.filename)).parent == path.parent)}
    names = {name for file in files for name in _names(file)}
    changes = [change for name, change in _CHANGES.items() if name in names]
    return " ".join([*changes, _ALSO]) if changes else ""


def old_api_notice(path: Path, error: BaseException | None = None) -> str:
    """Returns a message on what to change in code for the old API, or else an empty text."""
    changes = changes_needed(path, error)
    return changes and f"{path} seems to be written for the API before v1.0. {changes}"


def _names(path: Path) -> Iterable[str]:
    """Yields the names that a file imports, and the attributes that it reads."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield node.name.partition(".")[0]
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]

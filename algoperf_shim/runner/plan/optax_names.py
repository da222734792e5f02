"""Makes a submission's file for the name of an optax optimizer, such as `optax.lion`."""

import inspect
import tempfile
from pathlib import Path

import optax

from ...cache import cache_dir
from ...errors import ShimError, did_you_mean

_FILE = '''"""{name}, on the shared training step."""

import optax

from submissions.core import from_optax

SUBMISSION = from_optax({name})
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
'''


def optax_optimizers() -> dict[str, object]:
    """Returns, by name, the installed optax's functions that make a whole optimizer."""
    return {
        f"{module.__name__}.{name}": function
        for module in (optax, optax.contrib)
        for name, function in vars(module).items()
        if inspect.isfunction(function) and not name.startswith(("_", "scale_by_"))
        if _is_optimizer(inspect.signature(function))
    }


def _is_optimizer(signature: inspect.Signature) -> bool:
    """Returns whether a function takes a learning rate and, unlike a wrapper, no optimizer."""
    names = list(signature.parameters)
    return "learning_rate" in names and not any("optimizer" in name for name in names)


def file_for(name: str) -> Path:
    """Returns the submission's file, which lies in the user's cache folder."""
    if name not in (known := optax_optimizers()):
        raise ShimError(
            f"optax {optax.__version__} has no optimizer {name!r}.{did_you_mean(name, known)} "
            f"It has: {', '.join(sorted(known))}."
        )
    path = cache_dir() / "optax" / f"{name.replace('.', '_')}.py"
    text = _FILE.format(name=name)
    if not path.is_file() or path.read_text("utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # Workers may write at once.
            Path(scratch, path.name).write_text(text, "utf-8")
            Path(scratch, path.name).replace(path)
    return path

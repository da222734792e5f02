"""The checkpoint file: a zip of a JSON manifest and raw arrays. docs/reference.md has more."""

import contextlib
import dataclasses
import io
import json
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from submissions import __version__
from submissions.core.checkpoint import FORMAT_VERSION
from submissions.core.workload import leaves_by_path

from ...errors import ShimError, summary
from ...files import JsonObject, atomic_write

LeafPath = tuple[str, ...]
Leaves = dict[LeafPath, Any]  # Arrays, Python numbers and strings; `None` for a function.
Trees = dict[str, Any]  # The parameters, the model's state and the optimizer's, by name.

_LOG = logging.getLogger(__name__)
_KEPT = 2  # The newest, and one to fall back to.
_MANIFEST = "manifest.json"
# What zipfile and json raise on bad bytes. The bytes are in memory by then, so no disk is involved.
_BAD_CONTENT = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    OverflowError,
    ValueError,
    TypeError,
    RuntimeError,
    OSError,
)


class Damaged(ShimError):
    """The whole file was read, and its content is not that of a checkpoint."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint holds a trial's progress and the leaves of its state."""

    path: Path
    progress: JsonObject
    leaves: Leaves


def save(
    folder: Path, step: int, trees: Trees, progress: JsonObject, keep_all: bool = False
) -> None:
    """Writes a checkpoint atomically, and removes all but the last two unless `keep_all`."""
    entries = []
    with atomic_write(folder / f"checkpoint_{step}.zip") as file, zipfile.ZipFile(file, "w") as zf:
        for number, (path, leaf) in enumerate(leaves_by_path(trees).items()):
            entry, data = _encode(leaf)
            entries.append({"path": path, **entry})
            if data is not None:
                zf.writestr(f"leaves/{number}", data)
        manifest = {
            "format_version": FORMAT_VERSION,
            "release": __version__,
            "progress": progress,
            "leaves": entries,
        }
        zf.writestr(_MANIFEST, json.dumps(manifest))
    for old in [path for at, path in _saved(folder) if at <= step and not keep_all][_KEPT:]:
        old.unlink()


def load_latest(folder: Path) -> Checkpoint | None:
    """Returns the newest undamaged checkpoint, or `None` if the folder has none at all."""
    damaged: list[Path] = []
    for _, path in _saved(folder):
        try:
            checkpoint = load(path)
        except Damaged as error:
            _LOG.warning("%s Falling back to the one before.", error)
            damaged.append(path)
            continue
        for bad in damaged:  # Kept for inspection, but never again counted as a fallback.
            bad.replace(bad.with_suffix(".damaged"))
        return checkpoint
    if damaged:
        raise ShimError(
            f"Every checkpoint in {folder} is damaged. Restore one from a copy, or remove them to "
            "start this trial again."
        )
    return None


def load(path: Path) -> Checkpoint:
    """Reads a checkpoint. It raises `Damaged` for bad content, and else a plain `ShimError`."""
    with loading(path):
        progress, stored = _unpacked(path.read_bytes(), path)
        # Each array's bytes are freed as soon as it is decoded.
        leaves = {at: _decode(*stored.pop(at)) for at in list(stored)}
    return Checkpoint(path, progress, leaves)


@contextlib.contextmanager
def loading(path: Path) -> Iterator[None]:
    """Turns a failure of the disk, the memory or a device into an error that keeps the trial.

    A study would record any other exception as a crash, and start the trial again.
    """
    try:
        yield
    except (OSError, MemoryError, RuntimeError, ValueError, TypeError) as error:
        raise ShimError(
            f"{path} could not be loaded ({summary(error)}), and is left as it is. Check the disk "
            "and the free memory, and run the same command again."
        ) from error


def _unpacked(
    content: bytes, path: Path
) -> tuple[JsonObject, dict[LeafPath, tuple[JsonObject, bytes]]]:
    """Returns the progress, and each leaf's entry in the manifest with its bytes."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as zf:  # Reading a member verifies its CRC.
            manifest = json.loads(zf.read(_MANIFEST))
            if manifest["format_version"] > FORMAT_VERSION:
                raise ShimError(
                    f"{path} has format version {manifest['format_version']}, and this release "
                    f"reads up to {FORMAT_VERSION}. Upgrade algoperf-submissions."
                )
            stored = {}
            for number, entry in enumerate(manifest["leaves"]):
                data = b"" if entry["kind"] in ("value", "fresh") else zf.read(f"leaves/{number}")
                stored[tuple(entry["path"])] = entry, data
            return manifest["progress"], stored
    except _BAD_CONTENT as error:
        raise Damaged(f"{path} is damaged ({error}).") from error


def _saved(folder: Path) -> list[tuple[int, Path]]:
    """Returns the step and the path of each checkpoint in a folder, newest first."""
    matches = ((re.fullmatch(r"checkpoint_(\d+)\.zip", p.name), p) for p in folder.iterdir())
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def _encode(leaf: object) -> tuple[JsonObject, bytes | None]:
    if isinstance(leaf, (jax.Array, np.ndarray, np.generic)):
        entry = {"kind": "jax" if isinstance(leaf, jax.Array) else "numpy"}
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            entry = {"kind": "key", "impl": str(jax.random.key_impl(leaf))}
            leaf = jax.random.key_data(leaf)
        array = np.asarray(leaf)
        if array.dtype.kind not in "OSU":
            return {**entry, "dtype": array.dtype.name, "shape": array.shape}, array.tobytes()
    elif isinstance(leaf, (bool, int, float, str)):
        return {"kind": "value", "value": leaf}, None
    elif callable(leaf):
        return {"kind": "fresh"}, None
    raise ShimError(
        f"A {type(leaf).__name__} in the optimizer or model state can't be saved. Keep arrays and "
        "numbers there, move it to the second item of the pair, or pass --nosave_checkpoints."
    )


def _decode(entry: JsonObject, data: bytes) -> object:
    """Gives `None` for a function, which comes from a fresh state."""
    if entry["kind"] in ("value", "fresh"):
        return entry.get("value")
    array = np.frombuffer(data, jnp.dtype(entry["dtype"])).reshape(entry["shape"])
    if entry["kind"] == "key":
        return jax.random.wrap_key_data(jnp.array(array), impl=entry["impl"])
    return jnp.array(array) if entry["kind"] == "jax" else array.copy()

"""Turns a user's arrays, DataFrames and sparse matrices into NumPy arrays of finite numbers."""

import collections
import math
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import ShimError
from ..batches import Split

# The column names of the first DataFrame at each place, such as "inputs" or "inputs/user".
Columns: TypeAlias = dict[str, list[Hashable]]

FORMS = 'Give (inputs, targets), (inputs, targets, weights), or a dict with a key "targets".'
BATCH_THEM = "If each item is one example, group the items into batches, or stack them into arrays."
_PARTS = ("inputs", "targets", "weights")
_TARGET_KEYS = ("targets", "target", "labels", "label", "y")
_MOST_DENSE_BYTES = 2**31
_ROWS_NAMED = 5


def as_split(data: object, what: str, columns: Columns, first_row: int = 0) -> Split:
    """Returns a dict of "inputs", "targets" and perhaps "weights", in the dtypes that JAX uses.

    Args:
        data: A tuple, list or dict of arrays.
        what: What an error calls it.
        columns: A DataFrame's columns are put in this order. The first one at a place sets it.
        first_row: The number by which an error calls the first row.
    """
    if isinstance(data, (tuple, list)) and len(data) in (2, 3):
        parts = dict(zip(_PARTS, data, strict=False))
    elif isinstance(data, Mapping):
        parts = _named_parts(dict(data), what)
    else:
        raise ShimError(f"{what} can't be read from a {type(data).__name__} like this. {FORMS}")
    split = {name: _arrays(part, what, name, columns) for name, part in parts.items()}
    sizes = {path: shape[0] for path, shape in shapes_of(split).items()}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{path} has {size}" for path, size in sizes.items())
        raise ShimError(
            f"{what} needs one row of each array for each example, but {listed}. {BATCH_THEM}"
        )
    if "weights" in split:
        split["weights"] = split["weights"].astype(np.float32, copy=False)
    for path, array in _by_path(split).items():
        _check_finite(array, f"{what}: {path}", first_row)
    return split


def shapes_of(tree: object) -> dict[str, tuple[int, ...]]:
    """Returns each array's shape, by its path."""
    return {path: array.shape for path, array in _by_path(tree).items()}


def check_alike(split: Split, model: Split, what: str) -> None:
    """Refuses a split whose examples have other parts or shapes than those of `model`."""
    found, wanted = ({k: shape[1:] for k, shape in shapes_of(s).items()} for s in (split, model))
    if found != wanted:
        raise ShimError(
            f"{what} has examples of shapes {found}, and the first ones have {wanted}. "
            "Pad or reshape them to one shape."
        )


def _by_path(tree: object) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def _named_parts(data: dict[str, object], what: str) -> dict[str, object]:
    if (key := next((key for key in _TARGET_KEYS if key in data), None)) is None or len(data) < 2:
        raise ShimError(f"{what} has the keys {', '.join(map(str, data))}. {FORMS}")
    parts = {"targets": data.pop(key)}
    if "weights" in data and len(data) > 1:
        parts["weights"] = data.pop("weights")
    return {"inputs": data.popitem()[1] if len(data) == 1 else data, **parts}


def _arrays(part: Any, source: str, path: str, columns: Columns) -> Any:
    if isinstance(part, Mapping):
        return {key: _arrays(x, source, f"{path}/{key}", columns) for key, x in part.items()}
    if isinstance(part, tuple):
        return tuple(_arrays(x, source, f"{path}/{i}", columns) for i, x in enumerate(part))
    what = f"{source}: {path}"
    array = _numbers(part, what)
    if not array.ndim:
        raise ShimError(f"{what} is one number, and needs a row for each example. {BATCH_THEM}")
    if (names := _column_names(part)) is not None and names != columns.setdefault(path, names):
        array = array[:, _column_order(names, columns[path], what)]
    with np.errstate(over="ignore"):  # What becomes infinite is refused by its row.
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and narrow is not array and (narrow != array).any():
        raise ShimError(f"{what} has integers beyond {narrow.dtype}. Number them from 0.")
    return narrow


def _numbers(part: Any, what: str) -> np.ndarray:
    # They take long to import, and the built-in workloads don't need them.
    import pandas
    import scipy.sparse

    if isinstance(part, pandas.DataFrame) and len(part.columns):
        return np.stack([_numbers(x, f"{what}, column {name!r},") for name, x in part.items()], 1)
    if isinstance(part, pandas.Series) and hasattr(part.dtype, "numpy_dtype"):  # It is nullable.
        if part.hasnans and pandas.api.types.is_numeric_dtype(part):
            part = part.to_numpy(float, na_value=np.nan)
        else:
            part = part.to_numpy(part.dtype.numpy_dtype)
    elif scipy.sparse.issparse(part):
        part = _dense(part, what)
    try:
        array = np.asarray(part)
    except ValueError:
        raise ShimError(f"{what} has rows of different lengths. Pad them to one.") from None
    is_duration = array.dtype.kind == "m"  # NumPy counts it among the integers.
    if is_duration or not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise ShimError(f"{what} holds {array.dtype.name} values. Encode them as numbers.")
    return array


def _dense(matrix: Any, what: str) -> np.ndarray:
    if matrix.dtype.kind == "f":  # Narrowing it first halves the memory that it takes.
        matrix = matrix.astype(jax.dtypes.canonicalize_dtype(matrix.dtype))
    if (size := math.prod(matrix.shape) * matrix.dtype.itemsize) > _MOST_DENSE_BYTES:
        raise ShimError(
            f"{what} is a sparse matrix that would take {size / 1e9:,.1f} GB as an array. Keep "
            "fewer columns, or pass a list of batches of its rows, which become arrays one by one."
        )
    return matrix.toarray()


def _column_names(part: Any) -> list[Hashable] | None:
    """Returns those of an Arrow table, or of a DataFrame of pandas or Polars."""
    for attribute in ("column_names", "columns"):
        if hasattr(type(part), attribute):
            return list(getattr(part, attribute))
    return None


def _column_order(names: list[Hashable], wanted: list[Hashable], what: str) -> list[int]:
    own = collections.Counter(names)
    first = collections.Counter(wanted)
    if own != first:
        differences = {"lacks": list(first - own), "adds": list(own - first)}
        listed = " and ".join(f"{verb} {x[:10]}" for verb, x in differences.items() if x)
        raise ShimError(
            f"{what} has other columns than the training data: it {listed}. Give both the same "
            "columns, in any order."
        )
    if repeated := [name for name, count in own.items() if count > 1]:
        raise ShimError(
            f"{what} has its columns in another order than the training data, and several are "
            f"named {repeated[0]!r}. Give each column a name of its own."
        )
    places = {name: place for place, name in enumerate(names)}
    return [places[name] for name in wanted]


def _check_finite(array: np.ndarray, what: str, first_row: int) -> None:
    """Refuses NaN and infinity, which spoil a whole batch's gradient even at a weight of 0."""
    is_finite = np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
    if not (rows := np.flatnonzero(~is_finite) + first_row).size:
        return
    listed = ", ".join(map(str, rows[:_ROWS_NAMED]))
    more = f" and {len(rows) - _ROWS_NAMED:,} more" * (len(rows) > _ROWS_NAMED)
    raise ShimError(
        f"{what} holds NaN or infinity in row{'s' * (len(rows) > 1)} {listed}{more}, counting "
        "from 0. Drop those rows, or fill in the values. To leave out a missing target, fill it "
        "in and give it a weight of 0."
    )

"""Carries what a function changes in its arguments out of a transformation that copies them."""

import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from .nnx_state import NnxObjects, is_nnx

_Path = tuple[object, ...]
_Container = dict[Any, Any] | list[Any]
_Edit = tuple[set[Any], dict[Any, Any]]  # The keys that are gone, and the entries that are new.


class PureCall:
    """Turns one call of `fn`, which may mutate its arguments, into a pure function.

    Call `run(*call.args, **call.kwargs)` under the transformation, and pass its results to
    `finish`. In `args` and `kwargs`, each NNX object is replaced by its weights.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self._fn = fn
        self._owner = owner = fn.__self__ if inspect.ismethod(fn) else fn
        self._given = [owner if is_nnx(owner) else None, *args, *kwargs.values()]
        self._names = list(kwargs)
        self._originals = dict(_walk(self._given))
        self._flattened: dict[int, tuple[list[object], Any]] = {
            place: jax.tree.flatten(value, is_nnx)
            for place, value in enumerate(self._given)
            if any(is_nnx(x) for _, x in _walk(value))
        }
        objects = [x for leaves, _ in self._flattened.values() for x in leaves if is_nnx(x)]
        self._nnx = NnxObjects(objects) if objects else None
        self._pure = self._replace_nnx(self._given, self._nnx.weights if self._nnx else [])
        self.args, self.kwargs = self._as_arguments(self._pure)

    def run(self, /, *args: object, **kwargs: object) -> tuple[Any, list[jax.Array]]:
        """Calls `fn`. Returns its result, and the arrays that it stored in its arguments."""
        given = [self._pure[0], *args, *(kwargs[name] for name in self._names)]
        if nnx := self._nnx:
            copies = nnx.copies(self._weights_in(given))
            given, values = self._replace_nnx(given, copies), nnx.values(copies)
        before = dict(_walk(given))
        watched = {path: (x, _entries(x)) for path, x in before.items() if _is_container(x)}
        held = _tracers([self._owner, given])
        try:
            result = _copy_containers(self._call(given))
            stored = _tracers([self._owner, given]).keys() - held.keys()
        finally:  # The caller's own containers must not keep this trace's arrays.
            edits = [(path, edit) for path, pair in watched.items() if any(edit := _edit(*pair))]
            for path, _ in edits:
                _set_entries(*watched[path])
        if stored - _tracers([new for _, (_, new) in edits]).keys():
            raise TypeError(
                "autocast can't carry an array that the function stores in an object or in a bound "
                "linen module. Return the array, or give autocast the linen model's `apply`."
            )
        self._places = [(path, gone, list(new)) for path, (gone, new) in edits]
        entries = [list(new.values()) for _, (_, new) in edits]
        changes = (entries, nnx.changes(copies, values) if nnx else None)
        self._leaves, self._structure = jax.tree.flatten(changes)
        return result, [x for x in self._leaves if isinstance(x, jax.Array)]

    def finish(self, result: Any, arrays: Sequence[jax.Array]) -> Any:
        """Makes the changes in the caller's own objects, and returns what `fn` returned."""
        rest = iter(arrays)
        leaves = [next(rest) if isinstance(x, jax.Array) else x for x in self._leaves]
        entries, variables = jax.tree.unflatten(self._structure, leaves)
        for (path, gone, keys), values in zip(self._places, entries, strict=True):
            container = self._originals[path]
            kept = {key: x for key, x in _entries(container).items() if key not in gone}
            _set_entries(container, kept | dict(zip(keys, values, strict=True)))
        if self._nnx:
            self._nnx.update(variables)
        return result

    def _call(self, given: list[Any]) -> Any:
        fn = self._fn
        if given[0] is not None:
            fn = types.MethodType(fn.__func__, given[0]) if inspect.ismethod(fn) else given[0]
        args, kwargs = self._as_arguments(given)
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            if type(error).__name__ != "TraceContextError":  # The plugin does not import flax.
                raise
            raise TypeError(
                "autocast can't carry a change to an NNX object that the function closes over. "
                "Pass it as an argument."
            ) from error

    def _as_arguments(self, given: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        count = len(given) - len(self._names)
        return given[1:count], dict(zip(self._names, given[count:], strict=True))

    def _replace_nnx(self, given: list[Any], stand_ins: Sequence[object]) -> list[Any]:
        """Returns `given` with the stand-ins in the places of the NNX objects."""
        given, rest = list(given), iter(stand_ins)
        for place, (leaves, structure) in self._flattened.items():
            pairs = zip(leaves, structure.flatten_up_to(given[place]), strict=True)
            given[place] = structure.unflatten([next(rest) if is_nnx(a) else b for a, b in pairs])
        return given

    def _weights_in(self, given: list[Any]) -> list[object]:
        return [
            weights
            for place, (leaves, structure) in self._flattened.items()
            for leaf, weights in zip(leaves, structure.flatten_up_to(given[place]), strict=True)
            if is_nnx(leaf)
        ]


def _is_container(value: object) -> bool:
    return isinstance(value, (dict, list))


def _entries(container: _Container) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def _walk(tree: object, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """Yields a pytree's dicts, lists, NNX objects and leaves. A dict may have any keys."""
    try:
        found = jax.tree.leaves_with_path(tree, lambda x: _is_container(x) or is_nnx(x))
    except ValueError:  # Equinox's state can't be read once a call has replaced it.
        return
    for keys, x in found:
        yield (*path, *keys), x
        for key, entry in _entries(x).items() if _is_container(x) else ():
            yield from _walk(entry, (*path, *keys, key))


def _tracers(tree: object) -> dict[int, object]:
    """Returns by id the tracers among the leaves, their attributes and linen's variables."""
    leaves = [x for _, x in _walk(tree) if not is_nnx(x)]
    attributes = []
    for own in (getattr(x, "__dict__", {}) for x in leaves if not isinstance(x, jax.Array)):
        variables: object = getattr(own.get("scope"), "variables", dict)()
        attributes += [*own.values(), *jax.tree.leaves(variables)]
    return {id(x): x for x in (*leaves, *attributes) if isinstance(x, jax.core.Tracer)}


def _edit(container: _Container, old: dict[Any, Any]) -> _Edit:
    now = _entries(container)
    new = {
        key: _copy_containers(x) for key, x in now.items() if key not in old or old[key] is not x
    }
    return old.keys() - now.keys(), new


def _copy_containers(tree: object) -> object:
    """Returns the same leaves in new containers, since the arguments' own are about to be reset."""
    return jax.tree.map(lambda x: x, tree)


def _set_entries(container: _Container, entries: dict[Any, Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(entries)
    else:
        container.extend(entries.values())

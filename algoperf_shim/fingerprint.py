"""Digests a Python object by its code and its values, such as one from a notebook's cell.

A pickle would not do, since it holds line numbers, the names of temporary files and random ids.
"""

import dataclasses
import dis
import enum
import hashlib
import inspect
import linecache
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .imports import Imports, is_installed, is_ours

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, np.dtype)
# What Python, dataclasses and abc keep in a class, and what a workload keeps while it runs.
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__module__",
    "__doc__",
    "__firstlineno__",
    "__slotnames__",
    "__static_attributes__",
    "__annotations__",
    "__dataclass_params__",
    "__orig_bases__",
    "__parameters__",
    "__abstractmethods__",
    "_abc_impl",
    "__repr__",
    "_param_shapes",
    "_param_types",
    "_eval_iters",
    "metrics_logger",
}


class Fingerprint:
    """Follows an object through the user's functions and classes, as they are in memory.

    Attributes:
        imports: Our own files and the libraries that the object refers to.
        modules: The user's modules that it refers to.
        sources: The text of the files and cells that define its functions, by their names.
    """

    def __init__(self, value: object) -> None:
        self.imports = Imports()
        self.modules: set[types.ModuleType] = set()
        self.sources: dict[str, str] = {}
        self._hash = hashlib.sha256()
        self._open: list[object] = []  # The objects that are being visited, to find cycles.
        self._definitions: set[object] = set()
        self._visit(value)
        self.digest = self._hash.hexdigest()[:16]

    def _add(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode(errors="replace"))

    def _visit(self, value: Any) -> None:
        if isinstance(value, _PLAIN):
            self._add(value)
        elif any(value is other for other in self._open):
            self._add("cycle")
        else:
            self._open.append(value)
            for part in self._parts_of(value):
                self._visit(part)
            self._add(")")
            self._open.pop()

    def _parts_of(self, value: Any) -> Iterator[object]:
        """Adds what the value holds itself, and yields the objects that it refers to."""
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            self._add_array(value)
        elif isinstance(value, types.ModuleType):
            self._note_module(value.__name__)
            self._add(value.__name__)
        elif isinstance(value, types.FunctionType | type):
            yield value.__name__
            if value not in self._definitions:
                self._definitions.add(value)
                if isinstance(value, type):
                    yield from self._class_parts(value)
                else:
                    yield from self._function_parts(value)
        elif isinstance(value, types.CodeType):
            yield from _instructions(value)
        elif type(value) in (list, tuple):
            yield from value
        elif type(value) in (dict, types.MappingProxyType):
            yield from (item for item in value.items() if item[0] not in _BOOKKEEPING)
        elif isinstance(value, set | frozenset):
            yield from sorted(Fingerprint(item).digest for item in value)
        else:
            yield type(value)
            yield from _state_of(value)

    def _add_array(self, value: Any) -> None:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        self._add(array.dtype.name, array.shape)
        if array.dtype.hasobject:
            self._visit(array.tolist())
        else:
            self._hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _note_module(self, name: str) -> bool:
        """Records where something comes from, and returns whether that is the user's code."""
        module = sys.modules.get(name)
        top = name.partition(".")[0]
        file = getattr(module, "__file__", None)
        if module is None or name == "__main__":
            return True
        if top in sys.stdlib_module_names:
            return False
        if file is None or is_installed(Path(file).resolve()):
            self.imports.libraries.add(top)
            return False
        if is_ours(Path(file).resolve()):
            if not hasattr(module, "__path__"):  # Of a package, only the names in use count.
                self.imports.add_entry(Path(file))
            return False
        self.modules.add(module)
        return True

    def _class_parts(self, cls: type) -> Iterator[object]:
        if self._note_module(cls.__module__):
            yield cls.__bases__
            yield dict(sorted(vars(cls).items()))

    def _function_parts(self, function: types.FunctionType) -> Iterator[object]:
        """Yields a function's code and values. Of a library's, it yields only the closure."""
        code = function.__code__
        if self._note_module(function.__globals__.get("__name__", "")):
            if lines := linecache.getlines(code.co_filename, function.__globals__):
                self.sources[code.co_filename] = "".join(lines)
            yield from (code, function.__defaults__, function.__kwdefaults__)
            yield from self._globals_of(function)
        elif "<locals>" not in code.co_qualname:
            return
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue

    def _globals_of(self, function: types.FunctionType) -> Iterator[object]:
        steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]
        attributes = sorted({step.argval for step in steps if step.opcode in dis.hasname})
        for step in steps:
            if step.opname == "IMPORT_NAME" and step.argval:
                self.imports.add_module(step.argval)
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        waiting = [function.__globals__.get(name) for name in sorted(names)]
        seen = set()
        while waiting:
            yield (value := waiting.pop())
            if isinstance(value, types.ModuleType) and value not in seen:
                seen.add(value)
                if value in self.modules or value.__name__.startswith("submissions"):
                    waiting += [vars(value)[name] for name in attributes if name in vars(value)]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _instructions(code: types.CodeType) -> Iterator[object]:
    """Yields what the code does, without its line numbers and its docstring."""
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for step in dis.get_instructions(code):
        if step.opname != "NOP":
            yield step.opname
            yield step.argval


def _state_of(value: Any) -> Iterator[object]:
    """Yields what makes an instance what it is. A handle, such as a lock, has nothing."""
    if isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, dataclasses.Field):
        yield from (value.name, value.default, value.metadata)
    elif (inner := inspect.getattr_static(value, "__wrapped__", None)) is not None:
        # Such as a jitted function, or one with a derivative of its own.
        yield value.__wrapped__ if inspect.ismemberdescriptor(inner) else inner
        yield [x for x in getattr(value, "__dict__", {}).values() if inspect.isfunction(x)]
    elif dataclasses.is_dataclass(value):
        yield {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, Mapping):
        yield dict(value)
    elif not isinstance(value, Iterator):
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # Each library has its own error for what can't be pickled.
            yield getattr(value, "__dict__", None)
        else:
            parts = [reduced] if isinstance(reduced, str) else reduced[1:]
            yield from (list(part) if isinstance(part, Iterator) else part for part in parts)

"""Finds the names of whichever harness is calling: the official runner's, or a stand-in's."""

import sys
from types import ModuleType
from typing import Any

Workload = Any
Tree = Any


def spec_of(workload: Workload) -> ModuleType:
    """The module that defines the workload's base class, and with it the enums that it compares.

    A look-alike enum would fail the workload's `mode == TRAIN` and silently turn dropout off, and
    importing the official `spec` just to look would load PyTorch.
    """
    for base in reversed(type(workload).__mro__):
        module = sys.modules.get(base.__module__)
        if module is not None and hasattr(module, "ForwardPassMode"):
            return module
    raise TypeError(
        f"{type(workload).__name__} must subclass `Workload` from `algoperf.spec` or from "
        "`algoperf_shim.spec`: the module of its base class has to define ForwardPassMode."
    )

"""A plain Python function for each command. Every result has `to_frame()`, for a DataFrame.

A function raises `ShimError` where its command would stop with an error.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ..errors import ShimError

if TYPE_CHECKING:
    from ..runner.launch.launchers import Launch
    from .inspecting import catalogue, check, cost, explain, export, fetch
    from .judging import compare, report, score
    from .racing import race
    from .running import run, study
    from .searching import tune
    from .varying import ablate, sensitivity

# Each is imported on use, so that reading logs does not load JAX.
_HOMES = {
    "..runner.launch.launchers": ("Launch",),
    ".inspecting": ("catalogue", "check", "cost", "explain", "export", "fetch"),
    ".judging": ("compare", "report", "score"),
    ".racing": ("race",),
    ".running": ("run", "study"),
    ".searching": ("tune",),
    ".varying": ("ablate", "sensitivity"),
}
__all__ = [
    "Launch",
    "ShimError",
    "ablate",
    "catalogue",
    "check",
    "compare",
    "cost",
    "explain",
    "export",
    "fetch",
    "race",
    "report",
    "run",
    "score",
    "sensitivity",
    "study",
    "tune",
]


def __dir__() -> list[str]:
    return list(__all__)


def __getattr__(name: str) -> Any:
    for home in (home for home, names in _HOMES.items() if name in names):
        return getattr(importlib.import_module(home, __name__), name)
    raise AttributeError(f"algoperf_shim.api has no {name!r}. It has {', '.join(__all__)}.")

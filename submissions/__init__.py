"""JAX training algorithms for the MLCommons AlgoPerf runner, one module each."""

import pkgutil

from ._version import __version__

__all__ = ["__version__"]

# The leaderboard repository has a `submissions/` folder too, without an `__init__.py`.
# This keeps its entries importable beside ours.
__path__ = pkgutil.extend_path(__path__, __name__)

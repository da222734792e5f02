"""Small models that differ as real ones do, each with a tuned NAdamW and its target."""

import re
from types import ModuleType
from typing import Any

from ..suite import set_targets
from . import fine_tuned, held_out, scaled, seen


def _cases(module: ModuleType) -> dict[str, Any]:
    """Its public classes, each under its name in lower case, and with its targets."""
    own = (x for x in vars(module).values() if getattr(x, "__module__", None) == module.__name__)
    cases = {re.sub("(?<=.)([A-Z])", r"_\1", cls.__name__).lower(): cls for cls in own}
    return {name: set_targets(cls, name) for name, cls in cases.items() if name[0] != "_"}


_SEEN, _HELD_OUT, _FINE_TUNED, _SCALED = map(_cases, (seen, held_out, fine_tuned, scaled))
CASES = _SEEN | _HELD_OUT | _FINE_TUNED | _SCALED
_LONG = [name for name in _SEEN | _HELD_OUT if name.endswith("_long")]
GROUPS = {
    "zoo": [name for name in _SEEN | _HELD_OUT if name not in _LONG],
    "zoo_seen": [name for name in _SEEN if name not in _LONG],
    "zoo_held_out": [name for name in _HELD_OUT if name not in _LONG],
    "zoo_long": _LONG,
    "fine_tuned": list(_FINE_TUNED),
    "scaled": list(_SCALED),
}

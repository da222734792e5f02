"""Small models that differ as real ones do, each with a tuned NAdamW and its target."""

from ..suite import cases_of
from . import fine_tuned, held_out, scaled, seen

_SEEN, _HELD_OUT, _FINE_TUNED, _SCALED = map(cases_of, (seen, held_out, fine_tuned, scaled))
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

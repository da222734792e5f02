"""The nine official architectures made small, each with tuned rivals and a target.

They keep the official normalisation, initialisation, tied embeddings, losses and kinds of
augmentation.
"""

from ..suite import cases_of
from . import clicks_and_graphs, images, speech, text

CASES = cases_of(clicks_and_graphs, images, speech, text)
_HELD_OUT = ["small_conformer", "small_ogbg", "small_wmt"]  # Do not develop on these.
GROUPS = {
    "official_small": list(CASES),
    "official_nine": [name for name in CASES if not name.endswith(("_long", "_128", "_256"))],
    "official_small_seen": [name for name in CASES if name not in _HELD_OUT],
    "official_small_held_out": _HELD_OUT,
}

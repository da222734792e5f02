"""Finds a model's output layer among its parameters."""

import collections
import re
from collections.abc import Callable, Sequence

from .paths import Names
from .sites import Site

_HEAD = re.compile(
    r"(lm_?|output_|cls_|final_)?(head|logits|classifier)|logits?_?dense|readout|unembed\w*"
)
# Blocks use these names too, so they count only outside any.
_OUTPUT = re.compile(r"(w_|fc_|linear_)?out|output(_layer|_proj)?|final(_layer|_linear)?|fc")
_BLOCK = re.compile(r"mlp|ffn|feed_?forward|block|layer")
_NUMBERED = re.compile(r"(dense|linear|fc|layers?|lin|w|)_?(\d+)")


def output_layers(
    matrices: Sequence[Site], is_output: Callable[[str], bool] | None, masked: Sequence[Names]
) -> tuple[set[Site], str]:
    """Returns those of the matrices that lie in the output layer, and how that was found.

    `masked` names the parameters that another optimizer has. The output layer may be among them.
    """
    if is_output:
        for depth in range(max((len(site.names) for site in matrices), default=0)):
            named = [s for s in matrices if any(map(is_output, s.leaf.names[depth : depth + 1]))]
            # Deeper down, a name such as `Dense_0` may stand in every block.
            if named and (depth == 0 or len({s.names[: depth + 1] for s in named}) == 1):
                return set(named), "the workload"

    single = [site for site in matrices if not site.stacks and not site.in_attention]
    for pattern in (_HEAD, _OUTPUT):
        depths = {site: at for site in single if (at := _depth_of(pattern, site.names)) is not None}
        if depths:
            return {s for s, depth in depths.items() if depth == min(depths.values())}, "its name"
        if pattern is _HEAD and any(_depth_of(pattern, names) is not None for names in masked):
            return set(), ""
    return _last_numbered(matrices, masked), "a guess: the last layer"


def _depth_of(pattern: re.Pattern[str], names: Names) -> int | None:
    for depth, name in enumerate(names):
        if pattern.fullmatch(name):
            return depth
        if pattern is _OUTPUT and (_BLOCK.search(name) or name.isdigit()):
            break
    return None


def _last_numbered(matrices: Sequence[Site], masked: Sequence[Names]) -> set[Site]:
    """Layers are numbered in the order of their creation, and a list holds them in its order."""
    rows: dict[tuple[Names, str], dict[int, list[Site]]] = collections.defaultdict(dict)
    for names, own in [*((s.names, [s]) for s in matrices), *((names, []) for names in masked)]:
        for depth, name in enumerate(names):
            if match := _NUMBERED.fullmatch(name):
                rows[names[:depth], match[1]].setdefault(int(match[2]), []).extend(own)
                break

    has_attention = any(site.in_attention for site in matrices)
    root = min((parent for parent, _ in rows), key=len, default=())
    is_top = all(site.names[: len(root)] == root for site in matrices)
    lasts = {
        parent: row[max(row)]
        for (parent, stem), row in sorted(rows.items(), key=lambda item: item[0][1] == "dense")
        if len(parent) == len(root) and (len(row) > 1 or (stem == "dense" and is_top))
    }
    if len(lasts) > 1:
        lasts = {parent: last for parent, last in lasts.items() if "decoder" in "/".join(parent)}
    # In a transformer, a row of layers further down is a block's own.
    if len(lasts) != 1 or (has_attention and not is_top):
        return set()
    (last,) = lasts.values()
    return set(last) if len(last) == 1 and not (last[0].stacks or last[0].in_attention) else set()

"""Finds a model's output layers from its parameters alone, where no forward pass is at hand.

A head that is taken for a hidden matrix costs less than a hidden or input layer that is taken for a
head. So where the evidence is in doubt, there is no head.
"""

import collections
import re
from collections.abc import Callable, Sequence

from .parameter_info import WEIGHT, ParameterInfo, axes_of
from .paths import Names
from .role import IN, OUT, size_along

Heads = tuple[set[ParameterInfo], str]  # The output layers' matrices, and how they were found.
IsOutput = Callable[[str], bool] | None

_HEAD = re.compile(
    r"(lm_?|output_|cls_|final_)?(head|logits|classifier)|logits?_?dense|readout|unembed\w*"
)
# Blocks use these names too, so they count only outside any.
_OUTPUT = re.compile(r"(w_|fc_|linear_)?out|output(_layer|_proj)?|final(_layer|_linear)?|fc")
_BLOCK = re.compile(r"mlp|ffn|feed_?forward|block|layer")
# Haiku gives the first of its layers no number.
_NUMBERED = re.compile(r"(dense|linear|fc|layers?|lin|hidden|w|)_?(\d+|(?<=linear))")
_BY_CREATION = ("dense", "linear")  # Flax and haiku number these in the order of their creation.


def likely_heads(
    matrices: Sequence[ParameterInfo], masked: Sequence[Names], is_output: IsOutput
) -> Heads:
    """Returns those of the matrices that lie in an output layer: by name, by width or by number.

    `masked` names the parameters that another optimizer has. The output layer may be among them.
    """
    by_width = set() if any(WEIGHT.fullmatch(x[-1]) for x in masked) else _heads_by_width(matrices)
    named = named_heads(matrices, masked, is_output)
    # A workload's subclass with more layers may inherit a stale name, such as `Dense_1`.
    is_number = named and named[0] and all(_NUMBERED.fullmatch(s.layer) for s in named[0])
    if named and not (is_number and by_width and by_width.isdisjoint(named[0])):
        return named
    if by_width:
        return by_width, "a guess: no layer takes its width"
    last = last_numbered(matrices, masked, _NUMBERED)
    return {s for s in last if not _may_be_nested(s, matrices)}, "a guess: the last layer"


def named_heads(
    matrices: Sequence[ParameterInfo], masked: Sequence[Names], is_output: IsOutput
) -> Heads | None:
    """Returns the layer that the workload or its own name calls the output layer, if any."""
    if is_output:
        for depth in range(max((len(param.names) for param in matrices), default=0)):
            named = [s for s in matrices if any(map(is_output, s.leaf.names[depth : depth + 1]))]
            # Deeper down, a name such as `Dense_0` may stand in every block.
            if named and (depth == 0 or len({s.names[: depth + 1] for s in named}) == 1):
                return set(named), "the workload"

    single = [param for param in matrices if not param.stacks and not param.in_attention]
    for pattern in (_HEAD, _OUTPUT):
        depths = {
            param: at for param in single if (at := _depth_of(pattern, param.names)) is not None
        }
        if depths:
            return {s for s, depth in depths.items() if depth == min(depths.values())}, "its name"
        if pattern is _HEAD and any(_depth_of(pattern, names) is not None for names in masked):
            return set(), ""
    return None


def _depth_of(pattern: re.Pattern[str], names: Names) -> int | None:
    for depth, name in enumerate(names):
        if pattern.fullmatch(name):
            return depth
        if pattern is _OUTPUT and (_BLOCK.search(name) or name.isdigit()):
            break
    return None


def _heads_by_width(matrices: Sequence[ParameterInfo]) -> set[ParameterInfo]:
    """Returns the outermost dense layers that take another's width, and give one that none takes.

    An input layer is never among them. Attention and experts split and join their widths, so
    the widths count only in a model of dense layers and convolutions.
    """
    for param in matrices:
        if param.in_attention or param.stacks or (len(param.shape) > 2 and not param.has_window):
            return set()
    fan_in = {param: _width(param, IN) for param in matrices}
    fan_out = {param: _width(param, OUT) for param in matrices}
    dense = [param for param in matrices if len(param.shape) == 2]
    depth = min((len(param.names) for param in dense), default=0)
    # A convolution's fan-in counts its window too. Its channels are the axis beside its fan-out.
    taken = {s.shape[1 if s.transposed else -2] for s in matrices} | set(fan_in.values())
    ends = {
        param
        for param in dense
        if len(param.names) == depth and fan_out[param] not in taken
        if fan_in[param] in fan_out.values()
    }
    # A gated or fused layer widens, and the next layer takes only a part of its result.
    ends = {param for param in ends if fan_out[param] < fan_in[param] or len(ends) == 1}
    # Several heads read features of one width. Other ends are joined before a later layer.
    return ends if len({fan_in[param] for param in ends}) == 1 else set()


def _may_be_nested(last: ParameterInfo, matrices: Sequence[ParameterInfo]) -> bool:
    """Returns whether it could feed the layer numbered before it, as g does in `f(g(x))`."""
    if not (match := _NUMBERED.fullmatch(last.layer)):
        return False
    before = match[1], int(match[2] or 0) - 1
    for param in matrices:
        other = param.names[:-2] == last.names[:-2] and _NUMBERED.fullmatch(param.layer)
        if other and match[1] in _BY_CREATION and (other[1], int(other[2] or 0)) == before:
            return _width(param, IN) == _width(last, OUT)
    return False


def _width(param: ParameterInfo, side: str) -> int:
    return size_along(tuple(param.leaf.value.shape), axes_of(param, True), side)


def last_numbered(
    matrices: Sequence[ParameterInfo], masked: Sequence[Names], numbered: re.Pattern[str]
) -> set[ParameterInfo]:
    """Returns the last of the outermost layers whose names `numbered` splits into stem and number.

    Layers are numbered in the order of their creation, and a list holds them in its order.
    """
    rows: dict[tuple[Names, str], dict[int, list[ParameterInfo]]] = collections.defaultdict(dict)
    for names, own in [*((s.names, [s]) for s in matrices), *((names, []) for names in masked)]:
        for depth, name in enumerate(names):
            if match := numbered.fullmatch(name):
                rows[names[:depth], match[1]].setdefault(int(match[2] or 0), []).extend(own)
                break

    has_attention = any(param.in_attention for param in matrices)
    root = min((parent for parent, _ in rows), key=len, default=())
    is_top = all(param.names[: len(root)] == root for param in matrices)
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

"""Infers each parameter's layout: which axes stack layers, and which are fan-in and fan-out.

The evidence is the parameter's name, shape, module class and flax metadata, and its neighbours.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Sequence

from .paths import Leaf, Names, classes_from
from .role import IN, OUT, STACK, Shape

_SPLITS_INTO_HEADS = re.compile(r"(query|key|value|q|k|v|kv|qkv)(_proj)?")
_GAIN = re.compile(r"scale|gain|gamma|g")
_SHIFT = re.compile(r".*bias.*|b\d*|b_.*|.*_b|beta|offset")
_NORM = re.compile(r"norm|(^|_)(ln|bn|rms)(\d|_|$)")
WEIGHT = re.compile(r"kernel|weights?|embedding|w")
_LARGEST_WINDOW = 11  # A convolution's window is seldom larger.
_STACKED = re.compile(r"scan|vmap|stack|^(\w+_)?(layers|blocks)$")
_EXPERTS = re.compile(r"expert|moe")
_ATTENTION = re.compile(r"att(n|ention)")
_KEYS = re.compile(r"(key|k|kv|qkv)(_proj)?")  # Not `value`: an RL policy has such a layer too.
# What flax's metadata calls the axes that stack separate matrices, and the model's width.
_STACKING_AXIS = re.compile(r"(\w+_)?(layers?|blocks?|stack|scan|stages?|repeats?|exp|experts?)")
_WIDTH_AXIS = re.compile(r"embed\w*|d_model")


@dataclasses.dataclass(eq=False)
class ParameterInfo:
    """One parameter, and what is known of it so far."""

    leaf: Leaf
    hint: str  # The name of its type, if a runner has one for it.
    stacks: int = 0  # How many leading axes stack separate parameters.
    bias: Shape | None = None  # Of the same layer, without axes of size 1.
    in_attention: bool = False
    transposed: bool = False  # Whether the fan-out comes first.
    has_known_stacks: bool = False  # From metadata, or from a second axis that all share.
    is_stack_ambiguous: bool = False  # Whether either of its first two axes could be the stack.

    def __post_init__(self) -> None:
        self.names = split_names(self.leaf.names)
        self.name, self.layer = self.names[-1], "".join(self.names[-2:-1])
        self.equinox = classes_from("equinox", self.leaf.owner) - {"Module"}
        # The rules see the stacking axes first, wherever they are. `order` has their true places.
        self.shape: Shape = tuple(self.leaf.value.shape)
        self.order = list(range(len(self.shape)))
        named = [n for n, x in enumerate(self.leaf.axis_names) if _STACKING_AXIS.fullmatch(str(x))]
        # A mesh's axis may have such a name too, and split a plain matrix.
        if len(self.shape) - len(named) >= (2 if self.is_weight else 1):
            for axis in named:
                self.stack_along(axis)

    def stack_along(self, axis: int) -> None:
        """Marks an axis as one that stacks layers, and moves it to the front of `shape`."""
        self.order.insert(self.stacks, self.order.pop(self.order.index(axis)))
        self.shape = tuple(self.leaf.value.shape[place] for place in self.order)
        self.stacks, self.has_known_stacks = self.stacks + 1, True

    @property
    def layer_shape(self) -> Shape:
        """The shape without the stacking axes."""
        return self.shape[self.stacks :]

    @property
    def layer_axis_names(self) -> list[str]:
        """Flax's name for each axis of `layer_shape`, or an empty string."""
        names = self.leaf.axis_names or [""] * len(self.shape)
        return [str(names[place]) for place in self.order[self.stacks :]]

    @property
    def named_inputs(self) -> int | None:
        """The number of fan-in axes, if metadata shows the model's width at one end."""
        first, *_, last = (bool(_WIDTH_AXIS.fullmatch(name)) for name in self.layer_axis_names)
        return None if first == last else 1 if first else len(self.layer_shape) - 1

    @property
    def is_weight(self) -> bool:
        """Whether it has the usual name of a layer's weight matrix."""
        return bool(WEIGHT.fullmatch(self.name)) and not self.in_norm

    @property
    def has_window_first(self) -> bool:
        """Whether it is shaped like a convolution's kernel of (window..., in, out)."""
        return _is_window(self.layer_shape[:-2])

    @property
    def has_window_last(self) -> bool:
        """Whether it is shaped like a convolution's kernel of (out, in, window...)."""
        return self.name != "kernel" and _is_window(self.layer_shape[2:])

    @property
    def has_window(self) -> bool:
        """Whether its name, class or shape is a convolution's."""
        return self.is_convolution or self.has_window_first or self.has_window_last

    @property
    def is_bias(self) -> bool:
        """Whether its type or name is that of a bias."""
        if "BIAS" in self.hint or "bias" in self.name:
            return True
        # A short name may also be a factor's, as in a low-rank pair `a` and `b`.
        return bool(_SHIFT.fullmatch(self.name)) and sum(n > 1 for n in self.layer_shape) < 2

    @property
    def is_gain(self) -> bool:
        """Whether its name is that of a normalisation layer's scale."""
        return self.name == "scale" or (bool(_GAIN.fullmatch(self.name)) and self.in_norm)

    @property
    def in_norm(self) -> bool:
        """Whether it belongs to a normalisation layer."""
        by_class = any("Norm" in name for name in self.equinox)
        return by_class or "NORM" in self.hint or any(map(_NORM.search, self.names[-2:]))

    @property
    def is_convolution(self) -> bool:
        """Whether its name or class is a convolution's."""
        by_class = self.equinox & {"Conv", "ConvTranspose"}
        return bool(by_class) or any("conv" in name for name in self.names[-2:])

    @property
    def swaps_channels(self) -> bool:
        """Whether a convolution's bias fits only the axis that usually holds its input channels.

        A transposed convolution may store the kernel of the convolution that it transposes.
        """
        shape = self.layer_shape
        if not (self.bias and self.has_window and len(shape) > 2):
            return False
        outputs, inputs = shape[:2] if self.transposed else (shape[-1], shape[-2])
        return self.bias[self.stacks :] == (inputs,) and inputs != outputs

    @property
    def splits_into_heads(self) -> bool:
        """Whether it is an attention layer's query, key or value projection."""
        named = any(map(_SPLITS_INTO_HEADS.fullmatch, self.names[-2:]))
        return named or self.hint in ("ATTENTION_Q", "ATTENTION_K", "ATTENTION_V")

    @property
    def joins_heads(self) -> bool:
        """Whether it is an attention layer's output projection."""
        return self.hint == "ATTENTION_OUT" or self.layer == "out"


def split_names(names: Names) -> Names:
    """Returns the lower-cased names in a path. "block.conv.weight" holds three."""
    return tuple(re.findall(r"[\w-]+", "/".join(names).lower())) or ("",)


def _is_window(sides: Shape) -> bool:
    return len(sides) > 1 and len(set(sides)) == 1 and sides[0] <= _LARGEST_WINDOW


def describe_parameters(leaves: Sequence[Leaf], hints: Sequence[str]) -> list[ParameterInfo]:
    """Returns each leaf's info, with its bias, stacking axes and orientation filled in."""
    infos = [ParameterInfo(leaf, hint) for leaf, hint in zip(leaves, hints, strict=True)]
    _find_second_axis_stacks(infos, 0)
    shapes = {param.names: param.shape for param in infos}
    attentions = {param.names[:-2] for param in infos if _KEYS.fullmatch(param.layer)}
    for param in infos:
        bias = re.sub(r"^w(?=$|\d|_)|(?<=_)w$", "b", re.sub("kernel|weight", "bias", param.name))
        if bias != param.name and (shape := shapes.get((*param.names[:-1], bias))):
            param.bias = tuple(size for size in shape if size > 1) or (1,)
        named = any(map(_ATTENTION.search, param.names))
        param.in_attention = named or param.names[:-2] in attentions
    _find_stacks(infos, 0)

    # One layer whose bias fits only its first axis shows that all weights of that name
    # are stored as (out, in).
    transposed_names = {param.name for param in infos if _bias_fits_first_axis_only(param)}
    untransposed_names = {param.name for param in infos if _bias_fits_last_axis_only(param)}
    for param in infos:
        if param.equinox:
            param.transposed = "Embedding" not in param.equinox
        elif param.has_window_first != param.has_window_last and not param.splits_into_heads:
            param.transposed = param.has_window_last and (param.is_weight or param.is_convolution)
        elif param.name in transposed_names:
            param.transposed = not _bias_fits_last_axis_only(param)
        elif (
            "weight" in param.name.split("_") and param.name not in untransposed_names
        ):  # PyTorch's name.
            param.transposed = len(param.layer_shape) == 2 or param.is_convolution
    return infos


def axes_of(param: ParameterInfo, is_hidden: bool) -> str:
    """Returns "s", "i" or "o" for each axis of a parameter that is a matrix or a stack of them."""
    shape = param.layer_shape
    rank = len(shape)
    has_one_output_axis = not is_hidden and len(param.bias or ()) - param.stacks < 2
    if param.swaps_channels:
        window = IN * (rank - 2)
        return _in_true_order(param, IN + OUT + window if param.transposed else window + OUT + IN)
    if param.transposed:
        return _in_true_order(param, OUT + IN * (rank - 1))
    if is_hidden and param.named_inputs and not param.is_convolution:
        inputs = param.named_inputs
    elif has_one_output_axis or param.joins_heads or shape[:2] == (1, 1):
        inputs = rank - 1  # As in (heads, head size, model).
    elif param.splits_into_heads:
        inputs = 1  # (model, heads, head size)
    elif param.bias and (outputs := len(param.bias) - param.stacks) in range(1, rank):
        inputs = rank - outputs if shape[-outputs:] == param.bias[-outputs:] else rank - 1
    elif param.hint == "CONV_WEIGHT" or param.is_convolution or rank > 3:
        inputs = rank - 1  # (window..., in, out)
    else:  # The most nearly square matrix, which is right for each layout above.
        inputs = min(range(1, rank), key=lambda n: max(math.prod(shape[:n]), math.prod(shape[n:])))
    return _in_true_order(param, IN * inputs + OUT * (rank - inputs))


def _in_true_order(param: ParameterInfo, layer_axes: str) -> str:
    letters = dict(zip(param.order, STACK * param.stacks + layer_axes, strict=True))
    return "".join(letters[place] for place in range(len(letters)))


def _bias_fits_first_axis_only(param: ParameterInfo) -> bool:
    shape = param.layer_shape
    if param.has_window_first and not param.has_window_last:  # Its window may have the bias's size.
        return False
    return bool(param.bias and shape) and shape[0] == (param.bias or ())[-1] != shape[-1]


def _bias_fits_last_axis_only(param: ParameterInfo) -> bool:
    shape = param.layer_shape
    return bool(param.bias and shape) and shape[-1] == (param.bias or ())[-1] != shape[0]


def _find_second_axis_stacks(infos: Sequence[ParameterInfo], level: int) -> None:
    """Finds layers that are scanned along their second axis, as MaxText's are."""
    children = _children(infos, level)
    may_be = all(len(s.shape) > 1 + s.is_weight and not (s.stacks or s.equinox) for s in infos)
    if may_be and len({param.shape[1] for param in infos}) == 1:
        by_name = _is_named_a_stack(infos, level) and not any(map(str.isdigit, children))
        has_gain = any(param.is_gain and len(param.shape) == 2 for param in infos)
        if (has_gain and len(infos) > 1) or (
            by_name and not all(param.is_convolution for param in infos)
        ):
            if len({param.shape[0] for param in infos}) > 1:
                for param in infos:
                    param.stack_along(1)
            elif infos[0].shape[1] < infos[0].shape[0]:
                for param in infos:
                    param.is_stack_ambiguous = True
            return
    shares_first = len({param.shape[:1] for param in infos}) == 1
    if not (shares_first and _is_named_a_stack(infos, level)):  # Or else that one is the stack.
        for group in children.values():
            _find_second_axis_stacks(group, level + 1)


def _find_stacks(infos: Sequence[ParameterInfo], level: int) -> None:
    """Counts the stacking axes of the parameters below one node. A scan stacks all of them."""
    is_named_so = _is_named_a_stack(infos, level)
    while infos and _share_another_axis(infos, is_named_so):
        is_named_so = False
        for param in infos:
            param.stacks += 1
    for group in _children(infos, level).values():
        _find_stacks(group, level + 1)


def _share_another_axis(infos: Sequence[ParameterInfo], is_named_so: bool) -> bool:
    if len({param.layer_shape[:1] for param in infos}) > 1 or not infos[0].layer_shape:
        return False
    for param in infos:
        if _known_stacks(param) == param.stacks or (param.is_weight and len(param.layer_shape) < 3):
            return False
    if is_named_so and any(len(s.layer_shape) > 2 and not s.is_convolution for s in infos):
        return True
    return any(_likely_stacks(param) > param.stacks for param in infos)


def _known_stacks(param: ParameterInfo) -> int | None:
    """Returns the number of stacking axes, if the parameter's own layer settles it."""
    shape, bias = param.shape, param.bias
    if param.name == "weight" and param.equinox & {"Linear", "Embedding", "Conv", "ConvTranspose"}:
        return len(shape) - 2 - getattr(param.leaf.owner, "num_spatial_dims", 0)
    if param.layer_shape and _WIDTH_AXIS.fullmatch(param.layer_axis_names[0]):
        return param.stacks
    if bias and len(bias) < len(shape):  # A kernel and its bias begin with the same stacking axes.
        for count in range(len(bias)):
            if shape[:count] + shape[count - len(bias) :] == bias:
                return count
        if shape[: len(bias)] == bias:
            return len(bias) - 1
    if param.name == "kernel" and re.fullmatch(r"dense_\d+", param.layer):
        return len(shape) - 2
    return None


def _likely_stacks(param: ParameterInfo) -> int:
    rank = len(param.shape)
    if (known := _known_stacks(param)) is not None:
        return known
    if param.in_norm and not param.is_convolution and param.name != "kernel":
        return rank - 1
    if rank == 5 and (_is_window(param.shape[:3]) or _is_window(param.shape[2:])):
        return 0  # A convolution in three dimensions.
    if param.is_convolution or param.shape[:2] == (1, 1):
        return rank - 4
    if param.splits_into_heads or (param.in_attention and param.joins_heads):
        return rank - 3
    return rank - 2 if not param.in_attention and any(map(_EXPERTS.search, param.names)) else 0


def _children(infos: Sequence[ParameterInfo], level: int) -> dict[str, list[ParameterInfo]]:
    children = collections.defaultdict(list)
    for param in infos:
        if len(param.names) > level:
            children[param.names[level]].append(param)
    return children


def _is_named_a_stack(infos: Sequence[ParameterInfo], level: int) -> bool:
    is_known = any(param.has_known_stacks for param in infos)
    return level > 0 and bool(_STACKED.search(infos[0].names[level - 1])) and not is_known

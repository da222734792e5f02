"""What one parameter's name, shape, class and metadata say about it."""

import dataclasses
import re

from .paths import Leaf, Names, classes_from
from .role import Shape

_SPLITS_INTO_HEADS = re.compile(r"(query|key|value|q|k|v|kv|qkv)(_proj)?")
_GAIN = re.compile(r"scale|gain|gamma|g")
_SHIFT = re.compile(r".*bias.*|b\d*|b_.*|.*_b|beta|offset")
_NORM = re.compile(r"norm|(^|_)(ln|bn|rms)(\d|_|$)")
WEIGHT = re.compile(r"kernel|weights?|embedding|w")
_WINDOW = 11  # A convolution's window is seldom larger.
# What flax's metadata calls the axes that stack separate matrices, and the model's width.
_STACKING_AXIS = re.compile(r"(\w+_)?(layers?|blocks?|stack|scan|stages?|repeats?|exp|experts?)")
WIDTH_AXIS = re.compile(r"embed\w*|d_model")


@dataclasses.dataclass(eq=False)
class Site:
    """One parameter, and what is known of it so far."""

    leaf: Leaf
    hint: str  # The name of its type, if a runner has one for it.
    stacks: int = 0  # How many leading axes stack separate parameters.
    bias: Shape | None = None  # Of the same layer, without axes of size 1.
    in_attention: bool = False
    transposed: bool = False  # Whether the fan-out comes first.
    has_known_stacks: bool = False  # From metadata, or from a second axis that all share.
    in_doubt: bool = False  # Whether its second axis could be the stack as well as its first.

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
        self.order.insert(self.stacks, self.order.pop(self.order.index(axis)))
        self.shape = tuple(self.leaf.value.shape[place] for place in self.order)
        self.stacks, self.has_known_stacks = self.stacks + 1, True

    @property
    def own_shape(self) -> Shape:
        """The shape of each parameter in the stack."""
        return self.shape[self.stacks :]

    @property
    def own_axis_names(self) -> list[str]:
        names = self.leaf.axis_names or [""] * len(self.shape)
        return [str(names[place]) for place in self.order[self.stacks :]]

    @property
    def named_inputs(self) -> int | None:
        """The number of fan-in axes, if metadata shows the model's width at one end."""
        first, *_, last = (bool(WIDTH_AXIS.fullmatch(name)) for name in self.own_axis_names)
        return None if first == last else 1 if first else len(self.own_shape) - 1

    @property
    def is_weight(self) -> bool:
        return bool(WEIGHT.fullmatch(self.name)) and not self.in_norm

    @property
    def has_window_first(self) -> bool:
        return is_window(self.own_shape[:-2])

    @property
    def has_window_last(self) -> bool:
        return self.name != "kernel" and is_window(self.own_shape[2:])

    @property
    def has_window(self) -> bool:
        return self.is_convolution or self.has_window_first or self.has_window_last

    @property
    def is_shift(self) -> bool:
        if "BIAS" in self.hint or "bias" in self.name:
            return True
        # A short name may also be a factor's, as in a low-rank pair `a` and `b`.
        return bool(_SHIFT.fullmatch(self.name)) and sum(n > 1 for n in self.own_shape) < 2

    @property
    def is_gain(self) -> bool:
        return self.name == "scale" or (bool(_GAIN.fullmatch(self.name)) and self.in_norm)

    @property
    def in_norm(self) -> bool:
        by_class = any("Norm" in name for name in self.equinox)
        return by_class or "NORM" in self.hint or any(map(_NORM.search, self.names[-2:]))

    @property
    def is_convolution(self) -> bool:
        by_class = self.equinox & {"Conv", "ConvTranspose"}
        return bool(by_class) or any("conv" in name for name in self.names[-2:])

    @property
    def swaps_channels(self) -> bool:
        """Whether a convolution's bias fits only the axis that usually holds its input channels.

        A transposed convolution may store the kernel of the convolution that it transposes.
        """
        shape = self.own_shape
        if not (self.bias and self.has_window and len(shape) > 2):
            return False
        outputs, inputs = shape[:2] if self.transposed else (shape[-1], shape[-2])
        return self.bias[self.stacks :] == (inputs,) and inputs != outputs

    @property
    def splits_into_heads(self) -> bool:
        named = any(map(_SPLITS_INTO_HEADS.fullmatch, self.names[-2:]))
        return named or self.hint in ("ATTENTION_Q", "ATTENTION_K", "ATTENTION_V")

    @property
    def joins_heads(self) -> bool:
        return self.hint == "ATTENTION_OUT" or self.layer == "out"


def split_names(names: Names) -> Names:
    """A flat key, such as PyTorch's "block.conv.weight", holds several names."""
    return tuple(re.findall(r"[\w-]+", "/".join(names).lower())) or ("",)


def is_window(sides: Shape) -> bool:
    return len(sides) > 1 and len(set(sides)) == 1 and sides[0] <= _WINDOW

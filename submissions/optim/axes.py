"""Works out which axes of each parameter stack separate matrices, and which are in and out."""

import collections
import dataclasses
import math
import re
from collections.abc import Sequence

from .paths import Leaf, Names, classes_from
from .role import IN, OUT, STACK, Shape

_SPLITS_INTO_HEADS = re.compile(r"(query|key|value|q|k|v|kv|qkv)(_proj)?")
_ATTENTION = re.compile(r"att(n|ention)")
_GAIN = re.compile(r"scale|gain|gamma|g")
_SHIFT = re.compile(r".*bias.*|b\d*|b_.*|.*_b|beta|offset")
_NORM = re.compile(r"norm|(^|_)(ln|bn|rms)(\d|_|$)")
_WEIGHT = re.compile(r"kernel|weights?|embedding|w")
_STACKED = re.compile(r"scan|vmap|stack|^(\w+_)?(layers|blocks)$")
_EXPERTS = re.compile(r"expert|moe")


@dataclasses.dataclass(eq=False)
class Site:
    """One parameter, and what is known of it so far."""

    leaf: Leaf
    hint: str  # The name of its type, if a runner has one for it.
    stacks: int = 0  # How many leading axes stack separate parameters.
    bias: Shape | None = None  # Of the same layer, without axes of size 1.
    in_attention: bool = False
    transposed: bool = False  # Whether the fan-out comes first.

    def __post_init__(self) -> None:
        self.names: Names = tuple(name.lower() for name in self.leaf.names) or ("",)
        self.name, self.layer = self.names[-1], "".join(self.names[-2:-1])
        self.shape: Shape = tuple(self.leaf.value.shape)
        self.equinox = classes_from("equinox", self.leaf.owner) - {"Module"}

    @property
    def own_shape(self) -> Shape:
        """The shape of each parameter in the stack."""
        return self.shape[self.stacks :]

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
    def splits_into_heads(self) -> bool:
        named = any(map(_SPLITS_INTO_HEADS.fullmatch, self.names[-2:]))
        return named or self.hint in ("ATTENTION_Q", "ATTENTION_K", "ATTENTION_V")

    @property
    def joins_heads(self) -> bool:
        return self.hint == "ATTENTION_OUT" or self.layer == "out"


def survey(leaves: Sequence[Leaf], hints: Sequence[str]) -> list[Site]:
    """Returns a site for each leaf, with what its neighbours tell about it."""
    sites = [Site(leaf, hint) for leaf, hint in zip(leaves, hints, strict=True)]
    shapes = {site.names: site.shape for site in sites}
    attentions = {s.names[:-2] for s in sites if _SPLITS_INTO_HEADS.fullmatch(s.layer)}
    for site in sites:
        bias = re.sub(r"^w(?=$|\d|_)|(?<=_)w$", "b", re.sub("kernel|weight", "bias", site.name))
        if bias != site.name and (shape := shapes.get((*site.names[:-1], bias))):
            site.bias = tuple(size for size in shape if size > 1) or (1,)
        named = any(map(_ATTENTION.search, site.names))
        site.in_attention = named or site.names[:-2] in attentions
    _find_stacks(sites, 0)

    # One layer whose bias fits only its first axis shows the habit of all with that name.
    habits = {site.name for site in sites if _bias_fits_first_axis_only(site)}
    for site in sites:
        by_habit = site.name in habits and not _bias_fits_last_axis_only(site)
        site.transposed = "Embedding" not in site.equinox if site.equinox else by_habit
    return sites


def axes_of(site: Site, is_hidden: bool) -> str:
    """Returns a letter for each axis of a site whose own shape has two axes or more."""
    shape = site.own_shape
    rank = len(shape)
    if site.transposed:
        return STACK * site.stacks + OUT + IN * (rank - 1)
    if not is_hidden or site.joins_heads or shape[:2] == (1, 1):
        inputs = rank - 1  # As in (heads, head size, model).
    elif site.splits_into_heads:
        inputs = 1  # (model, heads, head size)
    elif site.bias and (outputs := len(site.bias) - site.stacks) in range(1, rank):
        inputs = rank - outputs if shape[-outputs:] == site.bias[-outputs:] else rank - 1
    elif site.hint == "CONV_WEIGHT" or site.is_convolution or rank > 3:
        inputs = rank - 1  # (window..., in, out)
    else:  # The squarest fold, which is right for each layout above.
        inputs = min(range(1, rank), key=lambda n: max(math.prod(shape[:n]), math.prod(shape[n:])))
    return STACK * site.stacks + IN * inputs + OUT * (rank - inputs)


def _bias_fits_first_axis_only(site: Site) -> bool:
    shape = site.own_shape
    return bool(site.bias and shape) and shape[0] == (site.bias or ())[-1] != shape[-1]


def _bias_fits_last_axis_only(site: Site) -> bool:
    shape = site.own_shape
    return bool(site.bias and shape) and shape[-1] == (site.bias or ())[-1] != shape[0]


def _known_stacks(site: Site) -> int | None:
    """Returns the number of stacking axes, if the parameter's own layer settles it."""
    shape, bias = site.shape, site.bias
    if site.name == "weight" and site.equinox & {"Linear", "Embedding", "Conv", "ConvTranspose"}:
        return len(shape) - 2 - getattr(site.leaf.owner, "num_spatial_dims", 0)
    if bias and len(bias) < len(shape):  # A kernel and its bias begin with the same stacking axes.
        for count in range(len(bias)):
            if shape[:count] + shape[count - len(bias) :] == bias:
                return count
        if shape[: len(bias)] == bias:
            return len(bias) - 1
    if site.name == "kernel" and re.fullmatch(r"dense_\d+", site.layer):
        return len(shape) - 2
    return None


def _likely_stacks(site: Site) -> int:
    rank = len(site.shape)
    if (known := _known_stacks(site)) is not None:
        return known
    if site.in_norm and not site.is_convolution and site.name != "kernel":
        return rank - 1
    if site.is_convolution or site.shape[:2] == (1, 1):
        return rank - 4
    if site.splits_into_heads or (site.in_attention and site.joins_heads):
        return rank - 3
    return rank - 2 if not site.in_attention and any(map(_EXPERTS.search, site.names)) else 0


def _find_stacks(sites: Sequence[Site], level: int) -> None:
    """`sites` are all those below one node. Scanning or mapping a module stacks all of them."""
    is_named_so = level > 0 and bool(_STACKED.search(sites[0].names[level - 1]))
    while sites and _share_another_axis(sites, is_named_so):
        is_named_so = False
        for site in sites:
            site.stacks += 1
    children = collections.defaultdict(list)
    for site in sites:
        if len(site.names) > level:
            children[site.names[level]].append(site)
    for group in children.values():
        _find_stacks(group, level + 1)


def _share_another_axis(sites: Sequence[Site], is_named_so: bool) -> bool:
    if len({site.own_shape[:1] for site in sites}) > 1 or not sites[0].own_shape:
        return False
    for site in sites:
        known, is_weight = _known_stacks(site), _WEIGHT.fullmatch(site.name) and not site.in_norm
        if known == site.stacks or (is_weight and len(site.own_shape) < 3):
            return False
    if is_named_so and any(len(s.own_shape) > 2 and not s.is_convolution for s in sites):
        return True
    return any(_likely_stacks(site) > site.stacks for site in sites)

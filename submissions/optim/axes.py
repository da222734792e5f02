"""Works out from each parameter's neighbours which of its axes are in, and which are out."""

import math
import re
from collections.abc import Sequence

from .paths import Leaf
from .role import IN, OUT, STACK
from .sites import Site
from .stacking import find_second_axes, find_stacks

_ATTENTION = re.compile(r"att(n|ention)")
_KEYS = re.compile(r"(key|k|kv|qkv)(_proj)?")  # A policy has a layer named `value` too.


def survey(leaves: Sequence[Leaf], hints: Sequence[str]) -> list[Site]:
    """Returns a site for each leaf, with what its neighbours tell about it."""
    sites = [Site(leaf, hint) for leaf, hint in zip(leaves, hints, strict=True)]
    find_second_axes(sites, 0)
    shapes = {site.names: site.shape for site in sites}
    attentions = {site.names[:-2] for site in sites if _KEYS.fullmatch(site.layer)}
    for site in sites:
        bias = re.sub(r"^w(?=$|\d|_)|(?<=_)w$", "b", re.sub("kernel|weight", "bias", site.name))
        if bias != site.name and (shape := shapes.get((*site.names[:-1], bias))):
            site.bias = tuple(size for size in shape if size > 1) or (1,)
        named = any(map(_ATTENTION.search, site.names))
        site.in_attention = named or site.names[:-2] in attentions
    find_stacks(sites, 0)

    # One layer whose bias fits only its first axis shows the habit of all with that name.
    habits = {site.name for site in sites if _bias_fits_first_axis_only(site)}
    others = {site.name for site in sites if _bias_fits_last_axis_only(site)}
    for site in sites:
        if site.equinox:
            site.transposed = "Embedding" not in site.equinox
        elif site.has_window_first != site.has_window_last and not site.splits_into_heads:
            site.transposed = site.has_window_last and (site.is_weight or site.is_convolution)
        elif site.name in habits:
            site.transposed = not _bias_fits_last_axis_only(site)
        elif "weight" in site.name.split("_") and site.name not in others:  # PyTorch's name.
            site.transposed = len(site.own_shape) == 2 or site.is_convolution
    return sites


def axes_of(site: Site, is_hidden: bool) -> str:
    """Returns a letter for each axis of a site whose own shape has two axes or more."""
    shape = site.own_shape
    rank = len(shape)
    has_one_output_axis = not is_hidden and len(site.bias or ()) - site.stacks < 2
    if site.swaps_channels:
        window = IN * (rank - 2)
        return _in_true_order(site, IN + OUT + window if site.transposed else window + OUT + IN)
    if site.transposed:
        return _in_true_order(site, OUT + IN * (rank - 1))
    if is_hidden and site.named_inputs and not site.is_convolution:
        inputs = site.named_inputs
    elif has_one_output_axis or site.joins_heads or shape[:2] == (1, 1):
        inputs = rank - 1  # As in (heads, head size, model).
    elif site.splits_into_heads:
        inputs = 1  # (model, heads, head size)
    elif site.bias and (outputs := len(site.bias) - site.stacks) in range(1, rank):
        inputs = rank - outputs if shape[-outputs:] == site.bias[-outputs:] else rank - 1
    elif site.hint == "CONV_WEIGHT" or site.is_convolution or rank > 3:
        inputs = rank - 1  # (window..., in, out)
    else:  # The squarest fold, which is right for each layout above.
        inputs = min(range(1, rank), key=lambda n: max(math.prod(shape[:n]), math.prod(shape[n:])))
    return _in_true_order(site, IN * inputs + OUT * (rank - inputs))


def _in_true_order(site: Site, own_axes: str) -> str:
    letters = dict(zip(site.order, STACK * site.stacks + own_axes, strict=True))
    return "".join(letters[place] for place in range(len(letters)))


def _bias_fits_first_axis_only(site: Site) -> bool:
    shape = site.own_shape
    if site.has_window_first and not site.has_window_last:  # Its window may have the bias's size.
        return False
    return bool(site.bias and shape) and shape[0] == (site.bias or ())[-1] != shape[-1]


def _bias_fits_last_axis_only(site: Site) -> bool:
    shape = site.own_shape
    return bool(site.bias and shape) and shape[-1] == (site.bias or ())[-1] != shape[0]

"""Finds the axes along which scanned layers and experts are stacked."""

import collections
import re
from collections.abc import Sequence

from .sites import WIDTH_AXIS, Site, is_window

_STACKED = re.compile(r"scan|vmap|stack|^(\w+_)?(layers|blocks)$")
_EXPERTS = re.compile(r"expert|moe")


def _known_stacks(site: Site) -> int | None:
    """Returns the number of stacking axes, if the parameter's own layer settles it."""
    shape, bias = site.shape, site.bias
    if site.name == "weight" and site.equinox & {"Linear", "Embedding", "Conv", "ConvTranspose"}:
        return len(shape) - 2 - getattr(site.leaf.owner, "num_spatial_dims", 0)
    if site.own_shape and WIDTH_AXIS.fullmatch(site.own_axis_names[0]):
        return site.stacks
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
    if rank == 5 and (is_window(site.shape[:3]) or is_window(site.shape[2:])):
        return 0  # A convolution in three dimensions.
    if site.is_convolution or site.shape[:2] == (1, 1):
        return rank - 4
    if site.splits_into_heads or (site.in_attention and site.joins_heads):
        return rank - 3
    return rank - 2 if not site.in_attention and any(map(_EXPERTS.search, site.names)) else 0


def _children(sites: Sequence[Site], level: int) -> dict[str, list[Site]]:
    children = collections.defaultdict(list)
    for site in sites:
        if len(site.names) > level:
            children[site.names[level]].append(site)
    return children


def _is_named_a_stack(sites: Sequence[Site], level: int) -> bool:
    is_known = any(site.has_known_stacks for site in sites)
    return level > 0 and bool(_STACKED.search(sites[0].names[level - 1])) and not is_known


def find_second_axes(sites: Sequence[Site], level: int) -> None:
    """Finds layers that are scanned along their second axis, as MaxText's are."""
    children = _children(sites, level)
    may_be = all(len(s.shape) > 1 + s.is_weight and not (s.stacks or s.equinox) for s in sites)
    if may_be and len({site.shape[1] for site in sites}) == 1:
        by_name = _is_named_a_stack(sites, level) and not any(map(str.isdigit, children))
        has_gain = any(site.is_gain and len(site.shape) == 2 for site in sites)
        if (has_gain and len(sites) > 1) or (
            by_name and not all(site.is_convolution for site in sites)
        ):
            if len({site.shape[0] for site in sites}) > 1:
                for site in sites:
                    site.stack_along(1)
            elif sites[0].shape[1] < sites[0].shape[0]:
                for site in sites:
                    site.in_doubt = True
            return
    shares_first = len({site.shape[:1] for site in sites}) == 1
    if not (shares_first and _is_named_a_stack(sites, level)):  # Or else that one is the stack.
        for group in children.values():
            find_second_axes(group, level + 1)


def find_stacks(sites: Sequence[Site], level: int) -> None:
    """`sites` are all those below one node. Scanning or mapping a module stacks all of them."""
    is_named_so = _is_named_a_stack(sites, level)
    while sites and _share_another_axis(sites, is_named_so):
        is_named_so = False
        for site in sites:
            site.stacks += 1
    for group in _children(sites, level).values():
        find_stacks(group, level + 1)


def _share_another_axis(sites: Sequence[Site], is_named_so: bool) -> bool:
    if len({site.own_shape[:1] for site in sites}) > 1 or not sites[0].own_shape:
        return False
    for site in sites:
        if _known_stacks(site) == site.stacks or (site.is_weight and len(site.own_shape) < 3):
            return False
    if is_named_so and any(len(s.own_shape) > 2 and not s.is_convolution for s in sites):
        return True
    return any(_likely_stacks(site) > site.stacks for site in sites)

"""Roles and state sizes on every leaf of the official models."""

import json
import math
import re

import jax
import pytest
from flax.traverse_util import flatten_dict

from submissions.core.features.roles import roles_of

from ..described import Described
from ..toy import Toy

# Read off the models' definitions. The first pattern that matches a path decides.
HEADS = {
    "criteo1tb": "Dense_7",
    "fastmri": "Conv_0",
    "imagenet_resnet": "Dense_0",
    "imagenet_vit": "head",
    "librispeech_conformer": "Dense_0",
    "librispeech_deepspeech": "Dense_0",
    "ogbg": "Dense_15",
    "mnist": "Dense_1",
}
EXPECTED = (
    (r"([nN]orm(_\w+)?|out_ln)/(scale|bias)$", "norm"),
    (r"/bias$", "bias"),
    (r"(attn_scale|QueryScaler_0/scale)$", "vector"),
    (r"embedding", "embedding"),
    (
        r"ConvolutionBlock_0/Conv_0/|^Subsample_0/Conv2dSubsampling_0/|^ConvBlock_0/Conv_0/",
        "depthwise",
    ),
    (r"kernel$", "hidden"),
)


@pytest.fixture(scope="module")
def official(test_files):
    facts = json.loads((test_files / "upstream/workloads.json").read_text())
    return {name: Described(entry) for name, entry in facts.items()}


def test_every_official_leaf_has_the_right_role_and_matrix_shape(official):
    for name, workload in official.items():
        shapes = flatten_dict(workload.params, sep="/")
        for path, role in flatten_dict(roles_of(workload, workload.params), sep="/").items():
            kind = next(kind for pattern, kind in EXPECTED if re.search(pattern, path))
            shape, fold = shapes[path].shape, None
            if path == f"{HEADS.get(name)}/kernel":
                kind = "head"
            elif kind == "hidden":
                fan_out = (
                    math.prod(shape[1:]) if re.search("/(query|key|value)/", path) else shape[-1]
                )
                fold = (math.prod(shape) // fan_out, fan_out)
            assert (role.kind, role.fold) == (kind, fold), (name, path)


def test_a_model_without_types_or_known_names():
    shapes = {
        "mix": (64, 4, 16),
        "unmix": (4, 16, 64),
        "conv": (5, 32, 48),
        "table": (10**6, 8),
        "gate": (64, 1),
    }
    params = {name: {"w": jax.ShapeDtypeStruct(shape, "f")} for name, shape in shapes.items()}
    roles = {name: (x["w"].kind, x["w"].fold) for name, x in roles_of(Toy(), params).items()}
    assert roles == {
        "mix": ("hidden", (64, 64)),
        "unmix": ("hidden", (64, 64)),
        "conv": ("hidden", (160, 48)),
        "table": ("embedding", None),
        "gate": ("vector", None),
    }


def test_explain_shows_role_optimizer_and_state(shim):
    printed = shim("explain", "--submission_path=shampoo")
    # Two moments of 64 × 128, and a factor and a root for each side: 57,344 floats.
    assert re.search(r"Dense_0/kernel +64 × 128 +hidden +64 × 128 +shampoo +229.4 kB", printed)
    assert re.search(r"Dense_2/kernel +128 × 10 +head +- +graft +10.2 kB", printed)

"""The global batch size for each workload: the one place where the rules allow its name."""

from collections.abc import Mapping

_BASE = {
    # The official workloads, at the sizes that their step hints assume.
    "criteo1tb": 262_144,
    "fastmri": 32,
    "finewebedu_lm": 64,
    "imagenet_resnet": 1024,
    "imagenet_vit": 1024,
    "librispeech_conformer": 256,
    "librispeech_deepspeech": 256,
    "ogbg": 512,
    "wmt": 128,
    # The official runner's development workloads.
    "cifar": 128,
    "mnist": 16,
    # The shim's.
    "adult": 64,
    "cmudict": 64,
    "digits": 64,
    "fashion": 64,
    "fsdd": 32,
    "mri": 8,
    "shakespeare": 32,
    "tox21": 64,
}
# These variants need more memory for each example than their base does.
_VARIANTS = {"imagenet_resnet_gelu": 512, "imagenet_resnet_silu": 512}


def batch_size(workload_name: str, overrides: Mapping[str, int]) -> int:
    """A variant, named `BASE_something`, gets its base's size unless it has its own."""
    sizes = {**_BASE, **_VARIANTS, **overrides}
    if matches := [name for name in sizes if f"{workload_name}_".startswith(f"{name}_")]:
        return sizes[max(matches, key=len)]
    raise ValueError(
        f"No batch size for workload {workload_name!r}. Known workloads: {', '.join(_BASE)}."
    )

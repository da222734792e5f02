"""The validation target of each workload that a log may name."""

import dataclasses
import json
import math
import re
from pathlib import Path

from ..files import JsonObject

# Written by `python -m benchmarks.targets`.
SUITE_FILE = Path(__file__).resolve().parents[1] / "workloads" / "targets.json"

_LOWER_IS_BETTER = (
    "loss",
    "ppl",
    "wer",
    "error",
    "ctc_loss",
    "l1_loss",
    "error_rate",
    "mse",
    "mae",
)
_FRACTIONS = ("accuracy", "ssim", "mean_average_precision")
_HIGHER_IS_BETTER = (*_FRACTIONS, "bleu")


@dataclasses.dataclass(frozen=True)
class Target:
    """A target is the value that a workload's validation metric must reach."""

    metric: str
    value: float
    higher_is_better: bool

    @property
    def column(self) -> str:
        """Returns the metric's column in the logs."""
        return f"validation/{self.metric}"

    @property
    def is_set(self) -> bool:
        """Returns whether there is a target. A workload without one records an infinite value."""
        return math.isfinite(self.value)

    @property
    def origin(self) -> float:
        """Returns the value from which `shortfall` measures: the target, or 0 without one."""
        return self.value if self.is_set else 0.0

    def shortfall(self, value: float) -> float:
        """Returns how far a value is on the worse side of `origin`."""
        return self.origin - value if self.higher_is_better else value - self.origin

    def value_at(self, shortfall: float) -> float:
        """Returns the value that has this shortfall."""
        return self.origin - shortfall if self.higher_is_better else self.origin + shortfall

    def is_too_good(self, value: float) -> bool:
        """Returns whether a value is better than any model can be, as an accuracy above 1 is."""
        if self.metric in _FRACTIONS and self.higher_is_better and self.value <= 1:
            return value > 1.001
        return value == (math.inf if self.higher_is_better else -math.inf)

    def is_met_by(self, value: float) -> bool:
        """Returns whether a value is plausible and meets the target."""
        beats = value >= self.value if self.higher_is_better else value <= self.value
        return beats and not self.is_too_good(value)


# The scored workloads of AlgoPerf v1.0. Version 0.6 had the same targets, without finewebedu_lm.
OFFICIAL = {
    "criteo1tb": Target("loss", 0.123735, False),
    "fastmri": Target("ssim", 0.723653, True),
    "finewebedu_lm": Target("ppl", 22.2995, False),
    "imagenet_resnet": Target("accuracy", 0.77431, True),
    "imagenet_vit": Target("accuracy", 0.77309, True),
    "librispeech_conformer": Target("wer", 0.085884, False),
    "librispeech_deepspeech": Target("wer", 0.119936, False),
    "ogbg": Target("mean_average_precision", 0.28098, True),
    "wmt": Target("bleu", 30.8491, True),
}
# Their seconds under external tuning. No earlier version allowed fewer.
OFFICIAL_BUDGETS = {
    "criteo1tb": 13_372,
    "fastmri": 4_117,
    "finewebedu_lm": 47_950,
    "imagenet_resnet": 74_877,
    "imagenet_vit": 96_438,
    "librispeech_conformer": 65_520,
    "librispeech_deepspeech": 55_423,
    "ogbg": 16_954,
    "wmt": 24_171,
}


# The variants that v0.5 held out, each with its base workload.
HELD_OUT = {
    "criteo1tb_embed_init": "criteo1tb",
    "fastmri_tanh": "fastmri",
    "imagenet_resnet_large_bn_init": "imagenet_resnet",
    "librispeech_conformer_layernorm": "librispeech_conformer",
    "ogbg_model_size": "ogbg",
    "wmt_glu_tanh": "wmt",
}
_VARIANT = re.compile(
    rf"({'|'.join(OFFICIAL)})_(layernorm|resnet|embed_init|model_size|tanh|silu|gelu|large_bn_init"
    "|glu|post_ln|map|attention_temperature|no_resnet|norm_and_spec_aug|attention_temp|glu_tanh)"
)


def base_of(workload: str) -> str | None:
    """Returns the official workload that this is a variant of, if it is one."""
    return match[1] if (match := _VARIANT.fullmatch(workload)) else None


def known_targets() -> dict[str, Target]:
    """Returns the targets of the official and the built-in workloads, by name."""
    suite = {
        name: Target(entry["metric"], entry["validation_target"], entry["higher_is_better"])
        for name, entry in json.loads(SUITE_FILE.read_text()).items()
    }
    return {**OFFICIAL, **suite, "mnist": Target("accuracy", 0.97, True)}


def target_from(meta_data: JsonObject) -> Target | None:
    """Returns the target that a trial's `meta_data_0.json` records, if it records one.

    The official runner does not record the direction, which then follows from the metric's name.
    """
    metric = meta_data.get("workload.target_metric_name")
    value = meta_data.get("workload.validation_target_value")
    by_name = True if metric in _HIGHER_IS_BETTER else False if metric in _LOWER_IS_BETTER else None
    higher = meta_data.get("workload.higher_is_better", by_name)
    if isinstance(metric, str) and isinstance(value, (int, float)) and isinstance(higher, bool):
        return Target(metric, value, higher)
    return None

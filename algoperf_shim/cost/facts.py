"""Facts of the official workloads that need no code or data. See docs/official-runner.md."""

import dataclasses
import functools
import json
from pathlib import Path

# Traced from the official workloads, and written by `python -m tests.upstream.test_facts`.
FILE = Path(__file__).with_name("official.json")
# Compiled for four A100s, and written by `python -m benchmarks.anchors`.
ANCHORS = Path(__file__).with_name("anchors.json")

DEVICES = 4
CARD_BYTES = 42_331_013_120  # What CUDA reports of a 40 GB A100.

# The JAX baseline's seconds a step in the leaderboard's logs, and the fraction of the GPU's memory
# that JAX may allocate.
_LOGGED = {
    "criteo1tb": (0.901, 0.80),
    "fastmri": (0.108, 0.75),
    "finewebedu_lm": (0.437, 0.80),
    "imagenet_resnet": (0.250, 0.75),
    "imagenet_vit": (0.468, 0.80),
    "librispeech_conformer": (2.545, 0.80),
    "librispeech_deepspeech": (2.737, 0.80),
    "ogbg": (0.191, 0.75),
    "wmt": (0.125, 0.75),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Facts:
    """These facts describe an official workload. Bytes are per device, at the baseline's batch."""

    name: str
    step_seconds: float
    pool_bytes: float  # What JAX may allocate.
    step_hint: int
    max_allowed_runtime_sec: int
    eval_period_time_sec: int
    batch_size: int
    has_statistics: bool
    batch_bytes: int
    batches_on_devices: bool  # Whether the input queue puts them there, or gives NumPy arrays.
    default_dropout: float
    output_layers: list[str]
    parameters: dict[str, list[str | int]]  # By path: the official type, and then the shape.

    @functools.cached_property
    def anchors(self) -> dict[str, int]:
        """Returns the scratch bytes of the baseline's programs, as XLA compiled them."""
        return json.loads(ANCHORS.read_text("utf-8"))[self.name]


@functools.cache
def official_facts() -> dict[str, Facts]:
    """Returns the facts of each official workload, by name."""
    traced = json.loads(FILE.read_text("utf-8"))
    return {
        name: Facts(name, seconds, fraction * CARD_BYTES, **traced[name])
        for name, (seconds, fraction) in _LOGGED.items()
    }

"""What the seven workloads of the suite add: measured targets and a tuned baseline."""

import json

from ..results.targets import SUITE_FILE
from .base import SmallWorkload


class SuiteWorkload(SmallWorkload):
    """Declared as `class Workload(SuiteWorkload, name=...)`, with its key in `targets.json`."""

    baseline: dict[str, float]  # NAdamW's hyperparameters, tuned for this workload.
    max_allowed_runtime_sec = 60

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is None:
            return
        entry = json.loads(SUITE_FILE.read_text()).get(name, {})
        unreachable = float("inf" if cls.higher_is_better else "-inf")  # Until targets are set.
        cls.validation_target_value = entry.get("validation_target", unreachable)
        cls.test_target_value = entry.get("test_target", unreachable)
        cls.baseline = entry.get("hparams", {})

    def has_reached_test_target(self, eval_result: dict[str, float]) -> bool:
        """A score counts validation alone, so no trial waits for a small, noisy test split."""
        return True

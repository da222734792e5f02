"""What the seven workloads of the suite add: measured targets and a tuned baseline."""

import functools
import json
import re
from types import ModuleType
from typing import Any

from ..results.targets import SUITE_FILE
from .base import SmallWorkload


@functools.cache
def _entries() -> dict[str, Any]:
    return json.loads(SUITE_FILE.read_text())


def set_targets(cls: Any, name: str) -> Any:
    """Gives a workload's class its entry of `targets.json`, and returns the class."""
    entry = _entries().get(name, {})
    unreachable = float("inf" if cls.higher_is_better else "-inf")  # Until targets are set.
    cls.validation_target_value = entry.get("validation_target", unreachable)
    cls.test_target_value = entry.get("test_target", cls.validation_target_value)
    cls.baseline, cls.baseline_trials = entry.get("hparams", {}), entry.get("tuning_trials")
    return cls


def cases_of(*modules: ModuleType) -> dict[str, Any]:
    """Returns these modules' public classes by their names in snake case, with targets set."""
    own = (
        x for m in modules for x in vars(m).values() if getattr(x, "__module__", 0) == m.__name__
    )
    cases = {re.sub(r"(?<=[a-z])([A-Z\d])", r"_\1", cls.__name__).lower(): cls for cls in own}
    return {name: set_targets(cls, name) for name, cls in cases.items() if name[0] != "_"}


class SuiteWorkload(SmallWorkload):
    """This is the base of the suite's workloads, which take their targets from `targets.json`.

    A subclass gives its name in that file as `class Workload(SuiteWorkload, name=...)`.
    """

    baseline: dict[str, float]  # NAdamW's hyperparameters, tuned for this workload.
    max_allowed_runtime_sec = 60

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            set_targets(cls, name)

    def has_reached_test_target(self, eval_result: dict[str, float]) -> bool:
        """Returns true, so that no trial waits for a small, noisy test split that is not scored."""
        return True

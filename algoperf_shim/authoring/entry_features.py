"""Works out which of the plugin's optional modules an exported entry has to carry."""

import ast
from collections.abc import Iterable, Sequence
from typing import Any

from submissions.core import Submission
from submissions.core.hyperparameters import read_settings
from submissions.core.optional import modules_for
from submissions.core.settings import resolve_settings

from ..cost.facts import official_facts
from ..cost.stand_in import StandIn
from ..runner.plan.loading import PLUGIN
from ..runner.plan.search_space import Configuration
from .bundle import Bundle
from .check.interface import TRIALS

_READ_ROLES = {"roles", "by_role", "spread"}  # The attributes of `Context` and of `RunInfo`.
# What a feature imports only later, when a trial comes to need it.
_ALONG_WITH = {
    "roles": ["core.features.output_layers", "core.features.matrix_work", "optim.matrices"],
    "diagnostics": ["core.features.faults"],
}


def optional_modules(
    bundle: Bundle, submission: Submission[Any] | None, configurations: Sequence[Configuration]
) -> list[str]:
    """Returns the dotted names of the modules that trials with these hyperparameters import."""
    if submission is not None:
        features = _features_of(submission, configurations)
        # An algorithm's code may read the roles on one workload and not on another.
        own_code = (text for path, text in bundle.files.items() if not _is_shared_code(path))
        features |= {"roles"} if _attributes_in(own_code) & _READ_ROLES else set()
    elif "core/step.py" in bundle.files:  # It drives the shared step itself, with unknown settings.
        features = {path.stem for path in (PLUGIN / "core" / "features").glob("[a-z]*")}
    else:
        features = set()
    along = (module for name in features for module in _ALONG_WITH.get(name, ()))
    return sorted({*(f"core.features.{name}" for name in features), *along})


def _features_of(submission: Submission[Any], configurations: Sequence[Configuration]) -> set[str]:
    settings = [
        read_settings(submission.settings, configuration) for configuration in configurations
    ]
    for workload in map(StandIn, official_facts().values()):  # `resolve` may turn a feature on.
        for configuration in configurations[:TRIALS]:
            # The paths in `roles` belong to one model, which need not be this one.
            values = {key: value for key, value in configuration.items() if key != "roles"}
            settings.append(
                resolve_settings(submission.settings, values, workload, workload.shapes)
            )
    features = {name for one in settings for name in modules_for(one, submission)}
    # Only that feature reads another spelling of float32, such as "fp32".
    is_spelled = any(
        configuration.get("precision", "float32") != "float32" for configuration in configurations
    )
    return features | ({"mixed_precision"} if is_spelled else set())


def _is_shared_code(path: str) -> bool:
    return path.startswith(("core/", "optim/")) and not path.startswith("core/features/")


def _attributes_in(sources: Iterable[str]) -> set[str]:
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute)}

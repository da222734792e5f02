"""The official runner and workloads. Importing this skips the test file if they are missing."""

import copy
from importlib import import_module

import pytest

from algoperf_shim.cost.official_models import abstract_batch, abstract_model, workload_class

__all__ = ["REGISTRY", "SCORED", "abstract_batch", "abstract_model", "runner", "workload_class"]

workloads = pytest.importorskip(
    "algoperf.workloads.workloads", reason="the official runner is not installed"
)
runner = import_module("submission_runner")
runner.FLAGS(["test", "--framework=jax"])
REGISTRY = copy.deepcopy(workloads.WORKLOADS)  # The runner's `main` edits the original.
SCORED = workloads.BASE_WORKLOADS
workload_class("mnist")  # It copies the registry too, before the runner edits it.

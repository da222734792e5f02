"""The official runner and workloads. Importing this skips the test file if they are missing."""

import copy
import functools
from importlib import import_module

import jax
import numpy as np
import pytest

workloads = pytest.importorskip(
    "algoperf.workloads.workloads", reason="the official runner is not installed"
)
runner = import_module("submission_runner")
runner.FLAGS(["test", "--framework=jax"])
REGISTRY = copy.deepcopy(workloads.WORKLOADS)  # The runner's `main` edits the original.
SCORED = workloads.BASE_WORKLOADS


def workload_class(name):
    entry = REGISTRY[name]
    module = import_module(
        f"algoperf.workloads.{entry['workload_path'].replace('/', '.')}_jax.workload"
    )
    return getattr(module, entry["workload_class_name"])


@functools.cache
def abstract_model(name):
    """The workload, and the shapes of its parameters and state. Nothing is allocated."""
    workload = workload_class(name)()
    return workload, *jax.eval_shape(workload.init_model_fn, jax.random.PRNGKey(0))


def abstract_batch(name, size):
    def f32(*shape, rows=size):
        return jax.ShapeDtypeStruct((rows, *shape), np.float32)

    def i32(*shape, rows=size):
        return jax.ShapeDtypeStruct((rows, *shape), np.int32)

    base = workloads.get_base_workload_name(name)
    if base == "ogbg":
        nodes, edges = 52 * size, 112 * size
        graph = import_module("jraph").GraphsTuple(
            f32(9, rows=nodes),
            f32(3, rows=edges),
            i32(rows=edges),
            i32(rows=edges),
            f32(128),
            i32(),
            i32(),
        )
        return {"inputs": graph, "targets": f32(128), "weights": f32(128)}
    if base == "wmt":
        sides, kinds = ("inputs", "targets"), ("", "_position", "_segmentation")
        return {"weights": i32(256), **{side + kind: i32(256) for side in sides for kind in kinds}}
    if base.startswith("librispeech"):
        return {"inputs": (f32(320_000), f32(320_000)), "targets": (f32(256), f32(256))}
    return {
        "criteo1tb": {"inputs": f32(39), "targets": f32()},
        "fastmri": {"inputs": f32(320, 320), "targets": f32(320, 320)},
        "imagenet_resnet": {"inputs": f32(224, 224, 3), "targets": i32()},
        "imagenet_vit": {"inputs": f32(224, 224, 3), "targets": f32(1000)},
        "finewebedu_lm": {"inputs": i32(1024), "targets": i32(1024), "weights": f32(1024)},
    }[base]

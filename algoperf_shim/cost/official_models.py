"""The official workloads, from an importable `algoperf`, with shapes in place of their arrays."""

import functools
from importlib import import_module
from typing import Any

import jax
import numpy as np

from submissions.core.workload import Batch, ModelState, Params


def workload_class(name: str) -> Any:
    """Returns the official JAX class of a workload."""
    entry = _registry()[name]
    path = entry["workload_path"].replace("/", ".")
    module = import_module(f"algoperf.workloads.{path}_jax.workload")
    return getattr(module, entry["workload_class_name"])


@functools.cache
def _registry() -> dict[str, dict[str, str]]:
    """Returns a copy of the official registry, since the official `main` edits the original."""
    entries = import_module("algoperf.workloads.workloads").WORKLOADS
    return {name: dict(entry) for name, entry in entries.items()}


@functools.cache
def abstract_model(name: str) -> tuple[Any, Params, ModelState]:
    """Returns a workload with the shapes of its parameters and state, and allocates nothing."""
    workload = workload_class(name)()
    return workload, *jax.eval_shape(workload.init_model_fn, jax.random.PRNGKey(0))


def abstract_batch(name: str, size: int) -> Batch:
    """Returns the shapes and dtypes of an official workload's batch."""

    def f32(*shape: int, rows: int = size) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *shape), np.float32)

    def i32(*shape: int, rows: int = size) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *shape), np.int32)

    base = import_module("algoperf.workloads.workloads").get_base_workload_name(name)
    if base == "ogbg":
        nodes, edges = 52 * size, 112 * size
        features = (f32(9, rows=nodes), f32(3, rows=edges))
        ends = [i32(rows=edges)] * 2
        graph = import_module("jraph").GraphsTuple(*features, *ends, f32(128), i32(), i32())
        return {"inputs": graph, "targets": f32(128), "weights": f32(128)}
    if base == "wmt":
        sides = ("inputs", "targets")
        kinds = ("", "_position", "_segmentation")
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

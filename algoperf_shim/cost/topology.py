"""Lets XLA's GPU compiler compile for four A100s, on a machine that need have no GPU."""

import functools
import importlib.metadata
import os
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from submissions.sharding.mesh import BATCH_AXIS

from .facts import CARD_BYTES, DEVICES

JAX_VERSION = "0.7.0"  # The official runner's. The compiler's plugin has to match it.
_WHEELS = ("jax-cuda12-pjrt", "nvidia-cuda-nvcc-cu12")
_DEVICE = {
    "core_count": 108,
    "fpus_per_core": 64,
    "clock_rate_ghz": 1.41,
    "device_memory_size": CARD_BYTES,
    "memory_bandwidth": 1_555_200_000_000,
    "l2_cache_size": 40 * 2**20,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 163 * 2**10,
    "shared_memory_per_core": 164 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 8 }",
}
# cuSOLVER's routines can't be compiled without a device.
_SOLVERS = ("cholesky", "eigh", "qr", "svd", "lu")


def missing(needs_models: bool = True) -> str | None:
    """Returns what is missing to compile here and how to get it, or `None` if nothing is."""
    if sys.platform != "linux":
        return f"XLA's GPU compiler has wheels for Linux only, and this is {sys.platform}."
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    versions = {installed.get(name) for name in ("jax", _WHEELS[0])}
    if versions != {JAX_VERSION} or _WHEELS[1] not in installed:
        return (
            f"XLA's GPU compiler for jax {JAX_VERSION} is not installed. It is the extra a100: in "
            "the project's folder, run `pip install '.[a100]'`."
        )
    # Loading a user's file puts the shim's stand-in for `algoperf` into `sys.modules`, where
    # `importlib.util.find_spec` looks first. The finders see only what is installed.
    if needs_models and not any(finder.find_spec("algoperf", None) for finder in sys.meta_path):
        return (
            "The official models are missing, since `algoperf` can't be imported. In a checkout of "
            "mlcommons/algorithmic-efficiency v1.0, run "
            "`pip install '.[jax_cpu,pytorch_cpu,full]'`."
        )
    return None


def environment() -> dict[str, str]:
    """Returns the environment variables for a new process that will call `mesh`."""
    flags = (
        "--xla_gpu_enable_triton_gemm=false "  # As the official runner has it.
        f"--xla_gpu_cuda_data_dir={_file_of(_WHEELS[1], 'nvidia/cuda_nvcc')}"
    )
    own = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES), "XLA_FLAGS": flags}
    return {**os.environ, **own, "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}


@functools.cache
def mesh() -> jax.sharding.Mesh:
    """Loads XLA's GPU compiler, and returns a mesh of four A100s that exist only for it."""
    from jax._src import xla_bridge
    from jax.experimental import topologies

    jax.devices()  # The plugin comes after the backends have started, so that it starts none.
    if not vars(xla_bridge)["xla_client"].pjrt_plugin_loaded("cuda"):
        library = _file_of(_WHEELS[0], "jax_plugins/xla_cuda12/xla_cuda_plugin.so")
        xla_bridge.register_plugin("cuda", priority=0, library_path=str(library))
    for name in _SOLVERS:
        mlir.register_lowering(getattr(jax.lax.linalg, f"{name}_p"), _stand_in, platform="cuda")
    device = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = (
        f'gpu_device_info {{ {device} }} platform_name: "CUDA" '
        'dnn_version_info { major: 9 minor: 8 } device_description_str: "NVIDIA A100-SXM4-40GB"'
    )
    found = topologies.get_topology_desc(
        "", "cuda", target_config=target, topology=f"1x1x{DEVICES}"
    )
    return jax.sharding.Mesh(np.array(found.devices), (BATCH_AXIS,))


def _file_of(wheel: str, path: str) -> Path:
    return Path(str(importlib.metadata.distribution(wheel).locate_file(path)))


def _stand_in(context: Any, *operands: Any, **_: object) -> Any:
    """Lowers a cuSOLVER routine to a triangular solve whose results have the same shapes."""

    def solve(matrices: jax.Array, *_: jax.Array) -> list[jax.Array]:
        side = matrices.shape[-2]
        square = matrices[..., :side] if matrices.shape[-1] >= side else matrices @ matrices.mT
        solved = jax.lax.linalg.triangular_solve(square, matrices, left_side=True).ravel()
        return [jnp.resize(solved, x.shape).astype(x.dtype) for x in context.avals_out]

    return mlir.lower_fun(solve, multiple_results=True)(context, *operands)

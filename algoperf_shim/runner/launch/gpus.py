"""Divides a machine's GPUs among its processes, without opening any of them.

Left alone, JAX opens every GPU that it can see and reserves most of each one's memory.
"""

import re
import shutil
import subprocess
from collections.abc import Mapping

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus(environment: Mapping[str, str]) -> list[str]:
    """Returns the GPUs' names as CUDA_VISIBLE_DEVICES takes them, or an empty list."""
    if _VISIBLE in environment:
        names = (name.strip() for name in environment[_VISIBLE].split(","))
        return [name for name in names if name not in ("", "-1")]
    if (program := shutil.which("nvidia-smi", path=environment.get("PATH", ""))) is None:
        return []
    listing = subprocess.run([program, "-L"], capture_output=True, text=True).stdout
    return re.findall(r"^GPU (\d+):", listing, re.MULTILINE)


def equal_part(count: int, processes: int, index: int) -> list[int]:
    """Returns the positions, among `count` GPUs or cores, that belong to one of `processes`."""
    size = count // processes
    return list(range(index * size, (index + 1) * size))


def worker_variables(gpus: list[str], workers: int, index: int) -> dict[str, str]:
    """Returns the environment variables for one of several independent workers."""
    if not gpus or workers == 1:
        return {}
    if own := equal_part(len(gpus), workers, index):
        return {_VISIBLE: ",".join(gpus[position] for position in own)}
    return {_VISIBLE: gpus[index % len(gpus)], "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

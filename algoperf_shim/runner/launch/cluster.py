"""Joins a `jax.distributed` job, from flags or from Slurm, and leaves it if a process is lost."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping

import jax

from ...errors import ShimError
from .gpus import equal_part, visible_gpus

_PATIENCE_SECONDS = 30  # How long a process may be silent before it counts as lost.
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+")
_LOST = re.compile(r"gloo|nccl|coordination|UNAVAILABLE|Connection (closed|reset)", re.IGNORECASE)


class ProcessLost(ShimError):
    """Another process of the job has died."""


@dataclasses.dataclass(frozen=True)
class Place:
    """This gives a process's place in a distributed job."""

    coordinator_address: str
    num_processes: int
    process_id: int
    local_device_ids: list[int] | None = None  # Its GPUs, among those that it can see.


def find_place(
    address: str | None, count: int | None, index: int | None, environment: Mapping[str, str]
) -> Place | None:
    """Returns this process's place in a distributed job, or `None` if it runs alone.

    The flags take precedence. Under an `srun` of several tasks, Slurm's variables give the rest.
    """
    if count == 1:
        return None
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        # Jobs that share a node get different ports, below those that the system hands out.
        port = 20_000 + int(environment["SLURM_JOB_ID"]) % 10_000
        address = address or f"{_coordinator_host(environment['SLURM_STEP_NODELIST'])}:{port}"
        count = count or int(environment["SLURM_STEP_NUM_TASKS"])
        index = int(environment["SLURM_PROCID"]) if index is None else index
    if (address, count, index) == (None, None, None):
        return None
    if address is None or count is None or index is None:
        raise ShimError(
            "Several processes need all of --coordinator_address, --num_processes and --process_id."
        )
    if not (match := re.fullmatch(r"[^/\s]+:(\d+)", address)) or not 0 < int(match[1]) < 2**16:
        raise ShimError(
            f"--coordinator_address={address} must be HOST:PORT, of the first process's machine."
        )
    if index >= count:
        raise ShimError(f"--process_id counts from 0, so it must be below {count}, not {index}.")
    return Place(address, count, index, _own_gpus(address, count, index, environment))


def _coordinator_host(nodes: str) -> str:
    """Returns the first node of a Slurm job, or the loopback address if it has only one.

    The coordinator has no authentication, so a job on one node keeps it off the network.
    """
    first = first_host(nodes)
    return "127.0.0.1" if first == re.sub(r"[][]", "", nodes) else first


def _own_gpus(
    address: str, count: int, index: int, environment: Mapping[str, str]
) -> list[int] | None:
    """Returns the GPUs that this process should open, or `None` for all that it sees."""
    if "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    gpus = len(visible_gpus(environment))
    if "SLURM_LOCALID" in environment and int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        if gpus < int(environment.get("SLURM_GPUS_ON_NODE", 0)):
            return None  # Slurm shows each task only its own.
        count = tasks_by_node(environment["SLURM_STEP_TASKS_PER_NODE"])[
            int(environment["SLURM_NODEID"])
        ]
        index = int(environment["SLURM_LOCALID"])
    elif not _LOOPBACK.fullmatch(address) or "CUDA_VISIBLE_DEVICES" in environment:
        return None  # The processes may be on different machines, or the user has chosen.
    return equal_part(gpus, count, index) or None


def tasks_by_node(counts: str) -> list[int]:
    """Expands Slurm's short form, such as `4(x2),1`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def first_host(nodes: str) -> str:
    """Returns the first host of a Slurm node list, such as `rack[1-2]-gpu[03,07-09],spare`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).split(",")[0]


@contextlib.contextmanager
def joined(place: Place | None) -> Iterator[None]:
    """Joins the distributed job for the length of the block.

    It must be entered before anything asks JAX for its devices.
    """
    if place is None:
        yield
        return
    address = place.coordinator_address
    # Recent JAX pairs CPU collectives by a fingerprint that includes the Python call stack, so
    # processes that come to one by different paths would wait for each other for ever.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    with contextlib.suppress(AttributeError):  # Older JAX has no such switch.
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        **dataclasses.asdict(place),
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=_PATIENCE_SECONDS,
        # By default the coordinator listens on every interface.
        coordinator_bind_address=address if _LOOPBACK.fullmatch(address) else None,
    )
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not _LOST.search(str(error)):
            raise
        raise ProcessLost(
            f"Process {place.process_id} lost contact with another process of the job. Start them "
            "all again with --resume_last_run, to go on from the last checkpoint."
        ) from None
    jax.distributed.shutdown()

"""How long each kind of work takes on one of four A100s. See docs/official-runner.md."""

# The peak throughputs, times the fraction that a well-shaped kernel is assumed to reach.
_FLOPS = {"half": 312e12 * 2 / 3, "tf32": 156e12 * 2 / 3, "exact": 19.5e12 * 2 / 3}
_MEMORY_BYTES = 1555e9 * 0.85
_LINK_BYTES = 200e9
_BATCHED_SOLVER_FLOPS = 1e12

KERNEL_SECONDS = 4e-6
COLLECTIVE_SECONDS = 20e-6
# The fraction of the baseline's step that is lost when the host waits for the device, since input
# work then no longer overlaps the step.
STALL_FRACTION = 0.1

# For one matrix of side 512, in kernels that take one matrix at a time.
_SERIAL_SECONDS = {"qr": 2.5e-3, "eigh": 6e-3}
_SHORTEST_SERIAL_SECONDS = 1e-4
_BATCHED_LATENCY = 0.45e-3  # Of a batched Cholesky factorisation or solve of side 512.


def traffic_seconds(size: float) -> float:
    """Returns the time to move `size` bytes to or from the device's memory."""
    return size / _MEMORY_BYTES


def matmul_seconds(flops: float, precision: str, traffic: float) -> float:
    """Returns a matmul's time, which is that of its arithmetic or its traffic if that is longer."""
    return max(flops / _FLOPS[precision], traffic_seconds(traffic))


def link_seconds(received: float) -> float:
    """Returns the time to receive so many bytes from other devices."""
    return received / _LINK_BYTES


def serial_seconds(kernel: str, side: float) -> float:
    """Returns the time to decompose one matrix. Every kernel other than QR is priced as `eigh`."""
    at_512 = _SERIAL_SECONDS.get(kernel, _SERIAL_SECONDS["eigh"])
    return max(at_512 * (side / 512) ** 1.5, _SHORTEST_SERIAL_SECONDS)


def batched_solver_seconds(flops: float, side: int) -> float:
    """Returns the time of a batched Cholesky or LU factorisation, or triangular solve."""
    return _BATCHED_LATENCY * side / 512 + flops / _BATCHED_SOLVER_FLOPS

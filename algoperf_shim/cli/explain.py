"""Usage: algoperf-shim explain [flags]

Shows what a submission would do on a workload in its first trial, without training it.
"""

import collections
from collections.abc import Sequence

import jax
from absl import flags
from rich.filesize import decimal

from submissions import precision
from submissions.core import Role
from submissions.optim.role import STACK, size_along

from ..api.inspecting import explain
from ..api.running import RunArguments
from ..authoring.explain import Explanation
from . import options
from .console import output, print_table

_NAMES_SHOWN = 3


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `explain`."""
    names = ("submission", "workload", "tuning_search_space", "hparams", "data_dir", "batch_size")
    options.define(values, RunArguments, *names)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Runs `explain`, and prints its result."""
    options.refuse_arguments(arguments)
    explanation = explain(**options.given(values, RunArguments)).explanation
    output.print(explanation.title, style="bold", soft_wrap=True)
    _print_parameters(explanation)
    _print_precision(explanation)


def _print_parameters(explanation: Explanation) -> None:
    rows = (
        (
            p.path,
            _dimensions(p.shape),
            p.role.kind,
            _matrices(p.role),
            p.optimizer,
            decimal(p.state_bytes),
            p.role.reason,
        )
        for p in explanation.parameters
    )
    columns = "path", "shape", "role", "in × out", "optimizer", "state", "role found by"
    print_table("Parameters", columns, rows)
    output.print('\nTo correct a role, pass --hparam \'roles={"PATH": "ROLE"}\'.')
    weights = decimal(explanation.weight_bytes)
    state = decimal(explanation.state_bytes)
    output.print(f"Weights: {weights}. All state, with averages and scalers: {state}.")


def _matrices(role: Role) -> str | None:
    if role.fold is None:
        return None
    own = role.unfused
    count = size_along(own.shape, own.axes, STACK)
    return _dimensions(role.fold) + (f", {count} times" if STACK in own.axes else "")


def _dimensions(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape)) or "scalar"


def _print_precision(explanation: Explanation) -> None:
    policy = precision.Policy(explanation.settings.precision)
    if policy.is_fp8:
        how = "native" if precision.fp8_is_native() else "emulated: it rounds as fp8 does, slowly"
        output.print(
            f"On this device ({jax.devices()[0].device_kind}) fp8 is {how}.", soft_wrap=True
        )
    total = max(_flops(explanation.operations), 1)
    by_mode = collections.defaultdict(list)
    by_reason = collections.defaultdict(list)
    for operation in explanation.operations:
        by_mode[operation.mode].append(operation)
        if operation.mode != policy.mode:
            by_reason[operation.mode, operation.reason].append(operation)
    print_table(
        f"Matmul and convolution FLOPs in {policy.mode}, forward and backward: {total:.3g} a step",
        ("runs in", "fraction", "operations"),
        ((mode, f"{_flops(ops) / total:.2%}", len(ops)) for mode, ops in by_mode.items()),
    )
    if by_reason:
        print_table(
            f"Not in {policy.mode}",
            ("runs in", "fraction", "why", "where"),
            (
                (mode, f"{_flops(ops) / total:.2%}", why, _names(ops))
                for (mode, why), ops in by_reason.items()
            ),
        )
    output.print("\nGradients, optimizer state, normalisation and the loss are float32.")


def _flops(operations: Sequence[precision.Operation]) -> int:
    return sum(operation.flops + operation.backward_flops for operation in operations)


def _names(operations: Sequence[precision.Operation]) -> str:
    largest = sorted(operations, key=lambda operation: -operation.flops)
    names = [operation.name or operation.kind for operation in largest[:_NAMES_SHOWN]]
    more = len(operations) - len(names)
    if more:
        names.append(f"and {more} more")
    return "\n".join(names)

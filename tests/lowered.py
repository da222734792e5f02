"""Counts FLOPs by operand type in what JAX hands to XLA for CUDA, without any of our own code."""

import collections
import math
import re


def flops_by_type(traced):
    """Keys are pairs of MLIR types, such as ("bf16", "bf16")."""
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    functions = {op.name.value: op for op in module.body if op.operation.name == "func.func"}
    totals = collections.Counter()

    def walk(parent, turns):
        for op in (op for region in parent.regions for block in region for op in block):
            name = op.operation.name
            if name in ("stablehlo.dot_general", "stablehlo.convolution"):
                types = tuple(str(operand.type.element_type) for operand in op.operands)
                totals[types] += 2 * turns * math.prod(op.result.type.shape) * _summed_terms(op)
            elif name == "func.call":
                walk(functions[op.attributes["callee"].value], turns)
            else:
                walk(op, turns * (_turns(op) if name == "stablehlo.while" else 1))

    walk(functions["main"], 1)
    return totals


def _summed_terms(op):
    if op.operation.name == "stablehlo.convolution":
        kernel_axes = re.search(r"x\[(.*?)\]", str(op.attributes["dimension_numbers"]))[1].split(
            ", "
        )
        shape = op.operands[1].type.shape
        return math.prod(shape) // shape[kernel_axes.index("o")]
    axes = re.search(
        r"lhs_contracting_dimensions = \[(.*?)\]", str(op.attributes["dot_dimension_numbers"])
    )
    return math.prod(op.operands[0].type.shape[int(a)] for a in axes[1].split(",")) if axes else 1


def _turns(loop):
    """A scan's condition compares its counter with a constant. Other loops count once."""
    last = [op for op in loop.regions[0].blocks[0] if op.operation.name == "stablehlo.compare"]
    limit = last and re.search(r"stablehlo.constant dense<(\d+)>", str(last[-1].operands[1]))
    return int(limit[1]) if limit else 1


def low_share(totals):
    low = sum(flops for types, flops in totals.items() if "f32" not in types)
    return low / sum(totals.values())

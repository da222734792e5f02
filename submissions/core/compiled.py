"""A program's jitted functions, made once and shared by its trials."""

import functools
from typing import Any, NamedTuple

import jax

from .averaging import average_of
from .gradients import Objective
from .harness import Tree
from .program import Program
from .statistics import blend_in
from .step import State, init_state, own_buffers, train_step


def evaluation_weights(
    program: Program, numbers: jax.Array, state: State, params: Tree, model_state: Tree
) -> tuple[Tree, Tree]:
    settings, timeline = program.bind(numbers)
    if average := average_of(settings, timeline.horizon):
        return own_buffers((average.value(state["average"], state["step"]), model_state))
    return own_buffers(
        (program.algorithm.result(settings, state["optimizer"], params), model_state)
    )


def add_statistics(program: Program, numbers: jax.Array, *arguments: Any) -> Any:
    return blend_in(Objective(program.workload, program.bind(numbers)[0]), *arguments)


class Compiled(NamedTuple):
    init_state: Any
    train_step: Any
    evaluation_weights: Any
    add_statistics: Any


@functools.lru_cache(maxsize=16)
def compile_program(program: Program, structure: Any, count: int) -> Compiled:
    """`structure` is that of the parameters, and `count` the length of the program's numbers."""
    layout = program.layout
    state = training = evaluation = whole = layout.whole
    if not layout.is_whole:
        shapes = [jax.ShapeDtypeStruct(shape, "float32") for _, shape in layout.shapes]
        params, numbers = structure.unflatten(shapes), jax.ShapeDtypeStruct((count,), "float32")
        state = layout.for_state(
            jax.eval_shape(functools.partial(init_state, program), numbers, params)
        )
        training, evaluation = layout.for_training(params), layout.for_evaluation(params)

    def jit(function: Any, **options: Any) -> Any:
        bound: Any = functools.partial(function, program)
        bound.__name__ = function.__name__  # Names the computation in profiles and logs.
        return jax.jit(bound, **options)

    return Compiled(
        jit(init_state, out_shardings=state),
        jit(
            train_step,
            in_shardings=(whole, state, training, whole, layout.batch, whole, whole),
            out_shardings=(state, training, whole, whole),
            donate_argnums=(1, 2, 3),
        ),
        jit(evaluation_weights, out_shardings=(evaluation, whole)),
        jit(
            add_statistics,
            in_shardings=(whole, evaluation, whole, layout.batch, whole, whole),
            out_shardings=whole,
        ),
    )

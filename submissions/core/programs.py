"""The trial: the compiled programs that make up a step, and the choice among them."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from .gradients import Gradient
from .state import Carry, Metrics
from .step import gradient_step, init_state, train_step, update_step
from .step_config import StepConfig
from .workload import Batch

T = TypeVar("T")

# XLA recomputes activations until they fit this percentage of the free memory. Its own 95 would
# leave under 2 GB of an A100 on the official language model. Smaller models are not affected.
_HEADROOM = {"xla_gpu_memory_limit_slop_factor": 92}


class Jitted(NamedTuple):
    init_state: jax.stages.Wrapped
    train_step: jax.stages.Wrapped
    gradient_step: jax.stages.Wrapped
    update_step: jax.stages.Wrapped


def jitted(config: StepConfig) -> Jitted:
    """Trials whose configs differ only in their traced values get the same functions."""
    return _jitted(jax.tree.structure(config), len(config.traced_values))


@functools.lru_cache(maxsize=16)
def _jitted(structure: jax.tree_util.PyTreeDef, value_count: int) -> Jitted:
    config = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct((value_count,), jnp.float32)])
    layout, initial_state = config.layout, own_copy(init_state)
    state = weights = whole = same = layout.replicated
    if not layout.replicates_all:
        state = layout.for_state(jax.eval_shape(initial_state, config, layout.abstract_params))
        weights, whole = layout.for_training(), layout.for_evaluation()
    gradient = Gradient(same, whole, same, same, same)  # type: ignore[arg-type]
    rest = layout.batch, same, same, same  # The batch, the random key, the clock and the echo.
    stepping = functools.partial(
        jax.jit, out_shardings=(state, weights, same, same), donate_argnums=(1, 2, 3)
    )
    return Jitted(
        jax.jit(initial_state, out_shardings=state),
        stepping(own_copy(train_step), in_shardings=(same, state, weights, same, *rest)),
        jax.jit(
            own_copy(gradient_step),
            in_shardings=(same, state, weights, same, *rest[:2]),
            out_shardings=gradient,
            keep_unused=True,  # XLA fits a program to the memory that its arguments leave.
            compiler_options=_HEADROOM,
        ),
        stepping(own_copy(update_step), in_shardings=(same, state, weights, same, gradient, *rest)),
    )


def own_copy(function: Callable[..., T]) -> Callable[..., T]:
    """JAX keeps what it compiled, and so each workload, for as long as the function lives."""
    return functools.wraps(function)(functools.partial(function))


class Programs:
    """Runs the step as one program on a CPU, and as the gradient and the update on an accelerator.

    An accelerator sends a branch's condition to the host, which has to wait for it. So the update
    with the periodic work announces how many steps will not need it, and those run an update
    without. Skipped steps only delay the work, so the result is that of the one with the branch.

    Apart from the update, the model is compiled once, and its memory is laid out alike under any
    optimizer. In one program, XLA may keep activations alive for the sake of the update.
    """

    def __init__(self, config: StepConfig) -> None:
        self.config, self.jitted = config, jitted(config)
        self.forget()

    def forget(self) -> None:
        """Call it if the state is not the last step's own."""
        self._announced: jax.Array | None = None
        self._idle_steps = 0

    def next_config(self) -> StepConfig:
        """Returns the config of the next update. It may wait for the last one."""
        if self.config.layout.is_on_cpu:
            return self.config
        if self._announced is not None:
            self._idle_steps, self._announced = int(self._announced), None
        return self.config.with_periodic_work("omit" if self._idle_steps else "announce")

    def step(
        self, carry: Carry, batch: Batch, rng: jax.Array, *from_host: object
    ) -> tuple[Carry, Metrics]:
        if self.config.layout.is_on_cpu:
            *result, metrics = self.jitted.train_step(self.config, *carry, batch, rng, *from_host)
            return Carry(*result), metrics
        gradient = self.jitted.gradient_step(self.config, *carry, batch, rng)
        config = self.next_config()  # The device has the gradient to work on meanwhile.
        *result, metrics = self.jitted.update_step(config, *carry, gradient, batch, rng, *from_host)
        self._announced, self._idle_steps = metrics.idle_steps, max(self._idle_steps - 1, 0)
        return Carry(*result), metrics

"""Splits a trial into what shapes the compiled step and the numbers that are fed to it."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar

import jax
import numpy as np
import optax

from .context import Context
from .fields import fields_of
from .gradients import Gradient
from .harness import Tree, Workload
from .layout import Layout
from .settings import Settings
from .timeline import Timeline, timeline_of

S = TypeVar("S", bound=Settings)


@dataclasses.dataclass(frozen=True)
class Algorithm(Generic[S]):
    """An algorithm's own parts; `Submission` documents them."""

    settings: type[S]
    build: Callable[[S, Context], optax.GradientTransformation]
    _: dataclasses.KW_ONLY
    gradient: Callable[[S, Callable[[Tree], Gradient], Tree], Gradient] | None = None
    eval_params: Callable[[S, Tree, Tree], Tree] | None = None

    def transformation(self, settings: S, context: Context) -> Any:
        """What `build` returns, made to accept the extra arguments of `update`."""
        try:
            return optax.with_extra_args_support(self.build(settings, context))
        except jax.errors.ConcretizationTypeError as error:
            raise TypeError(
                "`build` used a traced value where Python needs a plain one, as in `if s.beta > 0`."
                " Use `jnp.where`, or declare that field with `setting(..., traced=False)`."
            ) from error

    def result(self, settings: S, optimizer_state: Tree, params: Tree) -> Tree:
        """The weights that the algorithm offers for evaluation."""
        return self.eval_params(settings, optimizer_state, params) if self.eval_params else params


@dataclasses.dataclass(frozen=True)
class Program:
    """Everything static about a step. Trials with equal programs share one compile."""

    algorithm: Algorithm[Any]
    workload: Workload
    layout: Layout
    template: Settings  # The trial's settings with every traced field blanked.
    traced: tuple[str, ...]

    def bind(self, numbers: jax.Array) -> tuple[Settings, Timeline]:
        """The inverse of `split`, inside a trace."""
        values: list[Any] = list(numbers)
        fields = dict(zip(self.traced, values, strict=False))
        return dataclasses.replace(self.template, **fields), Timeline(*values[len(fields) :])


def split(
    algorithm: Algorithm[S],
    workload: Workload,
    settings: S,
    layout: Layout,
    static: Collection[str] = (),
) -> tuple[Program, np.ndarray]:
    """Returns the program and its numbers: one vector, since each argument costs dispatch time."""
    timeline = timeline_of(settings, workload)
    # Trials that differ in whether they clip, or in how they spell the warm-up, compile alike.
    settings = dataclasses.replace(
        settings, grad_clip=settings.grad_clip or math.inf, warmup_steps=int(timeline.warmup)
    )
    values = {
        name: getattr(settings, name)
        for name, field in fields_of(type(settings)).items()
        if field.traced and name not in static and getattr(settings, name) is not None
    }
    blanks: dict[str, Any] = dict.fromkeys(values, 0)
    template = dataclasses.replace(settings, **blanks)
    program = Program(algorithm, workload, layout, template, tuple(values))
    return program, np.array([*values.values(), *timeline], np.float32)

"""Kahan compensation, for a model whose parameters are themselves bfloat16 or float16."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...optim.dtypes import compensated, compensation_of, zero_compensation
from ...optim.trees import cast_like
from ..optional import StepFeature
from ..step import TrainState
from ..step_config import StepConfig
from ..workload import Params

if TYPE_CHECKING:
    from ..optional import UpdateFn


class KahanCompensation(StepFeature):
    """The optimizer sees float32 weights, and the state keeps what rounding takes off them."""

    def initial_state(self, config: StepConfig, params: Params) -> TrainState:
        return {"remainder": zero_compensation(params)}

    def wrap_update(self, inner: UpdateFn, config: StepConfig) -> UpdateFn:
        def update(state: TrainState, params: Params) -> tuple[TrainState, Params]:
            state, exact = inner(state, compensated(params, state["remainder"]))
            rounded = cast_like(exact, params)
            return {**state, "remainder": compensation_of(rounded, exact)}, rounded

        return update

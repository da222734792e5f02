"""Steps a submission on one fixed batch, so that no input pipeline is measured."""

from types import ModuleType
from typing import Any

import jax
import numpy as np

from algoperf_shim import jax_sharding_utils
from algoperf_shim.runner.trial.calls import Calls
from algoperf_shim.workloads import shakespeare
from algoperf_shim.workloads.base import SmallWorkload


def transformer(width: int, depth: int, context: int) -> SmallWorkload:
    """Returns the `shakespeare` workload at another size, with heads of width 64."""

    class Transformer(shakespeare.Workload):
        model = shakespeare.Decoder(width, depth, max(width // 64, 1))

        def example_batch(self, batch_size: int) -> dict[str, Any]:
            tokens = np.zeros((batch_size, context), np.int32)
            return {"inputs": tokens, "targets": tokens, "weights": np.ones(tokens.shape, "f")}

    return Transformer()


def random_batch(workload: SmallWorkload, batch_size: int) -> dict[str, Any]:
    """Returns a batch of random values, sharded over the devices."""
    rng = np.random.default_rng(0)
    batch = workload.example_batch(batch_size)
    for name in ("inputs", "targets"):
        like = batch[name]
        draw = (
            rng.integers(10, size=like.shape)
            if like.dtype.kind == "i"
            else rng.normal(size=like.shape)
        )
        batch[name] = draw.astype(like.dtype)
    return jax_sharding_utils.shard_along_batch_dim(batch)


class Driver(Calls):
    """Runs one trial on a fixed batch. Without a `batch_size`, set `batch` before each step."""

    def __init__(
        self,
        module: ModuleType,
        workload: SmallWorkload,
        batch_size: int | None,
        configuration: dict[str, Any],
    ) -> None:
        self.rng = jax.random.PRNGKey(0)
        self.global_step = 0
        self.batch: Any = batch_size and random_batch(workload, batch_size)
        super().__init__(module, workload, configuration, self.rng, self.rng)
        jax.block_until_ready(self.trees)

    def run(self, steps: int) -> Any:
        """Takes so many steps, and returns the parameters without waiting for them."""
        for _ in range(steps):
            self.update_params(self.batch, self.global_step, self.rng, {})
            self.global_step += 1
        return self.params

    def traced(self) -> Any:
        """Returns the shared step, traced but not yet lowered."""
        return self.optimizer_state[1].trace(self.params, self.model_state, self.batch, self.rng)

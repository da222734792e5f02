"""`digits` under a smooth activation, for runs that must agree although they round differently.

One input of a ReLU within rounding of zero is enough to part two such runs by a third of a step.
"""

import flax.linen as nn

from algoperf_shim.workloads import digits
from algoperf_shim.workloads.layers import Dropout


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, batch, train, _, dropout_rate):
        x = batch["inputs"].reshape(len(batch["inputs"]), -1)
        for _layer in range(2):
            x = Dropout()(nn.gelu(nn.Dense(128)(x)), train, dropout_rate)
        return nn.Dense(10)(x)


class SmoothDigits(digits.Workload):
    model = Mlp()
    max_allowed_runtime_sec = 1000  # The schedule reads the clock, but no load makes it hurry.

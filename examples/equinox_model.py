"""An Equinox model as a workload: algoperf-shim run --workload=examples/equinox_model.py"""

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits

from algoperf_shim.workloads import make_workload


class Net(eqx.Module):
    hidden: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.hidden = eqx.nn.Linear(64, 128, use_bias=False, key=first)
        self.norm = eqx.nn.BatchNorm(128, "batch", momentum=0.9, mode="batch")
        self.dropout = eqx.nn.Dropout(0.1)
        self.head = eqx.nn.Linear(128, 10, key=second)

    def __call__(
        self, x: jax.Array, state: eqx.nn.State, key: jax.Array
    ) -> tuple[jax.Array, eqx.nn.State]:
        x, state = self.norm(self.hidden(x), state)
        return self.head(self.dropout(jax.nn.relu(x), key=key)), state


loss = optax.softmax_cross_entropy_with_integer_labels
workload = make_workload(Net, loss, load_digits(return_X_y=True), target=0.95)

"""A flax NNX model as a workload: algoperf-shim run --workload=examples/nnx_model.py"""

import jax
import optax
from flax import nnx
from sklearn.datasets import load_digits

from algoperf_shim.workloads import make_workload


class Net(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(64, 128, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


loss = optax.softmax_cross_entropy_with_integer_labels
workload = make_workload(Net, loss, load_digits(return_X_y=True), target=0.95)

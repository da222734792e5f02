"""Sprint in a plain flax NNX loop, with no runner: python examples/nnx_loop.py"""

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.utils import shuffle

from submissions import optim

STEPS = 200

images, labels = shuffle(*load_digits(return_X_y=True), random_state=0)
images = (images / 16).astype(np.float32)
rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(64, 128, rngs=rngs), nnx.relu, nnx.Linear(128, 10, rngs=rngs))
optimizer = nnx.Optimizer(model, optim.sprint(STEPS), wrt=nnx.Param)


@nnx.jit
def step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> None:
    def loss(model: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss)(model))  # Before flax 0.11, leave out `model`.


for rows in np.random.default_rng(0).integers(300, len(labels), (STEPS, 64)):
    step(model, optimizer, images[rows], labels[rows])

nnx.update(model, optim.averaged_params(optimizer.opt_state, nnx.state(model, nnx.Param)))
print(f"Held-out accuracy: {np.mean(model(images[:300]).argmax(-1) == labels[:300]):.3f}")

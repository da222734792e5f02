"""Cases that fine-tune. Each first trains its model on a larger task made of the same data."""

import re
from typing import ClassVar

import jax
import numpy as np
import optax

from ... import spec
from ..batches import Batch, Split, shuffled, size_of, take
from . import kinds
from .networks import Mlp, PostNormDecoder

_STEPS, _BATCH_SIZE, _RATE = 2000, 32, 3e-3


class _FineTuned(kinds.Case):
    """Every seed starts from the same trained weights, as from a published model."""

    chosen_batch_size, step_hint = 16, 120
    has_new_head = False
    _trained: ClassVar[spec.ParameterContainer] = None  # Each class trains once in a process.

    def _pretrain(self, examples: Split) -> None:
        if self._trained:
            return
        optimizer = optax.adamw(
            optax.warmup_cosine_decay_schedule(0, _RATE, 100, _STEPS), 0.9, 0.99
        )

        def loss(params: spec.ParameterContainer, batch: Batch) -> jax.Array:
            logits: spec.Tensor = self.model.apply({"params": params}, batch)
            return self._losses(batch["targets"], logits, 0.0).mean()

        def step(carry: tuple, batch: Batch) -> tuple:
            updates, state = optimizer.update(jax.grad(loss)(carry[0], batch), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        rows = np.random.RandomState(0).randint(size_of(examples), size=(_STEPS, _BATCH_SIZE))
        params = self._init(jax.random.PRNGKey(0))["params"]
        trained, _ = jax.lax.scan(step, (params, optimizer.init(params)), take(examples, rows))
        type(self)._trained = jax.device_get(trained[0])

    def init_model_fn(self, rng: spec.RandomState) -> spec.ModelInitState:
        params, state = super().init_model_fn(rng)
        trained = jax.device_put(self._trained or params, jax.tree.leaves(params)[0].sharding)
        return trained | ({"head": params["head"]} if self.has_new_head else {}), state


class NewClasses(_FineTuned, kinds.Clothes):
    """A layer-norm network that knows ten kinds of clothes learns four groups from 500 pictures."""

    model, num_train_examples, has_new_head = Mlp((128, 128, 128), normalised=True), 500, True

    def _examples(self, *contents: bytes) -> Split:
        examples = super()._examples(*contents)
        self._pretrain(take(examples, slice(40_000)))
        rest = take(examples, slice(40_000, None))
        return {**rest, "targets": rest["targets"] % 4}


class NewStyle(_FineTuned, kinds.Characters):
    """A decoder that knows Shakespeare learns from 500 pieces to write it without capitals."""

    model, num_train_examples = PostNormDecoder(64), 500
    num_validation_examples = eval_batch_size = 1024

    def _examples(self, *contents: bytes) -> Split:
        alphabet, text = np.unique(np.frombuffer(contents[0], np.uint8)), contents[0]

        def pieces(part: bytes) -> Split:
            tokens = np.searchsorted(alphabet, np.frombuffer(part, np.uint8)).astype(np.int32)
            length = kinds.CONTEXT + 1
            rows = tokens[: len(tokens) // length * length].reshape(-1, length)
            return shuffled({"inputs": rows[:, :-1], "targets": rows[:, 1:]})

        self._pretrain(pieces(text[:1_000_000]))
        return pieces(re.sub(rb"\s+", b" ", text[1_000_000:].lower()))

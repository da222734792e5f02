"""A likeness of finewebedu_lm: a decoder on Tiny Shakespeare (compiled by Andrej Karpathy)."""

import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from .batches import Batch, Split, cut
from .data import DataFile, plain_text
from .layers import TransformerBlock
from .suite import SuiteWorkload

VOCABULARY = 65
CONTEXT = 32


class Decoder(nn.Module):
    """This is a pre-norm transformer decoder with learned positions."""

    width: int = 64
    depth: int = 2
    heads: int = 2

    @nn.compact
    def __call__(self, batch: Batch, train: bool, _: bool, dropout_rate: float) -> jax.Array:
        tokens = batch["inputs"]
        length = tokens.shape[1]
        x = nn.Embed(VOCABULARY, self.width, name="embed")(tokens)
        x += nn.Embed(length, self.width, name="position")(jnp.arange(length))[None]
        mask = jnp.tri(length, dtype=bool)[None, None]
        for _layer in range(self.depth):
            x = TransformerBlock(self.heads)(x, mask, train, dropout_rate)
        return nn.Dense(VOCABULARY, name="head")(nn.LayerNorm()(x))


class Workload(SuiteWorkload, name="shakespeare"):
    """Like finewebedu_lm: character decoder on Tiny Shakespeare."""

    files: ClassVar[tuple[DataFile, ...]] = (
        DataFile(
            "tinyshakespeare",
            "input.txt",
            "https://raw.githubusercontent.com/karpathy/char-rnn/"
            "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt",
            "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
            plain_text,
        ),
    )
    model: Any = Decoder()
    output_layer = "head"
    target_metric_name, higher_is_better = "ppl", False
    num_train_examples = 34_088
    num_validation_examples = 640
    num_eval_train_examples = num_test_examples = 128
    default_batch_size, eval_batch_size = 32, 128
    step_hint, eval_period_steps = 1000, 16

    def _load(self, *contents: bytes) -> dict[str, Split]:
        tokens = np.unique(np.frombuffer(contents[0], np.uint8), return_inverse=True)[1]
        count = (len(tokens) - 1) // CONTEXT
        examples = {
            name: tokens[shift : shift + count * CONTEXT].reshape(count, CONTEXT).astype(np.int32)
            for shift, name in enumerate(("inputs", "targets"))
        }
        examples["weights"] = np.ones((count, CONTEXT), np.float32)
        # The held-out text is the end of the file, in one piece.
        return cut(examples, self.num_train_examples, self.num_validation_examples)

    def _summarize(self, measured: dict[str, np.ndarray]) -> dict[str, float]:
        means = super()._summarize(measured)
        return {**means, "ppl": math.exp(min(means["loss"], 100))}

    def example_batch(self, batch_size: int) -> Batch:
        """Returns a batch of the right shapes and dtypes, for tracing without the data."""
        tokens = np.zeros((batch_size, CONTEXT), np.int32)
        return {"inputs": tokens, "targets": tokens, "weights": np.ones(tokens.shape, np.float32)}

"""A likeness of wmt: spelling to sound, on the CMU Pronouncing Dictionary (Carnegie Mellon)."""

import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from .. import spec
from .batches import Batch, Split, cut, shuffled
from .data import DataFile, plain_text
from .layers import TransformerBlock
from .metrics import bleu, ngram_counts
from .suite import SuiteWorkload

LENGTH = 12  # With the end mark. Longer words, 5% of all, are left out.
# 0 is padding. Letters and sounds share the embedding, as in wmt.
_END, _VOCABULARY, _WIDTH = 1, 68, 64


_Cache = Mapping[str, Any]  # Flax's variables, with the keys and values decoded so far.


class Translator(nn.Module):
    """This is a transformer with one encoder block, one decoder block and a tied embedding."""

    decode: bool = False  # One position at a call, with a cache.

    def setup(self) -> None:
        """Creates the layers."""
        self.shared_embedding = nn.Embed(_VOCABULARY, _WIDTH)
        self.position = nn.Embed(LENGTH, _WIDTH)
        self.encoder, self.encoder_layernorm = TransformerBlock(2), nn.LayerNorm()
        self.decoder, self.decoder_layernorm = TransformerBlock(2, self.decode), nn.LayerNorm()

    def encode(self, letters: jax.Array, train: bool, rate: float) -> tuple[jax.Array, jax.Array]:
        """Returns the encoded letters and their attention mask."""
        x = self.shared_embedding(letters) + self.position(jnp.arange(LENGTH))[None]
        mask = (letters > 0)[:, None, None]
        return self.encoder_layernorm(self.encoder(x, mask, train, rate)), mask

    def continue_from(
        self,
        sounds: jax.Array,
        start: int | jax.Array,
        memory: tuple[jax.Array, jax.Array],
        train: bool,
        rate: float,
    ) -> jax.Array:
        """Returns the logits that follow `sounds`, whose first position is `start`."""
        x = self.shared_embedding(sounds) + self.position(start + jnp.arange(sounds.shape[1]))[None]
        mask = None if self.decode else jnp.tri(LENGTH, dtype=bool)[None, None]
        x = self.decoder(x, mask, train, rate, *memory)
        return self.shared_embedding.attend(self.decoder_layernorm(x))

    def __call__(self, batch: Batch, train: bool, _: bool, dropout_rate: float) -> jax.Array:
        memory = self.encode(batch["inputs"], train, dropout_rate)
        shifted = jnp.pad(batch["targets"][:, :-1], ((0, 0), (1, 0)))
        return self.continue_from(shifted, 0, memory, train, dropout_rate)


def translate(params: spec.ParameterContainer, letters: jax.Array) -> jax.Array:
    """Returns the sounds for these letters, by greedy decoding."""
    model = Translator(decode=True)
    memory = model.apply({"params": params}, letters, False, 0.0, method="encode")

    def call(cache: _Cache, sounds: jax.Array, start: int | jax.Array) -> tuple[jax.Array, _Cache]:
        variables = {"params": params, **cache}
        return model.apply(
            variables, sounds, start, memory, False, 0.0, method="continue_from", mutable="cache"
        )

    def step(
        carry: tuple[_Cache, jax.Array], position: jax.Array
    ) -> tuple[tuple[_Cache, jax.Array], jax.Array]:
        logits, cache = call(carry[0], carry[1], position)
        sound = logits.argmax(-1)
        return (cache, sound), sound[:, 0]

    blank = jnp.zeros_like(letters)
    return jax.lax.scan(step, (call({}, blank, 0)[1], blank[:, :1]), jnp.arange(LENGTH))[1].T


def _before_the_end(tokens: jax.Array) -> jax.Array:
    return tokens * jnp.cumprod(tokens > _END, axis=1)


class Workload(SuiteWorkload, name="cmudict"):
    """Like wmt: encoder-decoder from spelling to pronunciation."""

    files = (
        DataFile(
            "cmudict",
            "cmudict.dict",
            "https://raw.githubusercontent.com/cmusphinx/cmudict/"
            "0f8072f814306c5ee4fbf992ed853601b12c01f9/cmudict.dict",
            "81917843c7f44ce2b094ac63873c2c7a4cf802040792c455ba3ca406891c3d22",
            plain_text,
        ),
    )
    model, output_layer, default_dropout = Translator(), "shared_embedding", 0.1
    target_metric_name = "bleu"
    num_train_examples, num_validation_examples = 100_000, 768
    num_eval_train_examples = num_test_examples = 128
    default_batch_size, eval_batch_size = 64, 128
    step_hint, eval_period_steps = 800, 12

    def _load(self, *contents: bytes) -> dict[str, Split]:
        # Plain headwords only: "word(2)" and "word's" would tell one split another's answers.
        entries = re.findall(r"^([a-z]+) ([^#\n]+)", contents[0].decode(), re.MULTILINE)
        pairs = [(list(word), re.findall("[A-Z]+", sounds)) for word, sounds in entries]
        pairs = [pair for pair in pairs if max(map(len, pair)) < LENGTH]
        symbols = sorted({symbol for pair in pairs for side in pair for symbol in side})
        ids = {symbol: number for number, symbol in enumerate(symbols, _END + 1)}
        inputs, targets = (
            np.array(
                [[*map(ids.get, s), _END] + [0] * (LENGTH - 1 - len(s)) for s in side], np.int32
            )
            for side in zip(*pairs, strict=True)
        )
        examples = {
            "inputs": inputs,
            "targets": targets,
            "weights": (targets > 0).astype(np.float32),
        }
        sizes = (self.num_train_examples, self.num_validation_examples, self.num_test_examples)
        return cut(shuffled(examples), *sizes)

    def _collate(self, examples: Split) -> Batch:
        """Adds wmt's segment numbers and positions, though a row here holds only one word."""
        batch = dict(examples)
        for side in ("inputs", "targets"):
            batch[f"{side}_segmentation"] = real = (examples[side] > 0).astype(np.int32)
            batch[f"{side}_position"] = real * np.arange(LENGTH, dtype=np.int32)
        return batch

    def example_batch(self, batch_size: int) -> Batch:
        """Returns a batch of the right shapes and dtypes, for tracing without the data."""
        tokens = np.ones((batch_size, LENGTH), np.int32)
        return self._collate({"inputs": tokens, "targets": tokens, "weights": tokens.astype("f")})

    def _measure(
        self, logits: spec.Tensor, batch: Batch, params: spec.ParameterContainer
    ) -> dict[str, jax.Array]:
        guess, truth = map(_before_the_end, (translate(params, batch["inputs"]), batch["targets"]))
        counts = jnp.tensordot(batch["weights"][:, 0], ngram_counts(guess, truth), 1)
        return {**super()._measure(logits, batch, params), "ngrams": counts}

    def _summarize(self, measured: dict[str, np.ndarray]) -> dict[str, float]:
        score = bleu(measured.pop("ngrams").sum(axis=0))
        return {**super()._summarize(measured), "bleu": score}

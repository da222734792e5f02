"""The first two layers of all-MiniLM-L6-v2, fine-tuned to tell who of six speaks a line.

It is a workload's file. It needs `pip install huggingface_hub safetensors 'tokenizers<1'`,
and downloads 90 MB.
"""

import collections
import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from algoperf_shim.workloads.batches import Batch, Split, shuffled
from algoperf_shim.workloads.zoo import kinds

_NAME, _LAYERS, _WIDTH, _HEADS = "sentence-transformers/all-MiniLM-L6-v2", 2, 384, 12
_SPEAKERS, _TOKENS = 6, 24


@functools.cache
def _weights() -> dict[str, np.ndarray]:
    """Returns the pretrained weights, under PyTorch's names and in its layout."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    kept = re.compile(rf"embeddings\..*(weight|bias)|encoder\.layer\.[0-{_LAYERS - 1}]\..*")
    found = load_file(hf_hub_download(_NAME, "model.safetensors"))
    return {name: array for name, array in found.items() if kept.fullmatch(name)}


class _Encoder(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        w = {name: self.param(name, lambda _, x=x: jnp.array(x)) for name, x in _weights().items()}

        def dense(name: str, x: jax.Array) -> jax.Array:
            return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

        def norm(name: str, x: jax.Array) -> jax.Array:
            unit = jax.nn.standardize(x, epsilon=1e-12)
            return unit * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

        ids = batch["inputs"]
        kinds = ("word", "position", "token_type")
        words, places, types = (w[f"embeddings.{kind}_embeddings.weight"] for kind in kinds)
        x = norm("embeddings", words[ids] + places[:_TOKENS] + types[0])
        is_word = ids > 0
        for at in (f"encoder.layer.{number}" for number in range(_LAYERS)):
            parts = (dense(f"{at}.attention.self.{n}", x) for n in ("query", "key", "value"))
            heads = (part.reshape(*ids.shape, _HEADS, -1) for part in parts)
            mixed = jax.nn.dot_product_attention(*heads, mask=is_word[:, None, None])
            out = f"{at}.attention.output"
            x = norm(out, x + dense(f"{out}.dense", mixed.reshape(x.shape)))
            hidden = jax.nn.gelu(dense(f"{at}.intermediate.dense", x), approximate=False)
            x = norm(f"{at}.output", x + dense(f"{at}.output.dense", hidden))
        head = nn.Dense(_SPEAKERS, kernel_init=nn.initializers.normal(0.02), name="head")
        return head(x.sum(1, where=is_word[..., None]) / jnp.maximum(is_word.sum(1), 1)[:, None])


class Workload(kinds.Case):
    """This workload fine-tunes the encoder to name the speaker of a line of Shakespeare."""

    source = kinds.Characters.source
    model = _Encoder()
    example = np.ones(_TOKENS, np.int32), np.zeros((), np.int32)
    chosen_batch_size, step_hint = 16, 60
    num_validation_examples = eval_batch_size = 512

    def _examples(self, *contents: bytes) -> Split:
        from tokenizers import Tokenizer

        lines: dict[str, list[str]] = collections.defaultdict(list)
        for speech in contents[0].decode().split("\n\n"):
            speaker, *said = speech.strip().split("\n")
            lines[speaker] += [" ".join(said[n : n + 2]) for n in range(0, len(said), 2)]
        most = sorted(lines.values(), key=len)[-_SPEAKERS:]
        tokenizer = Tokenizer.from_pretrained(_NAME)
        tokenizer.enable_truncation(_TOKENS)
        tokenizer.enable_padding(length=_TOKENS)
        pairs = [(line, number) for number, own in enumerate(most) for line in own[: len(most[0])]]
        ids = np.array([tokenizer.encode(line).ids for line, _ in pairs], np.int32)
        return shuffled({"inputs": ids, "targets": np.array([n for _, n in pairs], np.int32)})

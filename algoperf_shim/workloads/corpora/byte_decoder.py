"""The decoder with bytes for tokens, and how a text is cut into its splits."""

import numpy as np

from ..batches import Batch, Split
from ..official_small.text import SmallLm
from ..shakespeare import CONTEXT

SEQUENCE_BYTES = CONTEXT + 1  # The inputs, and the last target.


class ByteDecoder(SmallLm):
    """The decoder's splits hold a byte for each token, and so take no more memory than the text."""

    def _cut(self, text: np.ndarray, passage_length: int) -> dict[str, Split]:
        """Cuts the text into sequences that share no byte, and holds out evenly spaced passages.

        Args:
            text: The tokens.
            passage_length: How many consecutive sequences make up one held-out passage.
        """
        count = len(text) // SEQUENCE_BYTES
        sequences = text[: count * SEQUENCE_BYTES].reshape(count, SEQUENCE_BYTES)
        passages = (self.num_validation_examples + self.num_test_examples) // passage_length
        starts = (2 * np.arange(passages) + 1) * (count - passage_length) // (2 * passages)
        held_out = starts[:, None] + np.arange(passage_length)
        test_passages = self.num_test_examples // passage_length
        for_test = (2 * np.arange(test_passages) + 1) * passages // (2 * test_passages)
        return {
            "train": {"tokens": np.delete(sequences, held_out.ravel(), axis=0)},
            "validation": {"tokens": sequences[np.delete(held_out, for_test, axis=0).ravel()]},
            "test": {"tokens": sequences[held_out[for_test].ravel()]},
        }

    def _collate(self, examples: Split) -> Batch:
        tokens = examples["tokens"].astype(np.int32)
        weights = np.ones((len(tokens), CONTEXT), np.float32)
        if "weights" in examples:  # Those of an evaluation batch, which mask its padding.
            weights *= examples["weights"][:, None]
        return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": weights}

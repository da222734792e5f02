"""A likeness of librispeech: CTC on the Free Spoken Digit Dataset (Zohar Jackson et al.)."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from .. import spec
from .audio import BANDS, log_mel, read_recordings, recordings_of
from .batches import Batch, Split
from .data import DataFile
from .layers import Dropout
from .metrics import edit_distance
from .suite import SuiteWorkload

FRAMES, WORDS = 80, 3  # An utterance joins two or three clips of one speaker.
# Each speaker says each digit 50 times. The data set's own test split is takes 0 to 4.
TAKES = {"train": range(15, 50), "validation": range(5, 15), "test": range(5)}
_STRIDE = 2


class SpeechModel(nn.Module):
    """This model has two strided convolutions with batch norm, and a residual LSTM."""

    @nn.compact
    def __call__(
        self, batch: Batch, train: bool, update_batch_norm: bool, dropout_rate: float
    ) -> tuple[jax.Array, jax.Array]:
        x, paddings = batch["inputs"]
        for _ in range(2):
            x, paddings = nn.Conv(64, (5,), _STRIDE, use_bias=False)(x), paddings[:, ::_STRIDE]
            spoken = paddings[..., None] == 0
            x = nn.relu(nn.BatchNorm(not update_batch_norm, momentum=0.9)(x, mask=spoken))
            x *= spoken.astype(x.dtype)
        x = nn.RNN(nn.OptimizedLSTMCell(64))(x) + x
        return nn.Dense(11)(Dropout()(nn.LayerNorm()(x), train, dropout_rate)), paddings


def _utterances(clips: dict[tuple[int, str, int], np.ndarray], takes: range, count: int) -> Split:
    rng = np.random.RandomState(takes.start)
    speakers = sorted({speaker for _, speaker, _ in clips})
    features, lengths = np.zeros((count, FRAMES, BANDS), np.float32), np.zeros(count, int)
    tokens = np.zeros((count, WORDS), np.float32)
    for row in range(count):
        speaker = speakers[row % len(speakers)]
        for word, (digit, take) in enumerate(rng.randint((10, len(takes)), size=(WORDS, 2))):
            clip, start = clips[digit, speaker, takes[take]][: FRAMES // 2], lengths[row]
            if start + len(clip) > FRAMES:
                break
            features[row, start : start + len(clip)] = clip
            tokens[row, word] = digit + 1  # 0 is CTC's blank.
            lengths[row] += len(clip)
    paddings = (np.arange(FRAMES) >= lengths[:, None]).astype(np.float32)
    # Noise of its own in each utterance keeps 2,100 clips from being learnt by heart.
    features += (
        0.5 * rng.standard_normal(features.shape).astype(np.float32) * (1 - paddings[..., None])
    )
    return {"inputs": (features, paddings), "targets": (tokens, (tokens == 0).astype(np.float32))}


class Workload(SuiteWorkload, name="fsdd"):
    """Like librispeech: convolutions, an LSTM and CTC on joined spoken digits."""

    files = (
        DataFile(
            "fsdd",
            "recordings.zip",
            "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/"
            "26eb9aaf76e81b692f806f9140c2d2777410d7a1.zip",
            "8fed8b0b058a7efa7544bbb3e8e98607ecdcbd47a2f0ea31139cab18a6b679c9",
            recordings_of,
        ),
    )
    model, output_layer, default_dropout = SpeechModel(), "Dense_0", 0.1
    target_metric_name, higher_is_better = "wer", False
    loss_type = spec.LossType.CTC_LOSS
    num_train_examples, num_validation_examples = 12_288, 1024
    num_eval_train_examples = num_test_examples = 128
    default_batch_size, eval_batch_size = 32, 128
    step_hint, eval_period_steps = 600, 10

    def _load(self, *contents: bytes) -> dict[str, Split]:
        clips = {}
        for name, samples in read_recordings(contents[0]).items():
            digit, speaker, take = name.removesuffix(".wav").split("_")
            clips[int(digit), speaker, int(take)] = log_mel(samples)
        sizes = (self.num_train_examples, self.num_validation_examples, self.num_test_examples)
        pairs = zip(TAKES.items(), sizes, strict=True)
        return {name: _utterances(clips, takes, size) for (name, takes), size in pairs}

    def example_batch(self, batch_size: int) -> Batch:
        """Returns a batch of the right shapes and dtypes, for tracing without the data."""
        features, words = (
            np.zeros((batch_size, FRAMES, BANDS), np.float32),
            np.ones((batch_size, WORDS), np.float32),
        )
        return {"inputs": (features, features[..., 0]), "targets": (words, 0 * words)}

    def loss_fn(
        self,
        label_batch: spec.Tensor,
        logits_batch: spec.Tensor,
        mask_batch: spec.Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, spec.Tensor]:
        """Returns the CTC loss, counted by words and without smoothing, as the official one is."""
        tokens, paddings = label_batch
        mask = jnp.ones(len(tokens)) if mask_batch is None else mask_batch
        each = optax.ctc_loss(*logits_batch, tokens.astype(jnp.int32), paddings) * mask
        return {
            "summed": each.sum(),
            "n_valid_examples": mask @ (1 - paddings).sum(1),
            "per_example": each,
        }

    def _measure(
        self, logits: spec.Tensor, batch: Batch, params: spec.ParameterContainer
    ) -> dict[str, jax.Array]:
        real = batch["weights"][:, None] > 0
        frames = jnp.where(real & (logits[1] == 0), logits[0].argmax(-1), 0)
        return {"frames": frames, "words": jnp.where(real, batch["targets"][0], 0)}

    def _summarize(self, measured: dict[str, np.ndarray]) -> dict[str, float]:
        frames, words = (np.concatenate(measured.pop(key)).tolist() for key in ("frames", "words"))
        heard = ([token for token, _ in itertools.groupby(row) if token] for row in frames)
        errors = map(edit_distance, heard, ([token for token in row if token] for row in words))
        return super()._summarize({**measured, "wer": np.array(list(errors))})

"""The zoo's kinds of example, made from the suite's data, and what all of its cases share."""

import collections
import math
import re
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ... import spec
from .. import adult, cmudict, digits, fashion, mnist, mri, shakespeare
from ..base import SmallWorkload
from ..batches import Batch, Split, cut, shuffled, size_of, take

SIDE, CONTEXT, WORDS, COMMON_WORDS, SYMBOLS = 14, 16, 8192, 256, 68
Example = tuple[np.ndarray, np.ndarray]  # An input and its target.


class Case(SmallWorkload):
    """This is the base of the zoo's workloads, which are judged by their validation loss."""

    source: ClassVar[type[SmallWorkload]]  # The workload whose files it reads.
    example: ClassVar[Example]
    chosen_batch_size = 64
    step_hint = 600
    target_metric_name, higher_is_better = "loss", False
    validation_target_value = test_target_value = -math.inf
    max_allowed_runtime_sec = 600
    num_train_examples = 10**9  # All that there are, unless a case sets fewer.
    num_validation_examples = eval_batch_size = 1024
    num_eval_train_examples = num_test_examples = 64
    output_layer = ""  # The roles find the head by themselves.

    def __init__(self) -> None:
        super().__init__()
        self.traces_rates = True
        self.files = self.source.files  # type: ignore[misc]
        self.default_batch_size = self.chosen_batch_size
        self.eval_period_steps = self.step_hint // 60

    def _examples(self, *contents: bytes) -> Split:
        return self.source()._load(*contents)["train"]

    def _load(self, *contents: bytes) -> dict[str, Split]:
        examples = self._examples(*contents)
        sizes = self.num_validation_examples, self.num_test_examples
        splits = cut(examples, size_of(examples) - sum(sizes), *sizes)
        splits["train"] = take(splits["train"], slice(self.num_train_examples))
        self.num_train_examples = size_of(splits["train"])
        return splits

    def example_batch(self, batch_size: int) -> Batch:
        """Returns a batch of the right shapes and dtypes, for tracing without the data."""
        inputs, targets = (np.zeros((batch_size, *x.shape), x.dtype) for x in self.example)
        return {"inputs": inputs, "targets": targets}

    def has_reached_test_target(self, eval_result: dict[str, float]) -> bool:
        """Returns true, since only the validation target counts."""
        return True


class Regression(Case):
    """This is the base of the cases with a mean squared error."""

    loss_type = spec.LossType.MEAN_SQUARED_ERROR

    def _losses(self, labels: jax.Array, logits: jax.Array, label_smoothing: float) -> jax.Array:
        return jnp.square(logits - labels).reshape(len(labels), -1).mean(1)

    def _measure(self, logits: spec.Tensor, batch: Batch, params: object) -> dict[str, jax.Array]:
        return {}


class Clothes(Case):
    """Fashion-MNIST at half its resolution."""

    source: ClassVar[type[SmallWorkload]] = fashion.Workload
    example: ClassVar[Example] = np.zeros((SIDE, SIDE), np.float32), np.zeros((), np.int32)
    num_validation_examples = eval_batch_size = 4096

    def _examples(self, *contents: bytes) -> Split:
        examples = super()._examples(*contents)
        pixels = examples["inputs"]
        halved = sum(pixels[:, i::2, j::2, 0] for i, j in np.ndindex(2, 2)) / 4
        return {**examples, "inputs": halved}


class Digits(Clothes):
    """MNIST at half its resolution."""

    source = mnist.Workload


class Pictures(Regression, Clothes):
    """Each picture is its own target."""

    example = Clothes.example[0], Clothes.example[0]
    num_validation_examples = eval_batch_size = 1024

    def _examples(self, *contents: bytes) -> Split:
        return dict.fromkeys(("inputs", "targets"), super()._examples(*contents)["inputs"])


class Characters(Case):
    """Tiny Shakespeare, in pieces of 16 characters."""

    source: ClassVar[type[SmallWorkload]] = shakespeare.Workload
    example = np.zeros(CONTEXT, np.int32), np.zeros(CONTEXT, np.int32)
    num_validation_examples = eval_batch_size = 256

    def _examples(self, *contents: bytes) -> Split:
        examples = super()._examples(*contents)
        return shuffled({name: x.reshape(-1, CONTEXT) for name, x in examples.items()})


class Pronunciations(Characters):
    """A word's letters and the start of its sounds, as one sequence whose next symbol is asked."""

    source = cmudict.Workload

    def _examples(self, *contents: bytes) -> Split:
        words = self.source()._load(*contents)["train"]
        joined = np.hstack([words["inputs"], words["targets"]])
        order = np.argsort(joined == 0, axis=1, kind="stable")  # The padding goes to the end.
        tokens = np.take_along_axis(joined, order, axis=1)[:, : CONTEXT + 1]
        weights = (tokens[:, 1:] > 0).astype(np.float32)
        return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": weights}


class Words(Case):
    """Three words of Shakespeare, and the next one where that is a common word."""

    source = shakespeare.Workload
    example = np.zeros(3, np.int32), np.zeros((), np.int32)
    num_validation_examples = eval_batch_size = 4096

    def _examples(self, *contents: bytes) -> Split:
        words = re.findall(r"[a-z']+|[.,:;?!]", contents[0].decode().lower())
        ranks = {w: n for n, (w, _) in enumerate(collections.Counter(words).most_common())}
        ids = np.minimum([ranks[word] for word in words], WORDS - 1).astype(np.int32)
        rows = np.lib.stride_tricks.sliding_window_view(ids, 4)
        rows = rows[rows[:, -1] < COMMON_WORDS]
        return shuffled({"inputs": rows[:, :-1], "targets": rows[:, -1]})


class Voxels(Regression):
    """A point of three neighbouring MRI slices, between -1 and 1, and their brightness there."""

    source = mri.Workload
    example = np.zeros(2, np.float32), np.zeros(3, np.float32)
    num_validation_examples = eval_batch_size = 4096

    def _examples(self, *contents: bytes) -> Split:
        slices = np.frombuffer(contents[0], np.uint8, offset=352).reshape(181, 217, 181)[88:91]
        points = np.mgrid[-1:1:217j, -1:1:181j].reshape(2, -1).T.astype(np.float32)
        return shuffled({"inputs": points, "targets": slices.reshape(3, -1).T / np.float32(128)})


class Census(Regression):
    """Adult's categories, and the person's age and weekly hours, which are not standardised."""

    source = adult.Workload
    example = np.zeros(10, np.int32), np.zeros(2, np.float32)
    num_validation_examples = eval_batch_size = 4096

    def _examples(self, *contents: bytes) -> Split:
        rows = np.array(adult._rows(contents[0]))
        columns = rows[:, [1, 3, 5, 6, 7, 8, 9, 10, 13, 14]].T
        ids = np.stack([np.unique(column, return_inverse=True)[1] for column in columns], 1)
        ids += np.cumsum([0, *ids.max(0)[:-1] + 1])
        return {"inputs": ids.astype(np.int32), "targets": rows[:, [0, 12]].astype(np.float32)}


class Teacher(Regression):
    """Gaussian inputs, and the outputs of a fixed random network, without noise."""

    source = digits.Workload  # It has no files.
    example = np.zeros(16, np.float32), np.zeros(4, np.float32)

    def _examples(self, *contents: bytes) -> Split:
        normal = np.random.RandomState(0).standard_normal
        inputs = normal((50_000, 16))
        targets = np.tanh(inputs @ normal((16, 24)) / 2) @ normal((24, 4)) / 2
        return {"inputs": inputs.astype(np.float32), "targets": targets.astype(np.float32)}

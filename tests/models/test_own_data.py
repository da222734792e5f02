"""A user's data is read as it is meant, or refused before training."""

import itertools
import sys
import tracemalloc

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim import api
from algoperf_shim.errors import ShimError
from algoperf_shim.workloads import make_workload
from algoperf_shim.workloads.own import sources
from algoperf_shim.workloads.own.arrays import as_split
from algoperf_shim.workloads.own.dataset import read_dataset

pytestmark = pytest.mark.usefixtures("other_peoples_code")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4)).astype(np.float32)
Y = X.argmax(1)
FRAME = pd.DataFrame(X, columns=list("abcd"))
TOKENS = RNG.integers(0, 4, (20, 12))
CROSS_ENTROPY = optax.softmax_cross_entropy_with_integer_labels


def read(data, validation=(X, Y), test=None, needs_length=True):
    return read_dataset(data, validation, test, needs_length)


@given(st.permutations("abcd"), st.permutations("abcd"))
def test_columns_are_matched_by_name_in_every_split_and_batch(one, other):
    batches = [(FRAME[:30], FRAME[:30]), (FRAME[30:][one], FRAME[30:][other])]
    for data in (batches, (FRAME, FRAME)):
        found = read(data, (FRAME[one], FRAME[other]), test=[(FRAME[other], FRAME[one])])
        for split in found.splits.values():
            np.testing.assert_array_equal([split["inputs"], split["targets"]], [X, X])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [("abcd", "abce", r"lacks \['d'\] and adds \['e'\]"), ("aabc", "abca", "named 'a'")],
)
def test_columns_that_cannot_be_matched_are_named(first, second, message):
    data, validation = ((FRAME.set_axis(list(names), axis=1), Y) for names in (first, second))
    with pytest.raises(ShimError, match=message):
        read(data, validation)


WHOLE = ["bool", "boolean", "int64", "Int64", "UInt8", "category", "Sparse[int]"]


@given(st.lists(st.sampled_from([*WHOLE, "float32", "Float64"]), min_size=1, max_size=4))
def test_columns_of_any_numeric_dtype_keep_their_values(dtypes):
    bits = (X[:, : len(dtypes)] > 0).astype(int)
    frame = pd.DataFrame(bits).astype(dict(enumerate(dtypes)))
    split = as_split((frame, pd.Series(Y, dtype="Int64")), "data", {})
    np.testing.assert_array_equal(split["inputs"], bits)
    assert (split["inputs"].dtype.kind in "biu") == set(dtypes).issubset(WHOLE)
    assert split["targets"].dtype == np.int32


@pytest.mark.parametrize("value", ["Ulm", pd.Timestamp(2020, 1, 1), pd.Timedelta(days=1)])
def test_a_column_that_holds_no_numbers_is_named(value):
    with pytest.raises(ShimError, match=r"column 'extra', holds .* Encode them"):
        read((FRAME.assign(extra=value), Y))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_a_sparse_matrix_is_read_unless_it_would_fill_the_memory(kind):
    for data in ((kind(X), Y), [(kind(X[:9]), Y[:9]), (kind(X[9:]), Y[9:])]):
        np.testing.assert_array_equal(read(data).splits["train"]["inputs"], X)
    with pytest.raises(ShimError, match=r"would take 240\.0 GB"):
        read((kind((60, 10**9)), Y))


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_of_any_number_of_batches_is_read(count, kind):
    found = read([kind(x) for x in zip(np.split(X, count), np.split(Y, count), strict=True)])
    np.testing.assert_array_equal(found.splits["train"]["inputs"], X)
    assert found.batch_size == 60 // count


@given(st.sets(st.integers(0, 59), min_size=1, max_size=5), st.sampled_from([np.nan, 1e300]))
def test_rows_that_are_not_finite_are_refused_by_number(rows, value):
    spoiled = X.astype(float)
    spoiled[list(rows), 2] = value
    message = f"NaN or infinity in rows? {', '.join(map(str, sorted(rows)))}, counting"
    with pytest.raises(ShimError, match=f"data: inputs holds {message}"):
        read((spoiled, Y), validation=0.5)
    with pytest.raises(ShimError, match=f"test: targets holds {message}"):
        read((X, X), (X, X), test=(X, spoiled))


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "Float32", "category"])
def test_a_missing_value_of_pandas_is_refused_by_number(dtype):
    column = pd.Series([1] * 50 + [None] * 10).astype(dtype)
    with pytest.raises(ShimError, match="rows 50, 51, 52, 53, 54 and 5 more"):
        read((FRAME.assign(d=column), Y))


def test_nan_late_in_an_iterator_is_refused_before_every_run(shim, tmp_path):
    spoiled = X.copy()
    spoiled[7] = np.nan
    data = iter([(X, Y)] * 200 + [(spoiled, Y)])
    workload = make_workload(nn.Dense(4), CROSS_ENTROPY, data, validation=(X, Y), steps=5)
    for _ in range(2):
        with pytest.raises(ShimError, match="in row 12007,"):
            api.run("adamw", workload)
    assert not list(tmp_path.iterdir())


class Loader:
    """It gives so many batches, or no end of them, whatever its `len` says."""

    def __init__(self, length, batches=None, size=60):
        self.length, self.batches, self.size, self.given = length, batches, size, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        for _ in itertools.islice(itertools.count(), self.batches):
            self.given += 1
            assert self.given < 2000, "It is still being read."
            yield X[: self.size], Y[: self.size]


@pytest.fixture
def low_limits(monkeypatch):
    limits = {"HEAD_EXAMPLES": 60, "MOST_EXAMPLES": 600, "MOST_BATCHES": 100}
    for name, value in limits.items():
        monkeypatch.setattr(sources, name, value)


@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize("length", [None, 0, 50, 10**6, sys.maxsize, 10**30])
@pytest.mark.parametrize("size", [0, 1, 60])
def test_an_endless_source_is_refused_whatever_its_len(length, size):
    for arguments in (
        {"data": Loader(length, size=size)},
        {"data": Loader(length, size=size), "validation": 0.1},
        {"data": (X, Y), "validation": Loader(length, size=size)},
    ):
        with pytest.raises(ShimError, match="goes on past" if size else "only empty batches"):
            read(**arguments)


@pytest.mark.usefixtures("low_limits")
def test_a_long_source_that_keeps_to_its_len_is_read_to_its_end():
    assert read(Loader(50, batches=50)).length == 50 * 60
    assert read([(X, Y)] * 150).length == 150 * 60


def test_an_endless_iterator_does_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(sources, "MOST_BYTES", 2**20)
    numbered = ((np.full((64, 1024), n, np.float32), np.zeros(64)) for n in itertools.count())
    stream = sources.Stream(numbered, "data", {})

    def numbers(count):
        return [x["inputs"][0, 0] for x in itertools.islice(stream.batches(64, [0], ()), count)]

    tracemalloc.start()
    assert numbers(400) == list(range(400))  # That is 100 MiB.
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5 * 2**20 and numbers(4) == [0, 1, 2, 3]
    with pytest.raises(ShimError, match=r"past its first 4 batches\. Pass a function"):
        numbers(5)


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        x = nn.Embed(4, 8)(inputs["tokens"])
        x += nn.MultiHeadDotProductAttention(2)(x, mask=nn.make_causal_mask(inputs["mask"]))
        return nn.Dense(4, kernel_init=nn.initializers.zeros)(x)


ROWS = [{"tokens": row, "mask": np.ones(12), "labels": row} for row in TOKENS]
IMAGES = RNG.normal(size=(20, 12, 12, 3))
SEQUENCES = [(x, x.argmax(-1)) for x in IMAGES[:, 0]]


@pytest.mark.parametrize(
    ("model", "examples"),
    [
        pytest.param(nn.Dense(4), list(zip(X, Y, strict=True)), id="one label"),
        pytest.param(nn.Dense(4), [(x, np.eye(3)[0]) for x in X], id="one-hot"),
        pytest.param(nn.Embed(4, 4), [(row, row) for row in TOKENS], id="tokens"),
        pytest.param(Decoder(), ROWS, id="tokens and a mask"),
        pytest.param(nn.Conv(4, (3, 3)), [(x, x.argmax(-1)) for x in IMAGES], id="segmentation"),
        pytest.param(nn.RNN(nn.GRUCell(4)), SEQUENCES, id="recurrent"),
        pytest.param(nn.Conv(4, (3,), kernel_dilation=2), SEQUENCES, id="dilated"),
        pytest.param(nn.Conv(4, (2,), padding="CAUSAL", kernel_dilation=4), SEQUENCES, id="causal"),
    ],
)
def test_single_examples_are_not_taken_for_batches(model, examples):
    with pytest.raises(ShimError, match="group the items into batches"):
        make_workload(model, CROSS_ENTROPY, examples)


@pytest.mark.parametrize("model", [nn.Dense(4), (lambda key: jnp.ones(()), lambda p, x: x[:, 1:])])
def test_a_model_that_fails_on_single_examples_gets_a_refusal(model):
    with pytest.raises(ShimError, match="first axis of each array"):
        make_workload(model, optax.squared_error, [(x, x) for x in X])


def centred(params, x):
    return params * (x - x.mean(tuple(range(x.ndim - 1))))


def against_the_batch(params, x):
    return params * jnp.einsum("ai,bi,bj->aj", x, x, x)


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (Decoder(), {"tokens": TOKENS, "mask": np.ones((20, 12)), "labels": TOKENS}),
        (nn.Embed(4, 4), (TOKENS[:, :1], TOKENS[:, 1:2])),
        ((lambda key: jnp.ones(()), centred), (X, Y)),
        ((lambda key: jnp.ones(()), against_the_batch), (X, Y)),
    ],
)
def test_batches_are_accepted_even_if_the_model_mixes_their_examples(model, batch):
    workload = make_workload(model, CROSS_ENTROPY, [batch], validation=batch)
    assert workload.num_train_examples == workload.num_validation_examples

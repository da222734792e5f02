"""The digest of a workload's data follows the data, and nothing else."""

import itertools
import threading

import flax.linen as nn
import numpy as np
import optax
import pytest

from algoperf_shim.errors import ShimError
from algoperf_shim.workloads import builtin, data_digest, digests, digits, make_workload
from algoperf_shim.workloads.own import stream_digest

from ..toy import Toy, make_batch

pytestmark = pytest.mark.usefixtures("other_peoples_code")

X = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int32)
ONE_WRONG = np.append(Y[:-1], 1 - Y[-1]).astype(np.int32)
RNG = np.random.default_rng(1)  # It goes on from one reading to the next, as an unseeded one does.


def made(data, validation=(X[:20], Y[:20])):
    loss = optax.softmax_cross_entropy_with_integer_labels
    return make_workload(nn.Dense(2), loss, data, validation=validation, steps=10)


def digest(data, **arguments):
    return data_digest(made(data, **arguments), data_dir=None)


def loader(labels=Y, size=50, shuffles=False, noise=0.0, drops_last=False):
    def batches():
        order = RNG.permutation(len(X)) if shuffles else np.arange(len(X))
        for start in range(0, len(X) - drops_last * (size - 1), size):
            rows = order[start : start + size]
            yield X[rows] + noise * RNG.normal(size=(len(rows), 4)), labels[rows]

    return batches


def test_every_byte_of_an_array_counts_also_after_a_change_in_place():
    inputs, labels = np.zeros((50_000, 100), np.float32), np.zeros(50_000, np.int32)
    workload = made((inputs, labels), validation=(inputs[:8], labels[:8]))
    before = data_digest(workload, None)
    inputs[12_345, 67] = 1
    assert data_digest(workload, None) != before
    inputs[12_345, 67] = 0
    assert data_digest(workload, None) == before


@pytest.mark.parametrize("validation", [0.1, (X[:20], Y[:20])], ids=["fraction", "arrays"])
def test_a_streams_training_data_counts_and_its_order_does_not(validation):
    forms = (loader(), loader(size=64, shuffles=True), list(loader()()), loader()())
    (expected,) = {digest(data, validation=validation) for data in forms}
    assert digest(loader(ONE_WRONG, shuffles=True), validation=validation) != expected


def test_a_stream_is_read_as_it_is_now():
    labels = Y.copy()
    workload = made(loader(labels))
    before = data_digest(workload, None)
    labels[-1] = 1 - labels[-1]
    assert data_digest(workload, None) != before


@pytest.mark.parametrize("shuffles", [False, True])
def test_of_an_augmented_stream_the_targets_count(shuffles):
    first, again, other = (digest(loader(y, shuffles=shuffles, noise=1)) for y in (Y, Y, ONE_WRONG))
    assert first == again != other


@pytest.mark.parametrize("size", [199, 64])
def test_a_dropped_last_batch_leaves_the_digest_stable(size):
    data = loader(size=size, shuffles=True, drops_last=True)
    workload = made(data)
    (stable,) = {data_digest(workload, None) for _ in range(30)}
    assert digest(data, validation=(X[:20], 1 - Y[:20])) != stable
    assert digest(data, validation=0.2) == digest(data, validation=0.2)


def test_validation_from_a_stream_counts_in_any_order():
    sources = (loader(shuffles=True), loader(shuffles=True)(), loader(ONE_WRONG))
    first, again, other = (digest((X, Y), validation=source) for source in sources)
    assert first == again != other
    assert len({digest((X, Y), validation=loader(noise=1)) for _ in range(2)}) == 1


def test_the_end_of_a_long_stream_counts_and_the_start_of_an_endless_one(monkeypatch):
    monkeypatch.setattr(stream_digest, "MOST_EXAMPLES", 20_000)

    def long(last):
        return lambda: [(X, Y)] * 60 + [(X, last)]

    assert digest(long(Y)) != digest(long(ONE_WRONG))
    endless = made(lambda: itertools.repeat((X, Y)))
    assert data_digest(endless, None) == data_digest(endless, None)
    assert digest(itertools.repeat((X, Y))) == data_digest(endless, None)
    assert digest(itertools.repeat((X, ONE_WRONG))) != data_digest(endless, None)


def test_a_stream_that_fails_late_says_where():
    def broken():
        yield from [(X, Y)] * 60
        raise OSError("gone")

    with pytest.raises(ShimError, match="data fails after 12000 examples, with OSError: gone"):
        digest(broken)


def test_ours_are_known_by_their_checksums_without_reading(tmp_path):
    names = ("small_lm", "shakespeare", "small_wmt", "dictionary_lm_32_batch8")
    found = [data_digest(builtin(name), str(tmp_path)) for name in names]
    assert found[0] == found[1] and len(set(found)) == 3


def test_a_subclass_of_ours_is_known_by_what_it_loads():
    inputs = X.copy()

    class Mine(digits.Workload):
        def _load(self):
            split = {"inputs": inputs.copy(), "targets": Y}
            return {"train": split, "validation": split}

    workload = Mine()
    workload.splits("")
    before = data_digest(workload, None)
    inputs[-1] = 0
    assert data_digest(workload, None) != before


def with_queue(queue):
    class Own(Toy):
        def _build_input_queue(self, data_rng, split, data_dir, global_batch_size):
            return queue(split)

    return data_digest(Own(), None)


def test_a_users_class_is_known_by_the_batches_on_which_two_readings_agree():
    def numbered(train=0, validation=0):
        start = {"train": train, "validation": validation}
        return lambda split: map(make_batch, itertools.count(start[split]))

    def noisy(labels):
        return lambda split: ({"inputs": x, "targets": y} for x, y in loader(labels, noise=1)())

    queues = (numbered(), numbered(train=1), numbered(validation=1), noisy(Y), noisy(ONE_WRONG))
    found = [with_queue(queue) for queue in queues]
    assert len(set(found)) == len(queues) and found == [with_queue(queue) for queue in queues]


def test_a_queue_that_fails_or_blocks_is_left_out(monkeypatch):
    failing = with_queue(lambda split: 1 / 0)
    monkeypatch.setattr(digests, "_PATIENCE_SEC", 0.01)
    released = threading.Event()
    assert with_queue(lambda split: released.wait()) == failing
    released.set()

"""The seven workloads, on their real data."""

import functools
import itertools
import json
import statistics

import jax
import numpy as np
import pytest

from algoperf_shim import spec, workloads
from algoperf_shim.errors import ShimError
from algoperf_shim.results.targets import SUITE_FILE
from algoperf_shim.workloads import cmudict, fsdd, graphs, mri
from algoperf_shim.workloads.batches import size_of

from ..support import Run, assert_close

pytestmark = pytest.mark.once
KEY = jax.random.PRNGKey(0)
ENTRIES = json.loads(SUITE_FILE.read_text())


@functools.cache
def loaded(name, data_dir):
    workload = workloads.builtin_class(name)()
    try:
        workload.splits(data_dir)
    except ShimError as error:
        if name == "fashion":  # It comes from a system package.
            pytest.skip(str(error))
        raise
    return workload


@pytest.mark.parametrize("name", workloads.SUITE)
def test_the_target_is_the_median_of_a_tuned_run_that_is_not_at_an_edge(name):
    entry, cls = ENTRIES[name], workloads.builtin_class(name)
    assert cls.validation_target_value == statistics.median(entry["validation_by_seed"])
    assert entry["steps"] == int(0.75 * cls.step_hint) and entry["tuning_trials"] >= 16
    assert all(
        low < entry["hparams"][key] < high for key, (low, high) in entry["ranges_tried"].items()
    )
    assert cls.eval_period_steps <= cls.step_hint / 60


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.SUITE)
def test_splits_have_their_stated_sizes_and_share_no_input(name, data_dir):
    workload = loaded(name, data_dir)
    splits = {key: workload.splits(data_dir)[key] for key in ("train", "validation", "test")}
    assert {k: size_of(s) for k, s in splits.items()} == {
        k: getattr(workload, f"num_{k}_examples") for k in splits
    }
    inputs = (
        {row.tobytes() for row in jax.tree.leaves(split["inputs"])[0]} for split in splits.values()
    )
    assert not any(a & b for a, b in itertools.combinations(inputs, 2))

    def layout(batch):
        return jax.tree.map(lambda x: (x.shape, x.dtype), batch)

    assert layout(next(workload._build_input_queue(KEY, "train", data_dir, 8))) == layout(
        workload.example_batch(8)
    )


def test_slices_and_takes_of_different_splits_are_apart():
    for first, second in itertools.combinations(mri.SLABS.values(), 2):
        assert abs(np.subtract.outer(first, second)).min() > 5
    assert sorted(itertools.chain(*fsdd.TAKES.values())) == list(range(50))


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.SUITE)
@pytest.mark.optimized
def test_it_learns_and_evaluation_is_independent_of_its_batch_size(name, data_dir):
    workload = loaded(name, data_dir)
    queue = workload._build_input_queue(KEY, "train", data_dir, workload.default_batch_size)
    keys = {"learning_rate": 0.01, "warmup_steps": 5, "dropout_rate": 0.1, "label_smoothing": 0.1}
    run = Run("nadamw", keys, workload, lambda _: next(queue))

    def evaluate(size):
        return workload._eval_model_on_split(
            "validation", 0, size, run.params, run.model_state, KEY, data_dir
        )

    before = evaluate(workload.eval_batch_size)
    run.train(80)
    after, metric = evaluate(workload.eval_batch_size), workload.target_metric_name
    assert (
        after["loss"] < before["loss"]
        and (after[metric] > before[metric]) == workload.higher_is_better
    )
    assert evaluate(1000) == pytest.approx(after, rel=2e-3)
    assert all(key.islower() for key in workload.model_params_types)
    assert any(map(workload.is_output_params, run.params))


@pytest.mark.slow
def test_cached_decoding_equals_feeding_the_output_back():
    workload = cmudict.Workload()
    params, _ = workload.init_model_fn(KEY)
    letters = np.random.default_rng(0).integers(2, 28, (8, cmudict.LENGTH))
    sounds = jax.jit(cmudict.translate)(params, letters)
    batch = {"inputs": letters, "targets": sounds}
    logits, _ = workload.model_fn(params, batch, None, spec.ForwardPassMode.EVAL, KEY, False)
    assert_close(logits.argmax(-1), sounds)


def test_molecules_are_packed_side_by_side_and_one_too_many_is_left_out():
    molecules = graphs.read_molecules(["CCO", "c1ccccc1", "C" * 300])
    packed, fits = molecules.pack(np.array([1, 0, 2]))
    assert fits.tolist() == [True, True, False]
    assert (packed.n_node.tolist(), packed.n_edge.tolist()) == ([6, 3, 0], [12, 4, 0])
    ethanol = set(
        zip(packed.senders[12:16].tolist(), packed.receivers[12:16].tolist(), strict=True)
    )
    assert ethanol == {(6, 7), (7, 6), (7, 8), (8, 7)}
    assert packed.nodes[:9, :3].sum(0).tolist() == [8, 0, 1] and not packed.nodes[9:].any()

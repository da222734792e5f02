"""The host's buffer of examples gives back what it was given, bit for bit, within its capacity."""

import collections

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from submissions import sharding
from submissions.core.features.echo.buffer import Buffer
from submissions.core.features.echo.control import free_bytes

ODD = [0.0, -0.0, 1.0, -1.0, 0.5, 255.0, 256.0, 32767.0, -32768.0, 32768.0, np.nan, np.inf, 1e-40]
runs = st.lists(st.tuples(st.sampled_from(ODD), st.integers(0, 4200)), min_size=1, max_size=4)
DTYPES = [np.float32, np.int32, np.uint8, np.bool_, ml_dtypes.bfloat16]


def row_of(runs, width, dtype):
    row = np.full(width, runs[0][0], np.float32)
    for value, start in runs[1:]:
        row[start % width :] = value
    with np.errstate(invalid="ignore"):
        return row.astype(dtype)


def rows_of(batch):
    leaves = map(np.asarray, jax.tree.leaves(batch))
    return sorted(zip(*([row.tobytes() for row in leaf] for leaf in leaves), strict=True))


@pytest.mark.devices
@pytest.mark.parametrize("on_devices", [False, True])
@settings(max_examples=25)
@given(st.lists(runs, min_size=4, max_size=4), st.sampled_from([6, 4200]), st.sampled_from(DTYPES))
def test_any_rows_come_back_bit_for_bit_with_their_partners(on_devices, rows, width, dtype):
    inputs = np.stack([row_of(runs, width, dtype) for runs in rows]).reshape(4, 2, -1)
    batch = {"inputs": (inputs,), "targets": np.arange(4, dtype=np.int32)}
    batch = jax.device_put(batch, sharding.batch_sharded()) if on_devices else batch
    (buffer := Buffer()).add(batch, 1)
    drawn = buffer.draw(np.random.default_rng(0))
    assert rows_of(drawn) == rows_of(batch)
    for old, new in zip(jax.tree.leaves(batch), jax.tree.leaves(drawn), strict=True):
        assert (type(new), new.shape, new.dtype) == (type(old), old.shape, old.dtype)
        assert not on_devices or new.sharding.is_equivalent_to(old.sharding, old.ndim)


def test_padded_whole_numbers_take_two_bytes_each_and_a_mask_none():
    padding = np.arange(20_000)[None] >= np.full((4, 1), 12_000)
    audio = np.where(padding, 0, np.random.default_rng(0).integers(-9000, 9000, padding.shape))
    (buffer := Buffer()).add({"inputs": (audio.astype("f"), padding.astype("f"))}, 1)
    assert buffer.nbytes / 4 == pytest.approx(2 * 12_000, rel=0.04)


def test_it_mixes_the_last_batches_and_evens_out_their_uses():
    buffer, rng, uses = Buffer(), np.random.default_rng(0), collections.Counter()
    reused = np.zeros(32, int)  # A loader may fill one array again and again.
    for number in range(200):
        reused[:] = 32 * number + np.arange(32)
        buffer.add({"ids": reused}, 20)
        for _ in range(3):
            ids = buffer.draw(rng)["ids"]
            assert (
                len(set(ids)) == 32 and number - 20 < ids.min() // 32 and ids.max() // 32 <= number
            )
            uses.update(ids.tolist())
    assert len(set(ids // 32)) > 6
    counts = [uses[example] for example in range(32 * 50, 32 * 150)]
    assert (
        np.mean(counts) == pytest.approx(3, abs=0.05) and np.var(counts) < 1
    )  # By chance it is 3.


def test_batches_without_a_common_axis_are_echoed_whole_and_odd_ones_not_at_all():
    def graph(number, nodes=1500):
        return {
            "nodes": np.full((nodes, 2), number, "f"),
            "ends": np.arange(7) + number,
            "n": number,
        }

    buffer, rng = Buffer(), np.random.default_rng(0)
    for batch in (graph(1), graph(2), graph(3, nodes=5)):
        buffer.add(batch, 5)
    drawn = [buffer.draw(rng) for _ in range(6)]
    assert sorted(batch["n"] for batch in drawn) == [1, 1, 1, 2, 2, 2]
    for batch in drawn:
        jax.tree.map(np.testing.assert_array_equal, batch, graph(batch["n"]))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8_192_000),
        ({"memory.max": "max", "memory.current": "5"}, 8_192_000),
        ({"memory.max": "900", "memory.current": "500", "memory.stat": "inactive_file 100"}, 500),
        (
            {
                "memory.max": "900",
                "memory.current": "900",
                "memory.stat": "active_anon 50\ninactive_file 100\nactive_file 600",
            },
            700,
        ),
        ({"job/memory.max": "900", "job/memory.current": "950", "job/step/memory.max": "max"}, 0),
        (
            {
                "memory/slurm/memory.limit_in_bytes": "700",
                "memory/slurm/memory.usage_in_bytes": "1",
            },
            699,
        ),
    ],
)
def test_free_memory_is_within_the_limit_of_any_group(tmp_path, files, expected):
    system = {
        "proc/meminfo": "MemTotal:  9000 kB\nMemAvailable:   8000 kB",
        "proc/self/cgroup": "4:memory:/slurm/uid\n0::/job/step",
    }
    for name, text in (system | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert free_bytes(tmp_path) == expected

"""A log of absurd size gets a refusal that names it."""

import os
from unittest import mock

import pytest

from algoperf_shim.errors import ShimError
from algoperf_shim.files import read_json
from algoperf_shim.results.logs import read_logs

from .logs import write_run


@pytest.fixture
def trial(tmp_path):
    return write_run(tmp_path / "logs", "mine", 0, [(1, 0.1, 2.0), (10, 0.95, 0.5)])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("score", "eval_measurements.csv"),
        ("compare", "outcome.json"),
        ("report", "measurements.csv"),
    ],
)
def test_a_huge_file_is_refused_unread(shim, trial, command, name):
    (trial / name).touch()
    os.truncate(trial / name, 2**36)  # It is sparse, and takes no room on the disk.
    assert f"{name} has 64.0 GiB" in shim(command, "logs", status=2)


def test_a_log_that_fills_the_memory_is_refused(shim, trial):
    with mock.patch("csv.reader", side_effect=MemoryError):
        printed = shim("score", "logs", status=2)
    assert "eval_measurements.csv is too large for the free memory" in printed


def test_json_that_is_nested_too_deeply_is_damaged(tmp_path, trial):
    (trial / "identity.json").write_text("[" * 10**6)
    assert "is damaged" in str(read_logs(tmp_path / "logs").problems)
    with pytest.raises(ShimError, match="is damaged"):
        read_json(trial / "identity.json")

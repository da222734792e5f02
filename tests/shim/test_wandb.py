"""--use_wandb, in W&B's offline mode."""

import json
import struct
import sys
from pathlib import Path

import pytest

from ..support import ROOT, read_csv

RUN = ("run", f"--workload={ROOT / 'tests' / 'line.py'}", "--use_wandb", "--max_global_steps=5")
BLOCK, HEADER = 32768, 7


def records(path):
    """W&B's file is a LevelDB log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        at += -at % BLOCK if -at % BLOCK < HEADER else 0
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(record)
            record = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
@pytest.mark.once
def test_each_trial_is_a_run_with_every_row_of_its_log(shim, tmp_path, monkeypatch):
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
    wandb = pytest.importorskip("wandb", reason="it needs the extra `wandb`")
    try:
        shim(*RUN, "--num_tuning_trials=2", "--overwrite")
    finally:
        wandb.teardown()
    for number in (1, 2):
        trial = Path(f"experiments/nadamw/line_jax/trial_{number}")
        (file,) = trial.glob("wandb/offline-run-*/*.wandb")
        found = list(records(file))
        run = next(record.run for record in found if record.HasField("run"))
        assert set(run.tags) == {"line", "jax"}
        configuration = json.loads((trial / "hparams.json").read_text())
        assert configuration.items() <= values(run.config.update).items()
        logged = [values(record.history.item) for record in found if record.HasField("history")]
        written = [
            {k: float(v) for k, v in r.items() if v} for r in read_csv(trial / "measurements.csv")
        ]
        assert [{k: v for k, v in row.items() if k[0] != "_"} for row in logged] == written


def test_without_the_extra_it_says_what_to_install(shim, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    for command in (RUN, ("study", "--use_wandb"), ("tune", "--use_wandb")):
        assert "pip install '.[wandb]'" in shim(*command, status=2)
    assert not list(tmp_path.iterdir())

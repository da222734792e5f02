"""`python -m benchmarks.gpu`, rehearsed at a tiny size on the CPU."""

import json
import signal

import numpy as np
import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import agreement
from benchmarks.gpu.progress import PROBLEM, Part

from .support import python

# Runs the command as on a machine that has only jax, flax, optax, numpy and what those install.
WITH_FEW_PACKAGES = """
import runpy, sys
missing = "chex crc32c filelock jinja2 matplotlib ml_collections msgspec pandas pooch requests"
missing += " sklearn tabulate tensorboardX torch"
import flax.linen, optax
sys.modules.update({name: None for name in missing.split() if name not in sys.modules})
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def saved_rows(folder):
    """Returns each part's rows, in one list for all its cases."""
    parts = json.loads((folder / "results.json").read_text())["rows"]
    return [[row for rows in cases.values() for row in rows] for cases in parts.values()]


@pytest.mark.slow
@pytest.mark.once
def test_the_first_three_parts_run_through_the_accelerators_two_programs(tmp_path):
    flags = ["--tiny", "--submissions=kl_soap", f"--output_dir={tmp_path}"]
    printed = python("-c", WITH_FEW_PACKAGES, *flags)
    agreements, (cost,), precisions = saved_rows(tmp_path)

    assert [row["Precision"] for row in agreements] == ["float32", "bfloat16", "fp8_hybrid"]
    for row in agreements:
        assert row["Programs"] == "compute_gradients, apply_gradients"
        assert row["Last loss"] < 0.9 * row["First loss"]
        assert 0 < row["Largest entry of QᵀQ − I"] < 1e-5
        assert row["Failed Cholesky"] == 0 and PROBLEM not in row
    assert cost["Update here, ms"] > 0 and cost["Estimate for four A100s, ms"] > 0
    assert len(precisions) == 3 and all(row["Step, ms"] > 0 for row in precisions)
    assert (tmp_path / "results.md").read_text("utf-8") in printed


@pytest.mark.slow
@pytest.mark.once
def test_the_fourth_part_races_sprint_against_muon(tmp_path):
    words = np.random.default_rng(0).choice(["to", "be", "or", "not", "that", "is"], size=50_000)
    text = tmp_path / "words.txt"
    text.write_text(" ".join(words))
    flags = ["--tiny", "--parts=4", f"--text={text}", f"--output_dir={tmp_path}"]
    assert command.main(flags) == command.DONE
    ((row,),) = saved_rows(tmp_path)
    assert (row["entry"], row["rival"]) == ("sprint", "muon") and row["speedup"] > 0
    assert list((tmp_path / "race").rglob("measurements.csv"))


def test_it_goes_on_after_its_time_limit_and_retries_failures_last(tmp_path, monkeypatch):
    calls = []

    def case(name):
        def measure():
            calls.append(name)
            if calls.count(name) == 1 and name == "broken":
                raise RuntimeError("out of memory")
            if calls.count(name) == 1 and name == "long":
                assert signal.getitimer(signal.ITIMER_REAL)[0] > 0
                signal.raise_signal(signal.SIGALRM)  # As the timer would.
            return [{"Value": 1.5}]

        return measure

    cases = {name: case(name) for name in ("quick", "broken", "long")}
    monkeypatch.setattr(command, "make_part", lambda *_: Part(title="Part", cases=cases))
    flags = ["--parts=1", "--time_limit=3600", f"--output_dir={tmp_path}"]

    assert command.main(flags) == command.UNFINISHED
    assert saved_rows(tmp_path) == [[{"Value": 1.5}, {PROBLEM: "RuntimeError: out of memory"}]]
    assert command.main(flags) == command.DONE
    assert calls == ["quick", "broken", "long", "long", "broken"]
    assert "| long | 1.5 |" in (tmp_path / "results.md").read_text("utf-8")
    assert signal.getitimer(signal.ITIMER_REAL)[0] == 0

    cases["wrong"] = lambda: [{PROBLEM: "it differs from the CPU"}]
    assert command.main(flags) == command.FAILED
    with pytest.raises(SystemExit, match="another --output_dir"):
        command.main([*flags, "--tiny"])


def test_the_fourth_part_asks_for_enough_text(tmp_path, capsys):
    with pytest.raises(SystemExit):
        command.main(["--parts=4"])
    assert "with --text" in capsys.readouterr().err
    (tmp_path / "short.txt").write_text("to be")
    with pytest.raises(SystemExit, match="longer --text"):
        command.main(["--parts=4", f"--text={tmp_path / 'short.txt'}"])


def test_the_first_part_notices_what_a_gpu_may_get_wrong():
    eye = np.eye(4, dtype=np.float32)
    indefinite = np.diag(np.float32([1, 1, 1, -1]))
    factors, bases = np.stack([eye, 0 * eye, indefinite]), np.stack([eye, eye, 1.01 * eye])
    good = {"Precision": "float32", "Gap": 1e-3, "Skipped steps": 0}
    bad = {
        "Gap": float("nan"),
        "Skipped steps": 1,
        "Largest entry of QᵀQ − I": agreement.orthogonality_error([bases]),
        "Failed Cholesky": agreement.failed_choleskys([factors], [bases]),
    }
    assert bad["Failed Cholesky"] == 1
    assert agreement.problems_of(good) == []
    assert all(len(agreement.problems_of(good | {key: bad[key]})) == 1 for key in bad)

"""Records what a release promises: a short run of each kind of state.

Run it with the release's checkout first on the path, and name the cases whose stored layout no
earlier release's archive has:

    PYTHONPATH=CHECKOUT python -P tests/released/record.py tests/released/COMMIT CASE ...

Each archive holds a trial that was stopped at step 24, its state as the official runner would
save it, and the weights and losses that the release itself went on to at step 36.
"""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

WORKLOAD = Path(__file__).resolve().parents[1] / "full_rank.py"
ODD_MODEL = Path(__file__).resolve().with_name("odd_model.py")
STOP, END = 24, 36

_PLAIN = "adafactor adamw ademamix lion momentum muon nadamw schedule_free"
_OFTEN = {"precondition_frequency": 5, "max_preconditioner_dim": 8}
# Sprint's defaults may improve, so its keys are spelled out.
_SPRINT = {
    **_OFTEN,
    **{"learning_rate": 0.01, "weight_decay": 0.3, "average_span_factor": 0.15, "beta1": 0.9},
    **{"gradient_share": 0.25, "beta2": 0.95, "factor_decay": 0.97, "schedule": "quadratic"},
}
# By name: the submission, its keys and the number of devices.
CASES = {name: (name, {}, 1) for name in _PLAIN.split()} | {
    "shampoo": ("shampoo", _OFTEN, 1),
    "soap": ("soap", _OFTEN, 1),
    "sprint_defaults": ("sprint", {}, 1),
    "sprint_rate": ("sprint", {"learning_rate": 0.01}, 1),
    "repeats": ("sprint", {"echo_limit": 3}, 1),
    "odd_model": ("muon", {"newton_schulz_dtype": "float32"}, 1),
    "ema": ("nadamw", {"weight_average": "ema", "average_decay": 0.8}, 1),
    "window": ("nadamw", {"weight_average": "window", "average_span_factor": 0.3}, 1),
    "fp16": ("momentum", {"precision": "fp16", "loss_scale": {"growth_interval": 9}}, 1),
    "fp8": ("momentum", {"precision": "fp8", "fp8_scaling": "delayed"}, 1),
    "split_state": ("sprint", {**_SPRINT, "sharding": "optimizer_state"}, 4),
}


def every_other_batch_repeated():
    """It stands in for a slow loader in the release 0.2, so that no timing matters."""
    from submissions.core import echo

    home = sys.modules[echo.Echo.__module__]
    fixed = type("Fixed", (home.Governor,), {"observe": lambda self, *_: None})
    return mock.patch.object(home, "Governor", functools.partial(fixed, repeats=1.0))


def record_case(case, archive):
    import jax
    import numpy as np
    from flax import serialization

    from algoperf_shim.cli.main import run_command
    from algoperf_shim.runner.store import checkpoint

    name, keys, _ = CASES[case]
    workload = (ODD_MODEL if case == "odd_model" else WORKLOAD).stem
    trial = Path("experiments", name, f"{workload}_jax", "trial_1")
    command = ["run", f"--submission_path={name}", f"--workload={workload}.py"]
    save, saved = checkpoint.save, {}

    def keep(folder, step, trees, *rest):
        saved[step] = jax.tree.map(np.array, trees)
        save(folder, step, trees, *rest)

    checkpoint.save = keep
    hparams = [f"--hparam={key}={json.dumps(value)}" for key, value in keys.items()]
    with every_other_batch_repeated() if case == "repeats" else contextlib.nullcontext():
        assert run_command([*command, *hparams, f"--max_global_steps={STOP}"]) == 0
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zf:
        for path in sorted(trial.iterdir()):
            if path.suffix in (".csv", ".json", ".jsonl") or path.name == f"checkpoint_{STOP}.zip":
                zf.write(path)
        zf.writestr("official.msgpack", serialization.to_bytes(saved[STOP]))
        assert run_command([*command, "--resume_last_run", f"--max_global_steps={END}"]) == 0
        zf.write(trial / f"checkpoint_{END}.zip", "expected.zip")
        zf.write(trial / "measurements.csv", "expected.csv")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    if sys.argv[2:3] == ["--here"]:
        record_case(sys.argv[3], folder / f"{sys.argv[3]}.zip")
        sys.exit()
    folder.mkdir(exist_ok=True)
    for case, (*_, devices) in CASES.items():
        if (folder / f"{case}.zip").exists() or case not in sys.argv[2:]:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            for path in (WORKLOAD, ODD_MODEL):
                shutil.copy(path, scratch)
            environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices)}
            command = [sys.executable, "-P", Path(__file__).resolve(), folder, "--here", case]
            subprocess.run(command, cwd=scratch, env=environment, check=True)

"""Trains on another number of devices, which takes another process."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from ...runner.plan.loading import load_submission
from .findings import Finding, Findings, Subject
from .probe import Probe, ProbeTrial, flat
from .training import ReferenceRun

_SEVERAL = 4
_FIX = (
    "Write the step for the whole batch, under a jit that shards the batch and replicates the "
    "rest. Sum the loss over all devices before dividing, and let nothing depend on their number."
)


def devices(reference: ReferenceRun) -> Findings:
    """Checks that training gives the same weights on another number of devices."""
    count = _SEVERAL if jax.device_count() == 1 else 1
    task = pickle.dumps(
        (reference.subject.submission.source, reference.subject.configuration, reference.steps)
    )
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        done = subprocess.run(
            [sys.executable, "-c", f"from {__name__} import serve; serve()", result],
            input=task,
            env={**os.environ, "JAX_NUM_CPU_DEVICES": str(count), "JAX_PLATFORMS": "cpu"},
            capture_output=True,
        )
        answer = (
            json.loads(result.read_text())
            if result.exists()
            else done.stderr[-400:].decode(errors="replace")
        )
    if isinstance(answer, str):
        yield Finding(f"With a device count of {count} it stops with {answer}", _FIX)
    elif (gap := reference.gap(np.array(answer))) > reference.tolerance:
        counts = f"{jax.device_count()} and {count}"
        yield Finding(f"The results on {counts} devices differ by {gap:.0%}.", _FIX)


def serve() -> None:
    """Trains in the second process, and writes the weights or the error to the result file."""
    source, configuration, steps = pickle.load(sys.stdin.buffer)
    submission = load_submission(source)
    try:
        trial = ProbeTrial(submission.module, Probe(), configuration).train(steps).evaluated()
        answer = flat(trial.params).tolist()
    except Exception as error:
        answer = Subject(submission, None).describe(error)
    Path(sys.argv[1]).write_text(json.dumps(answer))

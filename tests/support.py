"""Calls a submission as the official runner does, and compares what comes back."""

import csv
import importlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from flax import serialization

from submissions.core.step import Carry

from .toy import Toy, make_batch

ROOT = Path(__file__).resolve().parents[1]
TOY_FILE = ROOT / "tests" / "toy.py"
# Sharing a workload between tests shares the compiled step as well.
TOY = Toy()


def submission(name):
    return importlib.import_module(f"submissions.{name}")


class Recorder:
    def __init__(self):
        self.rows = {}

    def append_scalar_metrics(self, metrics, global_step):
        assert global_step not in self.rows
        self.rows[global_step] = metrics


class Run:
    def __init__(self, module, hyperparameters=None, workload=TOY, batches=make_batch):
        self.module = submission(module) if isinstance(module, str) else module
        self.hyperparameters, self.workload, self.batches = hyperparameters, workload, batches
        self.log = Recorder()
        self.params, self.model_state = workload.init_model_fn(jax.random.PRNGKey(0))
        self.state, self.rest = self.module.init_optimizer_state(
            workload, self.params, self.model_state, hyperparameters, jax.random.PRNGKey(1)
        )
        self.global_step = 0

    def _call(self, function, **extra):
        self.workload.attach_metrics_logger(self.log)
        (self.state, self.rest), self.params, self.model_state = function(
            workload=self.workload,
            current_param_container=self.params,
            current_params_types=self.workload.model_params_types,
            model_state=self.model_state,
            hyperparameters=self.hyperparameters,
            loss_type=self.workload.loss_type,
            optimizer_state=(self.state, self.rest),
            eval_results=[],
            global_step=self.global_step,
            rng=np.array([0, self.global_step], np.uint32),
            **extra,
        )
        return self

    def step(self, batch=None, **extra):
        batch = self.batches(self.global_step) if batch is None else batch
        self._call(self.module.update_params, batch=batch, **extra)
        self.global_step += 1
        jax.block_until_ready(self.params)
        return self

    def train(self, steps):
        for _ in range(steps):
            self.step()
        return self

    def prepare_for_eval(self):
        return self._call(self.module.prepare_for_eval)

    def started(self):
        """Makes the state that the first step would, where the runner has a placeholder."""
        carry = Carry(self.state, self.params, self.model_state)
        self.state, self.params, self.model_state = self.rest.start(carry, self.batches(0))
        return self

    def taken_in(self):
        """Hands a restored state to the trial, as the next step would."""
        carry = Carry(self.state, self.params, self.model_state)
        self.state, self.params, self.model_state = self.rest.resume(carry)
        return self

    def snapshot(self):
        return jax.tree.map(np.array, (self.state, self.params, self.model_state))

    def loss(self):
        rng = jax.random.PRNGKey(0)
        result = self.workload.eval_model(256, self.params, self.model_state, rng, "", None, 0)
        return result["validation/loss"]

    def resumed(self, extra_axes=1):
        """A new run, restored as the official runner does it: flax's format, then device axes."""
        fresh = Run(self.module, self.hyperparameters, self.workload, self.batches)
        trees = serialization.from_bytes(fresh.snapshot(), serialization.to_bytes(self.snapshot()))
        for _ in range(extra_axes):
            trees = jax.tree.map(lambda x: jax.numpy.stack([x] * jax.device_count()), trees)
        fresh.state, fresh.params, fresh.model_state = trees
        fresh.global_step = self.global_step
        return fresh


def assert_close(actual, expected, atol=0.0, rtol=0.0):
    """With no tolerance given, the trees must be identical."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert np.shape(a) == np.shape(b)
        where = jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, err_msg=where, equal_nan=False)


def training_part(snapshot):
    """All but the stale weights that lie in the state between evaluations, and the header."""
    others = ("swap", "version", "release", "record")
    return {key: value for key, value in snapshot[0].items() if key not in others}, *snapshot[1:]


def distance(first, second):
    gaps = jax.tree.map(lambda a, b: np.abs(np.asarray(a) - np.asarray(b)).max(), first, second)
    return max(jax.tree.leaves(gaps))


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def python(*argv, devices=1, cwd=ROOT):
    """Runs Python in a new process, since the device count is fixed when JAX starts."""
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *map(str, argv)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout

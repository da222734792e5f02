"""The checks of what the official runner's checkpoints do to a trial."""

import importlib.util
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from .findings import Finding, Findings, summary
from .probe import ProbeTrial, flat
from .training import ReferenceRun

_SAVED_AT = 5


def _flaw(leaf: object) -> str:
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return "a typed random key"
    if isinstance(leaf, (jax.Array, np.ndarray)):
        return "" if leaf.size else "an array of size zero"
    return "" if isinstance(leaf, (int, float, np.number, np.bool_)) else f"a {type(leaf).__name__}"


def _flaws(state: object, path: str) -> list[str]:
    """Lists the leaves that flax can't save, in a state that `to_state_dict` has converted."""
    if isinstance(state, dict):
        return [flaw for key, part in state.items() for flaw in _flaws(part, f"{path}/{key}")]
    return [f"{_flaw(state)} at {path}"] if state is not None and _flaw(state) else []


def _imported_anew(module: ModuleType) -> ModuleType:
    """Imports a module again, so that its globals have their first values as after a restart."""
    spec = module.__spec__
    if spec is None or spec.loader is None:  # The submission is a Python object, without a file.
        return module
    fresh = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fresh)
    return fresh


def checkpoints(reference: ReferenceRun) -> Findings:
    """Checks that a trial survives the official runner's saving and restoring."""
    whole = reference.new_trial().train(_SAVED_AT).evaluated()
    if flaws := _flaws(serialization.to_state_dict(whole.optimizer_state[0]), "state"):
        yield Finding(
            f"The official runner can't save and restore {'; '.join(flaws[:3])}.",
            "Keep to arrays, dicts and NamedTuples in the first item of the optimizer state, and "
            "use jax.random.key_data for keys. All else belongs in the second item.",
        )
        return
    saved = serialization.to_bytes(jax.device_get(whole.trees))
    module = _imported_anew(whole.module)

    def resumed(arrive: Callable[[np.ndarray], jax.Array]) -> np.ndarray:
        trial = ProbeTrial(module, reference.probe, reference.subject.configuration)
        trial.trees = jax.tree.map(arrive, serialization.from_bytes(trial.trees, saved))
        trial.step = _SAVED_AT
        for _ in range(_SAVED_AT):
            next(trial.queue)
        return flat(trial.train(reference.steps - _SAVED_AT).evaluated().params)

    expected = flat(whole.train(reference.steps - _SAVED_AT).evaluated().params)
    fix = "Keep all that changes in the first item of the optimizer state: only that is saved."
    try:
        gap = reference.gap(resumed(jnp.asarray), expected)
    except Exception as error:
        yield Finding(f"A resumed trial stops with {reference.subject.describe(error)}", fix)
        return
    if gap > reference.tolerance:
        yield Finding(f"A resumed trial differs from an unbroken one by {gap:.0%}.", fix)
        return
    try:
        result = resumed(lambda leaf: jnp.stack([jnp.asarray(leaf)] * jax.device_count()))
        same = reference.gap(result, expected) <= reference.tolerance
        outcome = "" if same else "training goes another way"
    except Exception as error:
        outcome = f"it stops with {summary(error).partition(':')[0]}"
    if outcome:  # The runner's own baselines fail here too, and only a preempted run meets it.
        yield Finding(
            f"The official resume adds a leading device axis to every array, and then {outcome}.",
            "If a scalar of your state arrives with axes, take leaf[0] of every leaf first.",
            is_failure=False,
        )

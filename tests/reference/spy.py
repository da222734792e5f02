"""A submission that notes how a runner calls it, and trains with ours meanwhile."""

import inspect

import jax
import numpy as np

from submissions import schedule_free

CALLS = []


def described(name, value):
    if name == "rng":
        return np.asarray(value).tolist()
    if name in ("current_param_container", "model_params", "model_state", "optimizer_state"):
        saved = value[0] if name == "optimizer_state" else value
        if name == "optimizer_state" and isinstance(
            saved, dict
        ):  # Their lengths are of no interest.
            saved = {key: part for key, part in saved.items() if key not in ("record", "release")}
        return sorted({str(list(np.shape(leaf))) for leaf in jax.tree.leaves(saved)})
    if name in ("train_state", "batch"):
        return sorted(value)
    if name == "eval_results":
        return len(value)
    return int(value) if name == "global_step" else None


def noting(function):
    def noted(*args, **kwargs):
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        arguments = {name: described(name, value) for name, value in given.items()}
        CALLS.append({"function": function.__name__, "by_position": len(args), **arguments})
        return function(*args, **kwargs)

    noted.__signature__ = inspect.signature(function)
    return noted


def get_batch_size(workload_name):
    return 64


init_optimizer_state = noting(schedule_free.init_optimizer_state)
data_selection = noting(schedule_free.data_selection)
update_params = noting(schedule_free.update_params)
prepare_for_eval = noting(schedule_free.prepare_for_eval)

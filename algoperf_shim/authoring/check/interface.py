"""The checks that need no training: functions, batch sizes and the search space."""

import inspect
import json
import numbers

from ...errors import ShimError
from ...old_api import changes_needed
from ...results.targets import OFFICIAL
from ...runner.plan.search_space import read_search_space
from .findings import Finding, Findings, Skipped, Subject

TRIALS = 5  # In a study of the external ruleset.
_GPUS = 4

_BEFORE = "workload, current_param_container, current_params_types, model_state, hyperparameters"
_AFTER = "loss_type, optimizer_state, eval_results, global_step, rng"
_BY_POSITION = {
    "get_batch_size": "workload_name",
    "init_optimizer_state": "workload, model_params, model_state, hyperparameters, rng",
    "data_selection": "workload, input_queue, optimizer_state, current_param_container, "
    "model_state, hyperparameters, global_step, rng",
}
_BY_KEYWORD = {
    "update_params": f"{_BEFORE}, batch, {_AFTER}",
    "prepare_for_eval": f"{_BEFORE}, {_AFTER}",
}


def functions(subject: Subject) -> Findings:
    """Checks that the API functions exist, and take the arguments that the runner passes."""
    if changes := changes_needed(subject.submission.path):
        yield Finding("It seems to be written for the API before v1.0.", changes, is_failure=False)
    for name, listed in (_BY_POSITION | _BY_KEYWORD).items():
        fix = f"Define {name}({listed})."
        function = getattr(subject.submission.module, name, None)
        if not callable(function):
            # The runner does without prepare_for_eval, though the rules list it.
            yield Finding(f"{name} is missing.", fix, is_failure=name != "prepare_for_eval")
            continue
        signature = inspect.signature(function)
        names = listed.split(", ")
        if name == "update_params" and "train_state" in signature.parameters:
            names.append("train_state")
        try:
            if name in _BY_KEYWORD:
                signature.bind(**dict.fromkeys(names))
            else:
                signature.bind(*names)
        except TypeError as error:
            how = "keyword" if name in _BY_KEYWORD else "position"
            yield Finding(f"The runner calls {name} by {how}, and that fails: {error}.", fix)


def batch_sizes(subject: Subject) -> Findings:
    """Checks that every official workload has a batch size that divides among four GPUs."""
    if not hasattr(subject.submission.module, "get_batch_size"):
        raise Skipped("there is no get_batch_size")
    missing = []
    uneven = []
    for name in OFFICIAL:
        if (size := subject.submission.own_batch_size(name)) is None:
            missing.append(name)
        elif not isinstance(size, numbers.Integral) or int(size) < 1 or size % _GPUS:
            uneven.append(f"{size!r} for {name}")
    if missing:
        yield Finding(
            f"There is no batch size for {', '.join(missing)}.",
            "Return one from get_batch_size. A workload that does not run counts as a miss.",
        )
    if uneven:
        yield Finding(
            f"get_batch_size gives {', '.join(uneven)}.",
            f"Return a whole multiple of {_GPUS}, the number of the benchmark's GPUs.",
        )


def search_space(subject: Subject) -> Findings:
    """Checks that the search space is valid, and that the official runner reads it correctly."""
    if (path := subject.search_space) is None:
        raise Skipped("self-tuning has none")
    try:
        space = read_search_space(path)
        configurations = space.configurations(TRIALS, 0)
        for number, configuration in enumerate(configurations, 1):
            subject.submission.check(configuration, f"{path}, trial {number}")
    except ShimError as error:
        yield Finding(str(error), "Correct the search space.")
        return
    for quirk in space.quirks:
        yield Finding(quirk, "Change that, or use the copy that `algoperf-shim export` writes.")
    try:
        json.loads(path.read_text("utf-8"))
    except ValueError:
        yield Finding(
            f"The official runner can't decode {path}.",
            "Save it as UTF-8, without a byte-order mark or no-break spaces.",
        )
    if len(configurations) < TRIALS:
        yield Finding(
            f"{path} has {len(configurations)} of the {TRIALS} configurations that a study may "
            "try.",
            "Add more: a study counts only its fastest trial.",
            is_failure=False,
        )

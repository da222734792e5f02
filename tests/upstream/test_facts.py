"""The facts that `cost` ships are the official workloads'. As a module, this writes them again."""

import contextlib
import inspect
import json
import re
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from algoperf_shim.authoring.explain import size_in_bytes
from algoperf_shim.cost import facts
from submissions import nadamw
from submissions.core.features.batches import has_statistics
from submissions.core.features.roles import is_output_layer, types_of
from submissions.optim.paths import named_leaves

from . import official

pytestmark = pytest.mark.slow


def gives_batches_on_devices(name):
    """Runs the JAX workload's own input queue, on NumPy arrays in place of the data set."""
    workload, rows = official.workload_class(name)(), np.zeros((jax.device_count(), 1), "f")
    batches = iter([{"inputs": rows, "targets": rows}])
    owner, *bases = (x for x in type(workload).__mro__ if "_build_input_queue" in vars(x))
    module = sys.modules[owner.__module__]
    with contextlib.ExitStack() as stack:

        def replace(holder, function, result):
            stack.enter_context(mock.patch.object(holder, function, return_value=result))

        if name.startswith("librispeech"):
            pair = (module.torch.zeros(rows.shape),) * 2
            replace(module, "LibriSpeechDataset", None)
            replace(module.torch.utils.data, "DataLoader", [(pair, pair)])
        elif name == "finewebedu_lm":
            replace(module, "get_data_iter", batches)
        elif name == "ogbg":
            replace(module.input_pipeline, "get_dataset_iter", batches)
        else:
            replace(bases[0], "_build_input_queue", batches)
        batch = next(workload._build_input_queue(None, "train", "", len(rows)))
    return all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batch))


def traced_facts(name):
    workload, params, model_state = official.abstract_model(name)
    size, types = nadamw.get_batch_size(name), types_of(workload)

    return {
        "step_hint": workload.step_hint,
        "max_allowed_runtime_sec": workload.max_allowed_runtime_sec,
        "eval_period_time_sec": workload.eval_period_time_sec,
        "batch_size": size,
        "has_statistics": has_statistics(model_state),
        "batch_bytes": size_in_bytes(official.abstract_batch(name, size // facts.DEVICES)),
        "batches_on_devices": gives_batches_on_devices(name),
        "default_dropout": float(
            inspect.signature(workload.model_fn).parameters["dropout_rate"].default or 0
        ),
        "output_layers": [key for key in params if is_output_layer(workload, key)],
        "parameters": {
            x.path: [types[tuple(map(str.lower, x.names))], *x.value.shape]
            for x in named_leaves(params)
        },
    }


@pytest.mark.parametrize("name", official.SCORED)
def test_the_shipped_facts_are_the_workloads(name):
    assert json.loads(facts.FILE.read_text())[name] == traced_facts(name)


if __name__ == "__main__":
    text = json.dumps({name: traced_facts(name) for name in sorted(official.SCORED)}, indent=1)
    one_line_lists = re.sub(r"\[[^]]*\]", lambda match: json.dumps(json.loads(match[0])), text)
    facts.FILE.write_text(one_line_lists + "\n")

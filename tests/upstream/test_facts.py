"""The facts that `cost` ships are the official workloads'. As a module, this writes them again."""

import json
import re

import jax
import pytest

from algoperf_shim.authoring.explain import size_in_bytes
from algoperf_shim.cost import facts
from submissions import nadamw
from submissions.core import Settings
from submissions.core.evaluation import has_statistics
from submissions.core.gradients import Objective
from submissions.core.roles import types_of
from submissions.optim.paths import named_leaves
from submissions.precision import jaxprs

from . import official

pytestmark = pytest.mark.slow


def product_sizes(jaxpr, turns=1):
    """Yields the bytes of each matmul's and convolution's result, and how often it is made."""
    for equation in jaxprs.open_jaxpr(jaxpr)[0].eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield size_in_bytes(equation.outvars[0].aval), turns
        for inner in jaxprs.inner_jaxprs(equation):
            yield from product_sizes(inner, turns * equation.params.get("length", 1))


def traced_facts(name):
    workload, params, model_state = official.abstract_model(name)
    size, types = nadamw.get_batch_size(name), types_of(workload)

    def products(batch_size):
        batch = official.abstract_batch(name, batch_size // facts.DEVICES)
        forward = jax.make_jaxpr(Objective(workload, Settings()).forward)
        return list(product_sizes(forward(params, batch, model_state, jax.random.PRNGKey(0))))

    def is_output(key):
        try:
            return workload.is_output_params(key)
        except AttributeError:
            return False

    return {
        "step_hint": workload.step_hint,
        "max_allowed_runtime_sec": workload.max_allowed_runtime_sec,
        "eval_period_time_sec": workload.eval_period_time_sec,
        "batch_size": size,
        "has_statistics": has_statistics(model_state),
        "batch_bytes": size_in_bytes(official.abstract_batch(name, size // facts.DEVICES)),
        "training_bytes": sum(size * turns for size, turns in products(size)),
        "evaluation_bytes": 2 * max(size for size, _ in products(workload.eval_batch_size)),
        "output_layers": [key for key in params if is_output(key)],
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

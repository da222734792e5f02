"""Compiles the baseline for four A100s, and writes the figures on which `cost --quick` rests.

It needs the extra a100 and an importable `algoperf`, and takes about fifteen minutes.
"""

import argparse
import json
from typing import Any

import jax
import numpy as np

from algoperf_shim.cost import compiled, facts, official_models, topology
from algoperf_shim.cost.memory import official_config
from algoperf_shim.runner.plan.loading import load_submission
from submissions import nadamw
from submissions.core.workload import spec_of

_CROWDED = 0.75  # Above this fraction of the memory, XLA may be recomputing activations to fit.


def anchors_of(name: str) -> dict[str, int]:
    """Returns the scratch bytes of the baseline's programs on one device, for a workload."""
    workload, params, model_state = official_models.abstract_model(name)
    size = nadamw.get_batch_size(name)
    mesh = topology.mesh()

    def gradient(submission: str, dropout: float, size: int, **hparams: int) -> int:
        configuration = {"dropout_rate": dropout, **hparams}
        config = official_config(load_submission(submission), configuration, workload, params, mesh)
        batch = official_models.abstract_batch(name, size)
        programs = compiled.programs_of(config, model_state, batch, [compiled.GRADIENT])
        return programs[compiled.GRADIENT].scratch_bytes

    def loss(params: Any, model_state: Any, batch: Any, rng: Any) -> Any:
        mode = spec_of(workload).ForwardPassMode.EVAL
        logits, _ = workload.model_fn(params, batch, model_state, mode, rng, False)
        return workload.loss_fn(batch["targets"], logits, batch.get("weights"))["summed"]

    found = {
        "gradient": gradient("nadamw", 0.1, size),
        "without_dropout": gradient("nadamw", 0, size),
    }
    if name == "imagenet_resnet":
        found |= {"norm_in_parts": gradient("nadamw", 0, size, norm_batch_size=128)}
    if found["gradient"] > _CROWDED * facts.official_facts()[name].pool_bytes:
        found |= {"half_batch": gradient("nadamw", 0.1, size // 2)}
        found |= {"two_passes": gradient("sam", 0.1, size)}
    replicated, batch_sharded = (
        jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("batch"))
    )
    batch = official_models.abstract_batch(name, workload.eval_batch_size)
    arguments = params, model_state, batch, jax.ShapeDtypeStruct((2,), np.uint32)
    evaluate = jax.jit(loss, in_shardings=(replicated, replicated, batch_sharded, replicated))
    found["evaluation"] = compiled.compile_call(evaluate, *arguments).scratch_bytes
    if name == "finewebedu_lm":  # It evaluates without jit, so it holds logits and log-softmax.
        logits = (
            workload.eval_batch_size // facts.DEVICES * workload._seq_len * workload._vocab_size
        )
        found["evaluation"] = max(found["evaluation"], 2 * 4 * logits)
    return found


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    from .anchors import anchors_of  # The other process can't find it in `__main__`.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(facts.official_facts()))
    for name in parser.parse_args().workloads:
        found = compiled.in_own_process(anchors_of, name)
        print(name, found, flush=True)
        anchors = json.loads(facts.ANCHORS.read_text("utf-8")) | {name: found}
        facts.ANCHORS.write_text(json.dumps(anchors, indent=1, sort_keys=True) + "\n", "utf-8")


if __name__ == "__main__":
    main()

"""Memory and communication of one step in each `sharding` mode, read from the compiled program.

Nothing runs, so JAX_NUM_CPU_DEVICES can simulate any number of devices.
"""

import argparse

import jax

from algoperf_shim.cost.hlo import contents_of
from algoperf_shim.runner.plan.loading import load_submission
from submissions.core.trial import Trial

from .driver import transformer
from .measure import describe_machine, peak_bytes, print_table

MODES = ("replicated", "optimizer_state", "full")


def row(name: str, mode: str) -> list[str]:
    """Returns the table's row for a submission in one sharding mode."""
    workload = transformer(width=1024, depth=4, context=256)
    rng = jax.random.PRNGKey(0)
    params, _ = jax.eval_shape(workload.init_model_fn, rng)
    trial = Trial(load_submission(name).definition, workload, {"sharding": mode}, params)
    batch = workload.example_batch(4 * jax.device_count())
    compiled = trial.trace(params, None, batch, rng).lower().compile()
    moved = contents_of(compiled.as_text()).collective_bytes
    sizes = (
        compiled.memory_analysis().argument_size_in_bytes,
        peak_bytes(compiled),
        moved.pop("all-reduce", 0),
        moved.pop("all-gather", 0),
        sum(moved.values()),
    )
    return [f"`{name}`", f"`{mode}`", *(f"{size / 1e6:,.0f}" for size in sizes)]


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("submissions", nargs="*", default=["nadamw", "sprint"])
    describe_machine()
    rows = [row(name, mode) for name in parser.parse_args().submissions for mode in MODES]
    print_table(["In MB", "Mode", "Held", "Peak", "All-reduce", "All-gather", "Other"], rows)


if __name__ == "__main__":
    main()

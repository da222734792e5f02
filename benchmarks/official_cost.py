"""A table of docs/results.md: what XLA says of submissions on four A100s, and the quick answer.

It needs the extra a100 and an importable `algoperf`. Each compile is kept in `--log_dir`, so it can
be stopped and started again. Remove that folder after a change to the code.
"""

import argparse
import pickle
from pathlib import Path

from algoperf_shim.cost import compiled, topology
from algoperf_shim.cost.estimate import estimate
from algoperf_shim.cost.facts import Facts, official_facts
from algoperf_shim.runner.plan.loading import load_submission

from .measure import print_table

_SUBMISSIONS = ["nadamw", "sprint", "muon", "soap", "shampoo"]


def programs(name: str, facts: Facts, folder: Path) -> dict[str, compiled.Program]:
    """Returns a submission's compiled programs on a workload, from `folder` if they are there.

    An optimizer changes the gradient's program only through the memory that its state leaves. So
    where there is plenty, those with the baseline's settings reuse the baseline's program.
    """
    is_crowded = facts.anchors["gradient"] > 0.8 * facts.pool_bytes
    borrows = name in ("muon", "soap", "shampoo") and not is_crowded
    if not (path := folder / f"{name}-{facts.name}.pickle").exists():
        found = compiled.in_own_process(
            compiled.official_programs,
            source=name,
            configuration=None,
            name=facts.name,
            size=load_submission(name).own_batch_size(facts.name),
            wanted=[x for x in compiled.PROGRAMS if not (borrows and x == compiled.GRADIENT)],
        )
        path.write_bytes(pickle.dumps(found))
    borrowed = (
        {compiled.GRADIENT: programs("nadamw", facts, folder)[compiled.GRADIENT]} if borrows else {}
    )
    return borrowed | pickle.loads(path.read_bytes())


def row(name: str, facts: Facts, folder: Path) -> list[str]:
    """Returns the table's row for a submission on a workload."""
    found = programs(name, facts, folder)
    quick = estimate(load_submission(name), None, facts)
    memory = compiled.memory_with(quick.memory, found)
    peaks = compiled.peaks(quick.memory, found)
    update = found[compiled.UPDATE].contents
    cells = (
        *(f"{peaks[key] / 1e9:.2f}" if key in peaks else "" for key in compiled.STEP_PROGRAMS),
        f"{quick.memory.training / 1e9:.2f} ({quick.memory.training / memory.training - 1:+.0%})",
        f"{memory.spare / 1e9:.1f}",
        f"{sum(update.collectives.values())}, {sum(update.collective_bytes.values()) / 1e6:,.0f}",
        f"{sum(program.seconds for program in found.values()):.0f}",
        f"{quick.added_fraction:.1%}",
    )
    return [facts.name, f"`{name}`", *cells]


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("submissions", nargs="*", default=_SUBMISSIONS)
    parser.add_argument("--workloads", nargs="+", default=list(official_facts()))
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/official_cost"))
    args = parser.parse_args()
    if obstacle := topology.missing():
        parser.error(obstacle)
    args.log_dir.mkdir(parents=True, exist_ok=True)
    cases = [(name, official_facts()[w]) for w in args.workloads for name in args.submissions]
    header = ["Workload", "Submission", *(f"{name}, GB" for name in compiled.STEP_PROGRAMS)]
    header += ["Quick estimate, GB", "Spare, GB", "Collectives, MB", "Compile, s", "Added time"]
    print_table(header, (row(name, facts, args.log_dir) for name, facts in cases))


if __name__ == "__main__":
    main()

"""Milliseconds of each submission's update at the official shapes, on the devices at hand."""

import argparse

from algoperf_shim.cost.estimate import estimate
from algoperf_shim.cost.facts import official_facts
from algoperf_shim.cost.timing import update_seconds
from algoperf_shim.runner.plan.loading import builtin_names, load_submission

from .measure import describe_machine, print_table


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("submissions", nargs="*", default=builtin_names())
    parser.add_argument("--workloads", nargs="+", default=list(official_facts()))
    args = parser.parse_args()
    describe_machine()
    rows = []
    for name in args.workloads:
        cells = []
        for submission in map(load_submission, args.submissions):
            found = estimate(submission, None, official_facts()[name])
            cells.append(f"{1e3 * update_seconds(submission, None, found):.1f}")
        rows.append([name, *cells])
    print_table(["Workload", *args.submissions], rows)


if __name__ == "__main__":
    main()

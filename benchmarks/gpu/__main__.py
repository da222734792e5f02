"""Checks the submissions on a GPU, and measures what they cost there.

    1. Every submission runs in float32, bfloat16 and fp8, and agrees with the CPU.
    2. The time of an update at the nine official shapes, beside the estimate of `cost`.
    3. The time of a step in bfloat16 and fp8, over that in float32.
    4. Sprint against Muon's envelope, on a decoder of 21 million weights. It needs --text.

Each result is saved as soon as it is known. Give the same command again to go on, or to retry what
failed. Parts 1 to 3 need no network, and only jax, flax, optax and numpy.

The exit status is 0 if all is done, 1 if something failed, and 3 if there is more to do.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from algoperf_shim.errors import ShimError
from algoperf_shim.runner.plan.loading import builtin_names

from . import agreement, low_precision, scale, update_cost
from .progress import Part, Results, time_limit

DONE, FAILED, UNFINISHED = 0, 1, 3


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Returns the checked arguments."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--parts", type=int, nargs="+", choices=[1, 2, 3, 4], help="Run only these parts."
    )
    parser.add_argument("--output_dir", type=Path, default=Path("experiments/gpu"))
    parser.add_argument("--time_limit", type=float, help="Stop after so many seconds.")
    parser.add_argument("--text", type=Path, help="Train part 4 on this text of 30 MB or more.")
    parser.add_argument(
        "--submissions",
        nargs="+",
        choices=builtin_names(),
        metavar="NAME",
        help="Take only these submissions in parts 1 and 2.",
    )
    parser.add_argument(
        "--tiny", action="store_true", help="Rehearse at a size that a CPU can run."
    )
    args = parser.parse_args(argv)
    if args.parts is None:
        args.parts = [1, 2, 3, 4] if args.text else [1, 2, 3]
    if 4 in args.parts and not (args.text and args.text.is_file()):
        parser.error("part 4 trains on a text file. Give one that exists with --text.")
    return args


def make_part(number: int, args: argparse.Namespace) -> Part:
    """Returns the part of this number."""
    if number == 1:
        return agreement.part(args.submissions or builtin_names(), tiny=args.tiny)
    if number == 2:
        return update_cost.part(args.submissions or update_cost.SUBMISSIONS, tiny=args.tiny)
    if number == 3:
        return low_precision.part(tiny=args.tiny)
    return scale.part(args.text, experiment_dir=args.output_dir / "race", tiny=args.tiny)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the parts that are left, and returns the exit status."""
    args = parse(argv)
    try:
        parts = [make_part(number, args) for number in args.parts]
        results = Results(args.output_dir, tiny=args.tiny)
    except ShimError as error:
        sys.exit(str(error))
    try:
        with time_limit(args.time_limit):
            for part, case in results.pending(parts):
                results.measure(part, case)
    except KeyboardInterrupt:
        print(f"\n{results.report()}\nStopped. Give the same command again to go on.")
        return UNFINISHED
    print(f"\n{results.report()}")
    return FAILED if results.pending(parts) else DONE


if __name__ == "__main__":
    sys.exit(main())

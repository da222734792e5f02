"""Picks the command, parses its flags, and shows errors without a traceback."""

import gc
import importlib.util
import logging
import os
import sys
from collections.abc import Sequence

from absl import flags

from .. import __version__
from ..errors import ShimError, did_you_mean, explained
from ..garbage import collect_garbage_rarely
from .console import errors, show_warnings
from .interrupts import INTERRUPTED, watch_for_interrupt

# Each module has `define_flags(values)` and `main(values, arguments)`, and is imported on use.
_COMMANDS = {
    "run": ("run", "Train a submission on a workload."),
    "race": ("race", "Compare submissions with tuned rivals, by their final losses."),
    "tune": ("tune", "Search a submission's hyperparameters as the baseline's were."),
    "study": ("study", "Run submissions on many workloads and seeds."),
    "score": ("score", "Score logs as the leaderboard does."),
    "compare": ("compare", "Compare final results at an equal budget."),
    "ablate": ("ablate", "Run a tuned configuration with and without some changes."),
    "sensitivity": ("sensitivity", "Scale one tuned hyperparameter, and draw the final losses."),
    "report": ("report", "Write an HTML page on logs."),
    "fetch": ("fetch", "Download the workloads' data."),
    "explain": ("explain", "Show what a submission would do on a workload."),
    "check": ("check", "Look for faults in a submission."),
    "cost": ("cost", "Show a submission's memory and time on the official workloads."),
    "export": ("export", "Write a submission as a leaderboard entry."),
    "list": ("listing", "Show the submissions, their hyperparameters, and the workloads."),
}


def _usage() -> str:
    commands = "\n".join(f"  {name:13}{summary}" for name, (_, summary) in _COMMANDS.items())
    hint = "COMMAND --help shows its flags, and --version shows the release."
    return f"Usage: algoperf-shim COMMAND [flags]\n\n{commands}\n\n{hint}"


def _dispatch(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(_usage())
        return 0
    if argv[0] == "--version":
        print(f"algoperf-shim {__version__}")
        return 0
    name = argv[0]
    if name not in _COMMANDS:
        raise ShimError(
            f"There is no command {name!r}.{did_you_mean(name, _COMMANDS)}\n\n{_usage()}"
        )
    command = importlib.import_module(f"{__package__}.{_COMMANDS[name][0]}")
    values = flags.FlagValues()
    command.define_flags(values)
    if "--help" in argv or "-h" in argv:
        sections = values.get_help(include_special_flags=False).splitlines()
        print(command.__doc__, *(line for line in sections if line.startswith(" ")), sep="\n")
        return 0
    try:
        arguments = values(list(argv))[1:]
    except flags.Error as error:
        raise ShimError(f"{error}\n`algoperf-shim {name} --help` shows the flags.") from None
    return command.main(values, arguments) or 0


def run_command(argv: Sequence[str]) -> int:
    """Runs a command, and returns the exit status: 2 for bad input, and 130 after Ctrl-C."""
    try:
        with show_warnings(logging.WARNING):
            return _dispatch(argv)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ShimError, OSError) as error:
        errors.print(f"Error: {explained(error)}", style="red", soft_wrap=True)
        return getattr(error, "status", 2)
    except KeyboardInterrupt:
        errors.print("Interrupted.")
        return INTERRUPTED


def main() -> None:
    """Runs the command in `sys.argv`, and exits with its status."""
    if importlib.util.find_spec("jax_cuda12_plugin") is None:
        # The extra a100 brings CUDA's compiler without its runtime, which JAX tries to start.
        logging.getLogger("jax._src.xla_bridge").addFilter(
            lambda record: "jax_plugins.xla_cuda12" not in record.getMessage()
        )
    collect_garbage_rarely()
    interrupted = watch_for_interrupt()
    try:
        sys.exit(run_command(sys.argv[1:]))
    finally:
        gc.freeze()  # Python would search all of JAX's objects for garbage as it exits.
        if interrupted.is_set():  # An import that is cut short may raise anything.
            sys.exit(INTERRUPTED)

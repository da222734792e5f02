"""Runs the shim with a loader and steps that take made-up time, so that echoing is deterministic.

A step takes one second. As a module, it is the command `algoperf-shim`, in which only the first
process has a slow loader.
"""

import sys

import jax

from algoperf_shim.runner.trial import loop
from algoperf_shim.runner.trial.slow_loader import SlowLoader
from submissions.core.features import echo
from submissions.core.features.echo import Echo


class Clock:
    now = 0.0

    def read(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def install(set_attribute):
    clock = Clock()

    class TimedEcho(Echo):
        def __init__(self, limit, batches):
            super().__init__(limit, batches, clock.read)

        def note(self, metrics):
            clock.sleep(1)
            super().note(metrics)

    def loader(queue, seconds, _clock):
        is_slow = jax.process_index() == 0
        return SlowLoader(queue, seconds, clock.read, clock.sleep) if is_slow else queue

    set_attribute(echo, "Echo", TimedEcho)
    set_attribute(loop, "SlowLoader", loader)


if __name__ == "__main__":
    from algoperf_shim.cli.main import run_command

    install(setattr)
    sys.exit(run_command(sys.argv[1:]))

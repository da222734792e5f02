"""Echoing, on a made-up clock, so that no test depends on the machine's speed."""

import itertools

import numpy as np
import pytest

from algoperf_shim.runner.trial.slow_loader import SlowLoader
from submissions.core.features import echo
from submissions.core.features.echo import source as source_module
from submissions.core.step import Metrics

from ..support import Run, assert_close
from ..toy import make_batch


class Machine:
    """A device that takes a second for a step, and a host that may run ahead of it."""

    def __init__(self, ahead=0):
        self.now, self.free, self.ahead, self.waits = 0.0, 0.0, ahead, 0

    def clock(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def wait(self):
        self.now, self.waits = max(self.now, self.free), self.waits + 1

    def batches(self, seconds=0):
        for index in itertools.count():
            self.sleep(seconds)
            yield {"index": np.int64(index)}

    def workers(self, seconds):
        return SlowLoader(self.batches(), seconds, self.clock, self.sleep)

    def train(self, queue, source, steps=2000, gap=0.0):
        """The fresh loss falls by 0.1 with each doubling of the data. An echo's is `gap` lower."""
        seen, noise = [], np.random.default_rng(0)
        for step in range(steps):
            seen.append(int(source.next_batch(queue, step, self.wait)["index"]))
            loss = 5 - 0.1 * np.log2(abs(max(seen[-20:], key=abs)) + 1) - gap * source.is_echo
            source.note(Metrics(np.array([loss + noise.normal(0, 0.02), 1, 1, 0, 0])))
            self.free = max(self.free, self.now) + 1
            self.now = max(self.now, self.free - self.ahead)
            if step % 10 == 9 and not self.ahead:
                source.pause()
        return seen


def test_the_slow_loader_delivers_four_at_a_time_and_keeps_forty_ready():
    machine = Machine()
    loader = machine.workers(1)
    assert [(next(loader), machine.now)[1] for _ in range(9)] == [4] * 4 + [8] * 4 + [12]
    machine.sleep(1000)
    assert [(next(loader), machine.now)[1] for _ in range(41)] == [1012] * 40 + [1016]


@pytest.mark.parametrize("ahead", [0, 20])
@pytest.mark.parametrize("lag", [2, 4])
def test_echoes_fill_the_wait_and_hold_no_fresh_batch_up(lag, ahead):
    machine = Machine(ahead)
    seen = machine.train(machine.workers(lag), echo.Echo(8, 16, machine.clock))
    assert len(seen) / machine.now > 0.85  # The device is busy.
    assert len(set(seen)) > 0.95 * machine.now / lag
    newest = np.maximum.accumulate(seen)
    assert set(np.diff(newest)) == {0, 1} and (newest - seen).max() == 15


def test_the_limit_holds():
    machine = Machine()
    seen = machine.train(machine.workers(10), echo.Echo(2, 16, machine.clock))
    assert 2.8 < len(seen) / len(set(seen)) <= 3


@pytest.mark.parametrize("ahead", [0, 20])
def test_a_loader_that_keeps_up_is_never_echoed(ahead):
    machine = Machine(ahead)
    seen = machine.train(machine.workers(0.8), echo.Echo(4, 16, machine.clock))
    assert seen == list(range(2000))


def test_an_instant_loader_never_makes_the_host_wait():
    machine = Machine(20)
    machine.train(machine.batches(), echo.Echo(4, 16, machine.clock))
    assert machine.waits == 0


def test_a_loader_on_the_main_thread_is_echoed_only_where_that_overlaps_it():
    overlapping, in_turn = Machine(20), Machine()
    fractions = [
        len(set(m.train(m.batches(4), echo.Echo(8, 16, m.clock)))) / (m.now / cost)
        for m, cost in ((overlapping, 4), (in_turn, 5))
    ]
    assert min(fractions) > 0.85  # Of the fresh batches that a run without echoes reads.
    assert overlapping.now < 2000 / 0.75


@pytest.mark.parametrize("gap", [0, 0.12, 1], ids=["free", "held back", "stopped"])
def test_echoes_end_when_the_loader_recovers(gap):
    machine = Machine()
    source = echo.Echo(4, 16, machine.clock)
    assert len(set(machine.train(machine.workers(4), source, 400, gap))) < (400 if gap else 200)
    queue = ({"index": np.int64(-index)} for index in itertools.count(1))
    assert set(np.diff(machine.train(queue, source, 4000, gap)[-500:])) == {-1}


@pytest.mark.parametrize(("free", "oldest"), [(17_000, 7), (900, 0)])
def test_the_buffer_takes_half_of_the_free_memory_at_most(monkeypatch, free, oldest):
    machine, noise = Machine(), np.random.default_rng(0)
    source = echo.Echo(4, None, machine.clock)
    monkeypatch.setattr(source_module, "free_bytes", lambda: 1000 * free - source._buffer.nbytes)
    queue = ({**batch, "inputs": noise.random(125_000)} for batch in machine.workers(4))
    seen = machine.train(queue, source, 400)
    assert (np.maximum.accumulate(seen) - seen).max() == oldest  # Each takes a megabyte.


@pytest.mark.parametrize(("gap", "least", "most"), [(0.08, 0.65, 0.8), (1.0, 0.001, 0.03)])
def test_echoes_stop_if_they_are_only_memorised(gap, least, most):
    machine = Machine()
    source = echo.Echo(4, 64, machine.clock)
    seen = machine.train(machine.workers(4), source, 1200, gap)
    assert least < 1 - len(set(seen)) / len(seen) < most
    assert (len(source._buffer) == 0) == (gap == 1)


def stored_batches(monkeypatch):
    """Returns a list that gains the number of each batch that is stored."""
    stored, add = [], source_module.Buffer.add

    def counted(buffer, batch, most):
        stored.append(int(batch["index"]))
        add(buffer, batch, most)

    monkeypatch.setattr(source_module.Buffer, "add", counted)
    return stored


def test_a_wait_that_leaves_the_device_busy_stores_one_window_at_most(monkeypatch):
    machine, stored = Machine(20), stored_batches(monkeypatch)
    seen = machine.train(machine.batches(0.9), echo.Echo(4, 16, machine.clock))
    assert seen == list(range(2000)) and set(stored) <= set(range(4, 12))


def test_nothing_is_stored_between_tries_that_fail(monkeypatch):
    machine, stored = Machine(), stored_batches(monkeypatch)
    seen = machine.train(machine.batches(4), echo.Echo(4, 16, machine.clock), 6000)
    assert len(stored) < 0.2 * len(set(seen))


def loader_at(machine, seconds_at):
    """A loader with workers, whose time for a batch is a function of the batch's number."""
    loader = machine.workers(1)
    for number in itertools.count():
        loader._seconds = seconds_at(number)
        yield next(loader)


def test_storing_stops_if_it_slows_the_fresh_batches(monkeypatch):
    machine, stored = Machine(), stored_batches(monkeypatch)
    source = echo.Echo(4, None, machine.clock)
    # A buffer of over 100 batches pushes the data set out of the page cache.
    queue = loader_at(machine, lambda _: 6 if len(source._buffer) > 100 else 3)
    fresh = len(set(machine.train(queue, source, 8000)))
    assert len(stored) < 0.3 * fresh and machine.now / fresh < 1.2 * 3
    assert np.diff(stored)[np.diff(stored) > 1].min() > 512  # It rests between its tries.


@pytest.mark.parametrize(
    ("seconds_at", "fraction"),
    [(lambda n: 3 + 0.6 * np.sin(n / 160), 0.99), (lambda n: 3 if n < 300 else 5, 0.85)],
    ids=["with each epoch", "for good"],
)
def test_storing_goes_on_if_the_loader_slows_by_itself(monkeypatch, seconds_at, fraction):
    machine, stored = Machine(), stored_batches(monkeypatch)
    seen = machine.train(loader_at(machine, seconds_at), echo.Echo(4, 16, machine.clock), 20_000)
    assert len(stored) > fraction * len(set(seen))


def through_data_selection(keys, steps):
    run, queue = Run("nadamw", keys), iter([make_batch(index) for index in range(steps)])
    for step in range(steps):
        states = (run.state, run.rest), run.params, run.model_state
        run.step(run.module.data_selection(run.workload, queue, *states, keys, step, None))
    return run


def test_with_a_quick_loader_echoing_changes_no_bit():
    without, with_key = (through_data_selection(keys, 60) for keys in ({}, {"echo_limit": 3}))
    assert_close(with_key.params, without.params)
    assert with_key.state["repeats"] == 0


@pytest.mark.parametrize("limit", [0, 3])
def test_echoes_slow_the_schedule_and_resume_with_echoing_on_or_off(limit, caplog):
    keys = {"echo_limit": 3, "learning_rate": 0.01, "warmup_steps": 0, "schedule": "linear"}
    keys["echo_worth"] = 0.5
    run = Run("nadamw", keys).train(8)
    run.rest.echo.is_echo = True
    run.train(56).prepare_for_eval().hyperparameters = {**keys, "echo_limit": limit}
    resumed = run.resumed().step().prepare_for_eval()
    # Eight fresh batches and 56 echoes have moved it 36 steps along, of 100.
    assert resumed.log.rows[64]["learning_rate"] == pytest.approx(0.01 * 0.64)
    counts = [resumed.log.rows[64].get(f"{kind}_batches") for kind in ("fresh", "echoed")]
    assert counts == ([9, 56] if limit else [None, None])
    assert (resumed.rest.echo is not None) == ("starts empty" in caplog.text) == bool(limit)

"""Part 3: times a decoder's whole step in each precision, in interleaved rounds."""

import functools
import statistics

from submissions import nadamw, precision

from ..driver import Driver, transformer
from ..measure import interleaved, ratio
from .programs import as_on_accelerator
from .progress import Part, Row

_PRECISIONS = ("float32", "bfloat16", "fp8_hybrid")
_ROUNDS = 12
_STEPS_PER_ROUND = 5  # The host then runs ahead of the device, as it does in training.


def part(*, tiny: bool) -> Part:
    """Returns part 3, which has one case."""
    width, depth, context = (16, 1, 16) if tiny else (1024, 4, 512)
    case = functools.partial(_time_steps, width=width, depth=depth, context=context)
    return Part(title="3. Low precision", cases={f"width {width}, depth {depth}": case})


def _time_steps(*, width: int, depth: int, context: int) -> list[Row]:
    workload = transformer(width=width, depth=depth, context=context)
    with as_on_accelerator():
        drivers = {
            mode: Driver(nadamw, workload, batch_size=32, configuration={"precision": mode})
            for mode in _PRECISIONS
        }
    work = {mode: functools.partial(each.run, _STEPS_PER_ROUND) for mode, each in drivers.items()}
    seconds = interleaved(work, rounds=_ROUNDS)
    is_emulated = {"fp8_hybrid": not precision.fp8_is_native()}
    return [
        {
            "Precision": f"{mode} (emulated)" if is_emulated.get(mode) else mode,
            "Step, ms": 1e3 * statistics.median(seconds[mode]) / _STEPS_PER_ROUND,
            "Over float32 (quartiles)": ratio(seconds, name=mode, baseline="float32"),
        }
        for mode in _PRECISIONS
    ]

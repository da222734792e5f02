"""What XLA's GPU compiler says of the programs that a trial runs on four A100s."""

import dataclasses
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from submissions.core import HyperparameterError, StepConfig, evaluation
from submissions.core.programs import jitted
from submissions.core.workload import Batch, ModelState

from ..errors import ShimError, summary
from ..runner.loading import load_submission
from ..runner.search_space import Point
from . import official_models, topology
from .hlo import Contents, contents_of, scratch_bytes
from .memory import Memory, official_config

T = TypeVar("T")

GRADIENT, UPDATE, PERIODIC, STATISTICS = "gradient", "update", "periodic update", "statistics"
STEP_PROGRAMS = GRADIENT, UPDATE, PERIODIC
# These shorten the last stages of a compile, which come after the memory is laid out.
_QUICK = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
_KEY = jax.ShapeDtypeStruct((2,), np.uint32)


@dataclasses.dataclass(frozen=True)
class Program:
    scratch_bytes: int  # What one device allocates for a call, besides its arguments.
    contents: Contents
    seconds: float  # Of CPU time, to trace, lower and compile it.


def peaks(quick: Memory, programs: dict[str, Program]) -> dict[str, float]:
    """Returns all that a device holds during each program. `quick` says what it holds before."""
    return {
        # The gradient lies beside an update, and the evaluated weights beside their statistics.
        name: quick.resident + quick.weights * (name != GRADIENT) + program.scratch_bytes
        for name, program in programs.items()
    }


def memory_with(quick: Memory, programs: dict[str, Program]) -> Memory:
    """Returns the quick answer with the compiler's peaks in place of the estimated ones."""
    found = peaks(quick, programs)
    evaluation = max(quick.evaluation, found.pop(STATISTICS, 0))
    return dataclasses.replace(quick, training=max(found.values()), evaluation=evaluation)


def in_own_process(function: Callable[..., T], *arguments: object) -> T:
    """Calls a function that compiles for the A100s, which takes a JAX that was started for that."""
    with tempfile.TemporaryDirectory() as folder:
        (task := Path(folder, "task")).write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", str(task)]
        paths = {"PYTHONPATH": ":".join(str(Path(path).absolute()) for path in sys.path)}
        environment = topology.environment() | paths
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise ShimError(f"The compiler's process ended with: {done.stderr[-600:].strip()}")
        result, error = pickle.loads(task.read_bytes())
    if error:
        raise ShimError(error)
    return result


def serve() -> None:
    """The other process. It answers in the task's file."""
    task = Path(sys.argv[1])
    function, arguments = pickle.loads(task.read_bytes())
    topology.mesh()
    answer: tuple[object, str | None]
    try:
        answer = function(*arguments), None
    except (ShimError, HyperparameterError) as error:
        answer = None, str(error)
    except ModuleNotFoundError as error:
        answer = (
            None,
            f"The official model needs the module {error.name}. Install `algoperf[full]`.",
        )
    except jax.errors.JaxRuntimeError as error:
        answer = (
            None,
            f"XLA can't compile this without a GPU ({summary(error)[:300]}). Use --quick.",
        )
    task.write_bytes(pickle.dumps(answer))


def official_programs(path: str, point: Point | None, name: str, size: int) -> dict[str, Program]:
    """Those of the submission in a file, on an official workload at a batch size."""
    workload, params, model_state = official_models.abstract_model(name)
    config = official_config(load_submission(path), point, workload, params, topology.mesh())
    return programs_of(config, model_state, official_models.abstract_batch(name, size))


def programs_of(
    config: StepConfig, model_state: ModelState, batch: Batch, with_updates: bool = True
) -> dict[str, Program]:
    """Compiles all that a trial compiles on the clock, but for the copy of its average."""
    functions, params, programs = jitted(config), config.layout.abstract_params, {}
    config = shapes_of(config)
    state = shapes_of(jax.eval_shape(functions.init_state, config, params))
    programs[GRADIENT], gradient = compile_call(
        functions.gradient_step, config, state, params, model_state, batch, _KEY
    )
    if not with_updates:
        return programs
    number = jax.ShapeDtypeStruct((), np.float32)
    used = number if config.static_settings.finish_by_clock else None
    arguments = state, params, model_state, gradient, batch, _KEY, used, None
    announcing, omitting = config.with_periodic_work("announce"), config.with_periodic_work("omit")
    programs[UPDATE], (*_, metrics) = compile_call(functions.update_step, announcing, *arguments)
    if metrics.idle_steps is not None:
        programs[PERIODIC] = programs[UPDATE]
        programs[UPDATE], _ = compile_call(functions.update_step, omitting, *arguments)
    if evaluation.evaluates_other_weights(config) and evaluation.has_statistics(model_state):
        add_batch = evaluation.jitted(jax.tree.structure(config), config.layout)[1]
        programs[STATISTICS], _ = compile_call(
            add_batch, config, params, model_state, batch, _KEY, number
        )
    return programs


def compile_call(function: jax.stages.Wrapped, *arguments: object) -> tuple[Program, Any]:
    """Also returns the shapes of the results."""
    # Without a device, `as_text` is refused, and `memory_analysis` aborts on some programs.
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        traced = function.trace(*arguments)
        traced.lower().compile({**_QUICK, "xla_dump_to": folder})
        seconds = time.process_time() - started
        (text,), (buffers,) = (
            [path.read_text("utf-8") for path in Path(folder).glob(f"*after_optimizations{end}")]
            for end in (".txt", "-buffer-assignment.txt")
        )
    return Program(scratch_bytes(buffers), contents_of(text), seconds), shapes_of(traced.out_info)


def shapes_of(tree: T) -> T:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)

"""What XLA's GPU compiler says of the programs that a trial runs on four A100s."""

import dataclasses
import functools
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np

from submissions.core import HyperparameterError, StepConfig
from submissions.core.features import evaluation
from submissions.core.features.batches import has_statistics
from submissions.core.step import Carry, jitted
from submissions.core.workload import Batch, ModelState

from ..errors import ShimError, summary
from ..runner.plan.loading import load_submission
from ..runner.plan.objects import Source
from ..runner.plan.search_space import Configuration
from . import official_models, topology
from .hlo import Contents, contents_of, scratch_bytes
from .memory import Memory, official_config

T = TypeVar("T")

GRADIENT, UPDATE, PERIODIC, STATISTICS = "gradient", "update", "periodic update", "statistics"
STEP_PROGRAMS = GRADIENT, UPDATE, PERIODIC
PROGRAMS = *STEP_PROGRAMS, STATISTICS
# These shorten the last stages of a compile, which come after the memory is laid out.
_QUICK = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
_KEY = jax.ShapeDtypeStruct((2,), np.uint32)


@dataclasses.dataclass(frozen=True)
class Program:
    """A program holds XLA's figures for one compiled function."""

    scratch_bytes: int  # What one device allocates for a call, besides its arguments.
    contents: Contents
    seconds: float  # Of CPU time, to trace, lower and compile it.


def peaks(quick: Memory, programs: dict[str, Program]) -> dict[str, float]:
    """Returns a device's peak memory in each program. `quick` gives what it holds beforehand."""
    return {
        # An update also holds the gradient, and the statistics hold the evaluated weights.
        name: quick.resident + quick.weights * (name != GRADIENT) + program.scratch_bytes
        for name, program in programs.items()
    }


def memory_with(quick: Memory, programs: dict[str, Program]) -> Memory:
    """Returns the quick estimate with the compiler's peaks in place of the estimated ones."""
    found = peaks(quick, programs)
    evaluation = max(quick.evaluation, found.pop(STATISTICS, 0))
    return dataclasses.replace(quick, training=max(found.values()), evaluation=evaluation)


def in_own_process(function: Callable[..., T], /, *arguments: object, **keywords: object) -> T:
    """Calls a function in a new process whose JAX compiles for A100s, and returns its result."""
    with tempfile.TemporaryDirectory() as folder:
        task = Path(folder, "task")
        task.write_bytes(pickle.dumps(functools.partial(function, *arguments, **keywords)))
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
    """Runs the call of `in_own_process` in the new process, and writes the result to its file."""
    task = Path(sys.argv[1])
    call = pickle.loads(task.read_bytes())
    topology.mesh()
    answer: tuple[object, str | None]
    try:
        answer = call(), None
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


def official_programs(
    source: Source,
    configuration: Configuration | None,
    name: str,
    size: int,
    wanted: Collection[str] = PROGRAMS,
) -> dict[str, Program]:
    """Compiles a submission's programs for an official workload and a batch size."""
    workload, params, model_state = official_models.abstract_model(name)
    batch = official_models.abstract_batch(name, size)
    mesh = topology.mesh()
    first = model_state, batch
    config = official_config(load_submission(source), configuration, workload, params, mesh, first)
    return programs_of(config, model_state, batch, wanted)


def programs_of(
    config: StepConfig, model_state: ModelState, batch: Batch, wanted: Collection[str] = PROGRAMS
) -> dict[str, Program]:
    """Compiles the programs that a trial times, except the small copy of its weight average."""
    functions = jitted(config)
    params = config.layout.abstract_params
    programs = {}
    config = shapes_of(config)
    number = jax.ShapeDtypeStruct((), np.float32)
    state = shapes_of(jax.eval_shape(functions.init_state, config, params))
    carry = Carry(state, params, model_state)
    if GRADIENT in wanted:
        programs[GRADIENT] = compile_call(functions.compute_gradients, config, carry, batch, _KEY)
    if UPDATE in wanted:
        gradient = shapes_of(functions.compute_gradients.trace(config, carry, batch, _KEY).out_info)
        used = number if config.static_settings.finish_by_clock else None
        arguments = carry, gradient, batch, _KEY, used, jax.ShapeDtypeStruct((), np.bool_)
        update = functions.apply_gradients
        announcing = config.with_periodic_work("announce")
        programs[UPDATE] = compile_call(update, announcing, *arguments)
        if update.trace(announcing, *arguments).out_info[-1].idle_steps is not None:
            programs[PERIODIC] = programs[UPDATE]
            programs[UPDATE] = compile_call(update, config.with_periodic_work("omit"), *arguments)
    renews = config.evaluates_other_weights and has_statistics(model_state)
    if STATISTICS in wanted and renews:
        add_batch = evaluation.jitted(jax.tree.structure(config), config.layout)[1]
        programs[STATISTICS] = compile_call(
            add_batch, config, params, model_state, batch, _KEY, number
        )
    return programs


def compile_call(function: jax.stages.Wrapped, *arguments: object) -> Program:
    """Compiles a jitted function for these arguments, and reads its figures from XLA's dump."""
    # Without a device, `as_text` is refused, and `memory_analysis` aborts on some programs.
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        function.trace(*arguments).lower().compile({**_QUICK, "xla_dump_to": folder})
        seconds = time.process_time() - started
        (text,), (buffers,) = (
            [path.read_text("utf-8") for path in Path(folder).glob(f"*after_optimizations{end}")]
            for end in (".txt", "-buffer-assignment.txt")
        )
    return Program(scratch_bytes(buffers), contents_of(text), seconds)


def shapes_of(tree: T) -> T:
    """Returns a tree with each array replaced by its shape and dtype."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)

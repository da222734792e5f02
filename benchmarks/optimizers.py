"""The matrix optimizers beside NAdamW: step time on a transformer, and compile time on ViT."""

import argparse
import functools
import importlib
import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from algoperf_shim.importing import import_file
from algoperf_shim.runner.trial.compiles import forget_compiles
from algoperf_shim.workloads import mnist
from algoperf_shim.workloads.layers import TransformerBlock
from submissions import muon, shampoo
from submissions.core import AdamSettings, Context, Submission

from .driver import Driver, transformer
from .measure import describe_machine, interleaved, ratio, seconds

_OURS = ("nadamw", "muon", "shampoo", "soap")
_TOKENS, _CONTEXT = 8192, 128


class VitShapes(nn.Module):
    """The layer shapes of the official ViT-S/16."""

    @nn.compact
    def __call__(self, batch: dict[str, Any], train: bool, _: bool, dropout_rate: Any) -> jax.Array:
        x = nn.Conv(384, (16, 16), 16)(jnp.repeat(batch["inputs"], 3, axis=-1))
        x = x.reshape(len(x), -1, 384)
        for _layer in range(12):
            x = TransformerBlock(heads=6)(x, None, False, 0.0)
        return nn.Dense(1000, name="head")(nn.Dense(384)(nn.LayerNorm()(x).mean(axis=1)))


class Vit(mnist.Workload):
    """This workload has the layers of the official ViT, and serves only to time compiles."""

    model = VitShapes()
    output_layer = "head"


def as_module(hidden: Any) -> Any:
    """Returns a submission that applies a transformation to the matrices, and Adam to the rest."""

    def build(s: AdamSettings, context: Context) -> optax.GradientTransformation:
        return context.descend(context.by_role(hidden, optax.scale_by_adam()))

    submission = Submission(AdamSettings, build, traced=True)
    return SimpleNamespace(
        init_optimizer_state=submission.init_optimizer_state, update_params=submission.update_params
    )


def entries(archived_shampoo: Path | None) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Returns each optimizer to time, with its hyperparameters, by name."""
    found: dict[str, Any] = {n: (importlib.import_module(f"submissions.{n}"), {}) for n in _OURS}
    found["muon, float32"] = (muon, {"newton_schulz_dtype": "float32"})
    if hasattr(optax.contrib, "scale_by_muon"):
        numbers = optax.contrib.MuonDimensionNumbers()
        theirs = optax.contrib.scale_by_muon(
            weight_dimension_numbers=lambda ws: [numbers] * len(ws)
        )
        found["optax's muon"] = (as_module(theirs), {})
    if archived_shampoo:
        interval = shampoo.ShampooSettings.precondition_frequency
        make = import_file(archived_shampoo).distributed_shampoo
        theirs = make(
            -1.0, block_size=1024, preconditioning_compute_steps=interval, batch_axis_name=None
        )
        found["archived shampoo"] = (as_module(theirs), {})
    return found


def step_times(found: dict[str, Any], width: int, depth: int, rounds: int) -> None:
    """Prints each optimizer's step time over NAdamW's.

    A step that updates the preconditioner is timed apart, and counted once in each default
    interval.
    """
    workload = transformer(width, depth, _CONTEXT)

    def driver(module: Any, hparams: dict[str, Any]) -> Driver:
        return Driver(module, workload, _TOKENS // _CONTEXT, hparams)

    drivers = {name: driver(*entry) for name, entry in found.items()}
    for name in ("shampoo", "soap"):
        drivers[name] = driver(found[name][0], {"precondition_frequency": 10**6})
        drivers[f"{name} refresh"] = driver(found[name][0], {"precondition_frequency": 1})
    times = interleaved({n: functools.partial(d.run, 1) for n, d in drivers.items()}, rounds)
    for name in ("shampoo", "soap"):
        interval = found[name][0].SUBMISSION.settings.precondition_frequency
        pairs = zip(times[name], times.pop(f"{name} refresh"), strict=True)
        times[name] = [(plain * (interval - 1) + refresh) / interval for plain, refresh in pairs]
    print(
        f"Width {width}, {depth} layers: NAdamW {1e3 * statistics.median(times['nadamw']):.0f} ms"
    )
    for name in list(times)[1:]:
        note = ", without its refreshes" if name == "archived shampoo" else ""
        print(f"  {name}{note}: {ratio(times, name, 'nadamw')}", flush=True)


def compile_times(found: dict[str, Any]) -> None:
    """Prints each optimizer's compile time on the ViT."""
    times = {}
    for name, (module, hparams) in found.items():
        driver = Driver(module, Vit(), 8, hparams)
        forget_compiles()
        times[name] = seconds(lambda driver=driver: driver.traced().lower().compile())
        print(
            f"Compile on ViT, {name}: {times[name] / times['nadamw']:.2f} ({times[name]:.1f} s)",
            flush=True,
        )


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--widths", type=int, nargs="*", default=[256, 512])
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--skip_compile", action="store_true")
    parser.add_argument(
        "--archived_shampoo",
        type=Path,
        help="Also time upstream's distributed_shampoo.py, at this path.",
    )
    args = parser.parse_args()
    describe_machine()
    found = entries(args.archived_shampoo)
    for width in args.widths:
        step_times(found, width, args.depth, args.rounds)
    if not args.skip_compile:
        compile_times(found)


if __name__ == "__main__":
    main()

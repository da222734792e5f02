"""The final validation loss of `optim.sprint` with no settings, and of AdamW at each rate.

Both run in a plain loop. AdamW warms up for a tenth of the run and then follows a cosine.
"""

import argparse
import functools
import importlib
from collections.abc import Callable

import jax
import numpy as np
import optax

from algoperf_shim.workloads.batches import Batch
from submissions import optim

from .zoo.data import Case
from .zoo.pretrained import NewClasses, NewStyle

CASES: dict[str, Callable[[], Case]] = {
    "new_classes": NewClasses,
    "new_style": NewStyle,
    "minilm": lambda: importlib.import_module(".minilm", __package__).Workload(),
}


def final_losses(case: Case, data_dir: str | None, seeds: list[int]) -> Callable[..., np.ndarray]:
    steps, validation = case.step_hint, case.splits(data_dir)["validation"]
    cosine = optax.warmup_cosine_decay_schedule(0, 1, steps // 10, steps)

    def loss(params: optax.Params, batch: Batch) -> jax.Array:
        logits = case.model.apply({"params": params}, batch)
        return case._losses(batch["targets"], logits, 0.0).mean()

    @functools.partial(jax.jit, static_argnames="fine_tuning")
    def run(
        params: optax.Params, batches: Batch, rate: float | None, fine_tuning: bool | None = None
    ) -> jax.Array:
        optimizer = optim.sprint(steps, fine_tuning=fine_tuning)
        if rate is not None:
            optimizer = optax.adamw(lambda step: rate * cosine(step), weight_decay=0.01)

        def step(carry: tuple, batch: Batch) -> tuple:
            updates, state = optimizer.update(jax.grad(loss)(carry[0], batch), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        (params, state), _ = jax.lax.scan(step, (params, optimizer.init(params)), batches)
        return loss(optim.averaged_params(state, params) if rate is None else params, validation)

    def start(key: jax.Array) -> tuple[optax.Params, Batch]:
        queue = case._build_input_queue(key, "train", data_dir, case.chosen_batch_size)
        batches = [next(queue) for _ in range(steps)]
        return case.init_model_fn(key)[0], jax.tree.map(lambda *x: np.stack(x), *batches)

    starts = [start(jax.random.PRNGKey(seed)) for seed in seeds]
    return lambda *args, **keys: np.array([run(*own, *args, **keys) for own in starts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES)[:2], help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--rates", type=float, nargs="+", default=2.5e-4 * 2 ** np.arange(0, 5, 0.5)
    )
    parser.add_argument("--unrestrained", action="store_true", help="add `fine_tuning=False`")
    parser.add_argument("--data_dir")
    args = parser.parse_args()
    for name in args.cases:
        losses = final_losses(CASES[name](), args.data_dir, args.seeds)
        rows = {f"AdamW at {rate:.2g}": losses(rate) for rate in args.rates}
        rows["sprint"] = losses(None)
        if args.unrestrained:
            rows["sprint, as from scratch"] = losses(None, fine_tuning=False)
        for label, found in rows.items():
            print(f"| `{name}` | {label} | {found.mean():.3f} | {found.round(3)} |", flush=True)


if __name__ == "__main__":
    main()

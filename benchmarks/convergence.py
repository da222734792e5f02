"""Where training ends up in each precision, beside float32."""

import argparse
from typing import Any

import flax.linen as nn
import jax

from algoperf_shim.workloads import mnist, shakespeare
from algoperf_shim.workloads.base import SmallWorkload
from submissions import momentum, nadamw

from .driver import Driver
from .measure import describe_machine, print_table
from .precision import SETTINGS

_EPOCHS, _MLP_BATCH = 5, 512


class ReluMlp(nn.Module):
    """This is a ReLU network with four hidden layers."""

    @nn.compact
    def __call__(self, batch: dict[str, Any], *_: Any) -> jax.Array:
        x = batch["inputs"].reshape(-1, 784)
        for width in (512, 256, 256, 128):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


class FullMnist(mnist.Workload):
    """This workload trains on all 60,000 examples of MNIST."""

    model = ReluMlp()
    num_train_examples, num_validation_examples = 60_000, 0


def _results(driver: Driver, data_dir: str, split: str, periods: int, steps: int) -> list[Any]:
    workload: SmallWorkload = driver.workload
    queue = workload._build_input_queue(driver.rng, "train", data_dir, len(driver.batch["targets"]))
    results = []
    for _period in range(periods):
        for _ in range(steps):
            driver.batch = next(queue)
            driver.rng = jax.random.PRNGKey(driver.global_step)
            jax.block_until_ready(driver.run(1))
        metrics = workload._eval_model_on_split(
            split=split,
            num_examples=0,
            global_batch_size=workload.eval_batch_size,
            params=driver.params,
            model_state=None,
            rng=driver.rng,
            data_dir=data_dir,
        )
        results.append(metrics)
    return results


def mnist_accuracy(hparams: dict[str, Any], data_dir: str) -> float:
    """Returns the best test accuracy over the epochs, for SGD with momentum."""
    sgd = {"learning_rate": 0.1, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0}
    driver = Driver(momentum, FullMnist(), _MLP_BATCH, {**sgd, "beta1": 0.9, **hparams})
    results = _results(driver, data_dir, "test", _EPOCHS, 60_000 // _MLP_BATCH)
    return max(result["accuracy"] for result in results)


def shakespeare_loss(hparams: dict[str, Any], data_dir: str, fraction: float = 1.0) -> float:
    """Returns NAdamW's validation loss after a schedule of `fraction` of the step hint."""
    workload = shakespeare.Workload()
    driver = Driver(
        nadamw, workload, workload.default_batch_size, {"step_hint_factor": fraction, **hparams}
    )
    return _results(driver, data_dir, "validation", 1, int(fraction * workload.step_hint))[0][
        "loss"
    ]


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir")
    data_dir = parser.parse_args().data_dir
    describe_machine()
    results = {
        name: (mnist_accuracy(hparams, data_dir), shakespeare_loss(hparams, data_dir))
        for name, hparams in SETTINGS.items()
    }
    float32_accuracy, float32_loss = results["float32"]
    rows = []
    for name, (accuracy, loss) in results.items():
        figures = (accuracy, accuracy / float32_accuracy, loss, loss / float32_loss)
        rows.append([name, *(f"{figure:.4f}" for figure in figures)])
    header = ["Mode", "MNIST accuracy", "Over float32's", "Shakespeare loss", "Over float32's"]
    print_table(header, rows)


if __name__ == "__main__":
    main()

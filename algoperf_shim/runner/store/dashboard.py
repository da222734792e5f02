"""Sends a trial's measurements to Weights & Biases, as the official runner's --use_wandb does."""

import contextlib
import importlib.util
from pathlib import Path

from ...errors import ShimError, summary
from ...files import JsonObject
from ..plan.job import Job
from ..plan.options import Options
from ..plan.search_space import Configuration


def require_wandb() -> None:
    """Raises `ShimError` if Weights & Biases is not installed."""
    if importlib.util.find_spec("wandb") is None:
        raise ShimError(
            "--use_wandb needs the extra `wandb`. In the project's folder, run: "
            "pip install '.[wandb]'"
        )


class Dashboard(contextlib.ExitStack):
    """Logs a trial as one Weights & Biases run, which ends with the `with` block."""

    def __init__(self, job: Job, configuration: Configuration | None, options: Options) -> None:
        super().__init__()
        self._tags = [job.workload_name, options.framework]
        self._config = {**options.as_flags(), "batch_size": job.batch_size, **(configuration or {})}

    def start(self, folder: Path) -> None:
        """Starts the run, with its files in the trial's folder."""
        import wandb

        name = "/".join(filter(None, (self._config["experiment_name"], *folder.parts[-2:])))
        try:
            self._run = wandb.init(
                dir=folder,
                name=name,
                tags=self._tags,
                config=self._config,
                settings=wandb.Settings(console="off"),  # It would capture the progress bars.
            )
        except wandb.Error as error:
            raise ShimError(
                f"Weights & Biases did not start ({summary(error)}). Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from None
        self.push(lambda kind, *_: self._run.finish(exit_code=int(kind is not None)))

    def log(self, values: JsonObject) -> None:
        """Sends one row of measurements."""
        self._run.log(dict(values))  # It adds keys to what it is given.

"""Measures the rivals that ship in the wheel, and writes their files in algoperf_shim/rivals.

`measure` races them on every workload, which takes about an hour on two cores and can be resumed.
`confirm` is for a change to the code that should not change any result: it runs a sample of the
trials again and, if they agree, records that the results hold for the code as it is now.
`self` races Muon against its own results on other seeds, which should give a speed-up of 1.
"""

import argparse
import datetime
import importlib.metadata
import platform
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import msgspec

from algoperf_shim import api
from algoperf_shim.api.race_result import race_of
from algoperf_shim.files import atomic_write
from algoperf_shim.results.envelopes import Envelope
from algoperf_shim.results.typeset import markdown
from algoperf_shim.rivals import RIVALS, Rival, file_of, read_rival
from algoperf_shim.runner.launch.subjects import load_workloads
from algoperf_shim.runner.plan.loading import load_submission
from algoperf_shim.runner.plan.settings_files import TUNING_SEED
from algoperf_shim.runner.store.versions import code_of
from algoperf_shim.tuner.protocol import Rules

WORKLOADS = ("official_nine", "one_pass")


def write(rival: Rival, data_dir: str | None) -> None:
    """Writes a rival's file, with the digests of the present code and data."""
    workloads = load_workloads(WORKLOADS, data_dir)
    rival.code = code_of(load_submission(rival.submission)).digest
    rival.workloads = {name: loaded.version.digest for name, loaded in workloads.items()}
    content = msgspec.to_builtins(rival)
    envelopes = ",\n".join(msgspec.json.encode(x).decode() for x in content.pop("envelopes"))
    head = msgspec.json.format(msgspec.json.encode(content)).decode().removesuffix("\n}")
    with atomic_write(file_of(rival.submission)) as file:
        file.write(f'{head},\n  "envelopes": [\n{envelopes}\n]\n}}\n'.encode())


def measure(**where: Any) -> None:
    """Races the rivals on every workload, and writes their files."""
    race = api.race(workloads=WORKLOADS, rivals=RIVALS, measure_rivals=True, **where)
    packages = ("algoperf-submissions", "jax", "optax", "flax")
    made_with = {
        "command": "python -m benchmarks.rivals measure",
        "rules": Rules().as_json(),
        "tuning_seed": TUNING_SEED,
        "date": datetime.date.today().isoformat(),
        "versions": {name: importlib.metadata.version(name) for name in packages},
        "python": platform.python_version(),
        "device": f"{jax.devices()[0].device_kind} ({platform.machine()})",
    }
    for name in RIVALS:
        envelopes = [envelope for envelope in race.envelopes if envelope.entry == name]
        write(Rival(submission=name, made_with=made_with, envelopes=envelopes), where["data_dir"])
    print(markdown(race.tables["speedups"]))


def rerun(envelope: Envelope, **where: Any) -> float:
    """Returns today's final loss for the envelope's smallest budget and first seed."""
    smallest = envelope.budgets[0]
    study = api.study(
        envelope.entry,
        envelope.workload,
        hparams={"dropout_rate": None, **smallest.hparams},
        step_hint=smallest.steps,
        eval_period_steps=smallest.steps,
        stop_at_target=False,
        rng_seed=envelope.seeds[0],
        num_studies=1,
        experiment_dir=Path(
            where.pop("experiment_dir"), "reruns", envelope.workload, envelope.entry
        ),
        **where,
    )
    rows = api.compare(study.folder).rows
    return next(row["loss"] for row in rows if row["submission"] == study.labels[envelope.entry])


def agrees(envelope: Envelope, loss: float) -> bool:
    """Returns whether a new loss is within two deviations over the seeds of the recorded one.

    Another machine rounds differently, which may change a run as much as another seed does.
    """
    losses = [loss for loss in envelope.budgets[0].losses if loss is not None]
    return abs(loss - losses[0]) <= 2 * statistics.stdev(losses)


def confirm(workloads: Sequence[str], **where: Any) -> None:
    """Runs a sample of each rival's trials again, and renews its digests if they agree."""
    for name in RIVALS:
        rival = read_rival(name)
        for envelope in (x for x in rival.envelopes if x.workload in workloads or not workloads):
            loss = rerun(envelope, **where)
            before = envelope.budgets[0].losses[0]
            print(f"{name} on {envelope.workload}: {loss:.6g}, and it was {before:.6g}", flush=True)
            if not agrees(envelope, loss):
                sys.exit("That result has changed. Run `measure`.")
        write(rival, where["data_dir"])


def race_against_itself(**where: Any) -> None:
    """Races Muon against its shipped results, reusing the searches of `measure` if they exist."""
    again = api.race("muon", WORKLOADS, rivals=(), rng_seed=len(Rules().seeds), **where)
    renamed = [msgspec.structs.replace(x, entry="muon on other seeds") for x in again.envelopes]
    race = race_of([*read_rival("muon").envelopes, *renamed], "muon", again.folder)
    print(markdown(race.tables["speedups"]))


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["measure", "confirm", "self"])
    parser.add_argument(
        "--workloads", nargs="*", default=[], help="Let `confirm` run only these workloads again."
    )
    parser.add_argument("--data_dir")
    parser.add_argument("--experiment_dir", default="experiments/rivals")
    parser.add_argument("--jobs", type=int, default=2)
    where = vars(parser.parse_args())
    action = where.pop("action")
    workloads = where.pop("workloads")
    if action == "confirm":
        confirm(workloads, **where)
    elif action == "self":
        race_against_itself(**where)
    else:
        measure(**where)


if __name__ == "__main__":
    main()

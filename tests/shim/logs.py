"""Writes logs by hand, in the official layout."""

import json

from algoperf_shim.results.targets import known_targets

TARGETS = known_targets()
HEADER = "global_step,score,validation/loss,validation/num_examples"


def write_curve(root, submission, rows, *, workload="mnist", study=0, trial=1, header=None):
    """A trial whose evaluations are `rows` of the step, the seconds and the target's metric."""
    folder = root / submission / f"study_{study}" / f"{workload}_jax" / f"trial_{trial}"
    folder.mkdir(parents=True)
    header = header or f"global_step,score,{TARGETS[workload].column}"
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    (folder / "eval_measurements.csv").write_text("\n".join(lines) + "\n")
    return folder


def write_trial(root, submission, study, seconds, *, workload="criteo1tb", trial=1, steps=200):
    """A trial that meets criteo1tb's or fastmri's target after `seconds`, or with `None` never."""
    metric, bad, good = ("ssim", 0.5, 0.8) if workload == "fastmri" else ("loss", 0.5, 0.1)
    rows = [(1, 0.5, bad), (steps, seconds or 999, good if seconds else bad), (9999, 9999, bad)]
    rows, header = [(*row, 64) for row in rows], HEADER.replace("loss", metric)
    return write_curve(
        root, submission, rows, workload=workload, study=study, trial=trial, header=header
    )


def write_run(
    root, submission, seed, rows, *, study=None, trial=1, flags=(), outcome=(), facts=(), hparams=()
):
    """A finished trial of our runner on a workload with a target accuracy of 0.9.

    `rows` are the step, the accuracy and the loss of each evaluation. The last four arguments are
    added to flags_0.json, outcome.json, meta_data_0.json and hparams.json.
    """
    folder = write_curve(
        root,
        submission,
        [(step, step * 7.77, accuracy, loss) for step, accuracy, loss in rows],
        workload="own",
        study=seed if study is None else study,
        trial=trial,
        header="global_step,score,validation/accuracy,validation/loss",
    )
    target = {"workload.target_metric_name": "accuracy", "workload.validation_target_value": 0.9}
    files = {
        "flags_0": {"submission_name": submission, "rng_seed": seed} | dict(flags),
        "outcome": {"ending": "step limit", "steps": rows[-1][0]} | dict(outcome),
        "meta_data_0": target | dict(facts),
        "hparams": dict(hparams),
    }
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder

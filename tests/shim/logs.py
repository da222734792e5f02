"""Writes logs by hand, in the official layout."""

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

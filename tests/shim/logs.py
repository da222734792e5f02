"""Writes logs by hand, in the official layout."""

HEADER = "global_step,score,validation/loss,validation/num_examples"


def write_trial(root, submission, study, seconds, *, workload="criteo1tb", trial=1, steps=200):
    """A trial that meets criteo1tb's or fastmri's target after `seconds`, or with `None` never."""
    folder = root / submission / f"study_{study}" / f"{workload}_jax" / f"trial_{trial}"
    folder.mkdir(parents=True)
    metric, bad, good = ("ssim", 0.5, 0.8) if workload == "fastmri" else ("loss", 0.5, 0.1)
    rows = [(1, 0.5, bad), (steps, seconds or 999, good if seconds else bad), (9999, 9999, bad)]
    lines = [HEADER.replace("loss", metric), *("{},{},{},64".format(*row) for row in rows)]
    (folder / "eval_measurements.csv").write_text("\n".join(lines) + "\n")
    return folder

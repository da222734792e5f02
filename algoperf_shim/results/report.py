"""One self-contained HTML page. The template escapes all but the charts."""

import json
import math
from pathlib import Path

import jinja2
import numpy as np
from markupsafe import Markup

from . import charts, summary
from .logs import Logs, Trial
from .problems import by_kind
from .scoring import Scores
from .tables import STEP, read_columns

_TRAINING = {"loss": "training loss", "grad_norm": "gradient norm"}


def render(logs: Logs, scores: Scores, baseline: str | None) -> str:
    known = len(logs.problems)
    ranked, profiles = list(scores.ranking()), scores.profiles()
    page = {
        "title": logs.root.resolve().name,
        "by": scores.by,
        "leaderboard": summary.leaderboard(scores),
        "baseline": baseline,
        "speedups": baseline and summary.speedup_table(scores, baseline),
        "legend": [(name, *charts.style_of(rank)) for rank, name in enumerate(ranked)],
        "profile": Markup(charts.profile_chart([profiles[name] for name in ranked], scores.by)),
        "workloads": [_workload(logs, scores, ranked, workload) for workload in scores.workloads],
    }
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return environment.from_string(template).render(
        page, problems=by_kind(scores.problems + logs.problems[known:])
    )


def _workload(logs: Logs, scores: Scores, ranked: list[str], workload: str) -> dict[str, object]:
    shown = {}
    for rank, submission in enumerate(ranked):
        if trials := sorted(
            scores.best.get((submission, workload), {}).values(),
            key=lambda t: t.to_target(scores.by),
        ):
            shown[rank] = trials[(len(trials) - 1) // 2]
    target, unit = logs.targets[workload], "steps" if scores.by == "steps" else "seconds"
    validation = {
        rank: (
            [getattr(e, scores.by) for e in trial.evaluations],
            [e.value for e in trial.evaluations],
        )
        for rank, trial in shown.items()
    }
    figures = [charts.curve_chart(validation, unit, f"validation {target.metric}", target.value)]
    logged = {rank: _training_curves(logs, trial) for rank, trial in shown.items()}
    absent = []
    for column, label in _TRAINING.items():
        if curves := {rank: found[column] for rank, found in logged.items() if column in found}:
            figures.append(charts.curve_chart(curves, "steps", label))
        else:
            absent.append(label)
    trials = [trial for trial in logs.trials if trial.workload == workload]
    header = ["submission", "study", "trial", "outcome", "seconds to target", "steps to target"]
    return {
        "name": workload,
        "target": target,
        "figures": [Markup(figure) for figure in figures],
        "absent": absent,
        "trials": (
            [*header, f"best {target.metric}", "hyperparameters"],
            [_row(logs, t) for t in trials],
        ),
    }


def _training_curves(logs: Logs, trial: Trial) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The step's own log stops being dense at step 100, so the evaluations' loss is preferred."""
    curves = {}
    sources = {
        "measurements.csv": ("loss", "grad_norm"),
        "eval_measurements.csv": ("train/loss", "train/ctc_loss"),
    }
    for file, names in sources.items():
        if not (path := trial.folder / file).exists():
            continue
        problems: list[str] = []
        columns = read_columns(path, (STEP, *names), problems.append)
        for problem in problems if file == "measurements.csv" else ():  # The other's are known.
            logs.note(path, problem)
        for name in columns.keys() - {STEP}:
            steps, values = np.array(columns[STEP]), np.array(columns[name])
            if (kept := np.isfinite(values)).any():
                curves["loss" if "loss" in name else name] = (steps[kept], values[kept])
    return curves


def _row(logs: Logs, trial: Trial) -> list[str]:
    best = trial.best_value()
    outcome = "target reached" if math.isfinite(trial.to_target("time")) else "target missed"
    if trial.cut_short and not trial.outcome:
        outcome = "not finished"
    if trial.evaluations and not math.isfinite(trial.evaluations[-1].value):
        outcome = "diverged"
    details = [str(trial.outcome[key]) for key in ("ending", "message") if trial.outcome.get(key)]
    hyperparameters = logs.read_json(trial.folder / "hparams.json")
    return [
        trial.submission,
        trial.study.removeprefix("study_"),
        str(trial.number),
        ": ".join(dict.fromkeys((outcome, *details))),
        *(summary.amount(trial.to_target(by), by) for by in ("time", "steps")),
        "-" if math.isnan(best) else f"{best:.5g}",
        ", ".join(f"{key}={_text(value)}" for key, value in hyperparameters.items()) or "none",
    ]


def _text(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)

"""The protocol of a race (Wen et al. 2025, arXiv 2509.02046): searches, and then a study.

Every tuned entry gets the same search at each budget, on a schedule that ends there. Its winners
then run on fresh seeds, whose final losses make its envelope.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from .. import rivals
from ..errors import ShimError
from ..results.divergence import DIVERGED
from ..results.envelopes import BudgetResult, Envelope
from ..runner.launch import display, study
from ..runner.launch.launchers import Runner
from ..runner.launch.subjects import LoadedWorkload, Subjects
from ..runner.launch.tasks import Ended
from ..runner.plan.entrants import Entrant
from ..runner.plan.loading import LoadedSubmission
from ..runner.plan.options import Options
from ..runner.plan.presets import TUNING_SEED, Preset
from ..runner.plan.search_space import Choice, Point
from ..runner.store.records import higher_is_better
from ..runner.trial.progress import CRASHED
from . import campaign
from .coordinates import LEARNING_RATE
from .procedure import MOST, edges
from .ranges import BATCH_SIZE, Axis
from .search import Finding, Objective, hparams_of
from .spaces import Request

Mode = Literal["tuned", "untuned", "anytime"]

BUDGETS = (0.25, 0.5, 1.0)
NUM_SEEDS = 5
QUICK_WORKLOADS = ("small_lm", "small_vit", "small_wmt")

# A linear decay to zero is the strongest of the usual schedules (Defazio et al., arXiv 2310.07831).
_ENDS_AT_THE_BUDGET = {"schedule": "linear", "decay_steps_factor": 1.0, "end_factor": 0.0}
_GRADIENT_CLIPS = (1.0, None, 0.01)  # The usual norm, none, and one that every gradient exceeds.
_AVERAGE_SPAN = 0.1  # Of the steps so far.


class Entry(NamedTuple):
    """An entry of a race is a run configuration with a label and a tuning mode."""

    label: str
    entrant: Entrant
    mode: Mode


class Rules(NamedTuple):
    """The rules of a race give its budgets, its seeds and the trials for each search."""

    budgets: Sequence[float] = BUDGETS
    seeds: Sequence[int] = tuple(range(NUM_SEEDS))
    num_tuning_trials: int = MOST

    def request(self, more_axes: dict[str, Axis]) -> Request:
        """Returns the request for an entry's search, with `more_axes` added to its space."""
        return Request(
            method="coordinate",
            num_tuning_trials=self.num_tuning_trials,
            horizons=self.budgets,
            by_loss=True,
            more_axes=more_axes,
        )

    def steps_on(self, loaded: LoadedWorkload) -> list[int]:
        """Returns each budget in steps on a workload, and refuses budgets that coincide."""
        steps = self.request({}).budgets_on(loaded.workload)
        if len(set(steps)) < len(steps):
            raise ShimError(
                f"On {loaded.name} the budgets come to {steps} steps. MatrixSharding them more."
            )
        return steps

    def as_json(self) -> dict[str, object]:
        """Returns the rules in the form in which a rival's file records them."""
        return msgspec.json.decode(msgspec.json.encode(self._asdict()))


class _Heat(NamedTuple):
    """One entry on one workload."""

    entry: Entry
    loaded: LoadedWorkload

    @property
    def key(self) -> tuple[str, str]:
        """Returns the entry's label and the workload's name."""
        return self.entry.label, self.loaded.name


def measure(
    entries: Sequence[Entry],
    workloads: Mapping[str, LoadedWorkload],
    rules: Rules,
    shared: Options,
    root: Path,
    runner: Runner,
    reuse_rivals: bool = True,
) -> list[Envelope]:
    """Returns each entry's envelope on each workload. It runs only what is not known yet."""
    subjects, envelopes, heats = Subjects(), {}, []
    every = [_Heat(entry, loaded) for loaded in workloads.values() for entry in entries]
    for heat in every:
        if reuse_rivals and (known := _shipped(heat, rules, shared, subjects)):
            envelopes[heat.key] = known
        else:
            heats.append(heat)
    plain = [heat for heat in heats if heat.entry.mode != "tuned"]
    cells = {heat.key: _cells(heat, None, rules, shared, subjects) for heat in plain}
    campaigns = [
        _campaign(entry, own, rules, shared, subjects)
        for entry in entries
        if entry.mode == "tuned" and (own := [heat for heat in heats if heat.entry is entry])
    ]
    study_steps = len(rules.seeds) * sum(_steps_for_a_seed(heat, rules) for heat in heats)
    _announce(campaigns, len(envelopes), study_steps)

    findings: dict[tuple[str, str], Finding] = {}
    searcher = _showing_progress(runner, later_steps=study_steps)
    with campaign.placed(campaigns, root / "searches", searcher) as placed:
        searches = {(x.label, search.name): search for x in placed for search in x.first_searches}
        findings.update(
            zip(searches, campaign.finished([*searches.values()], searcher), strict=True)
        )
    for heat in heats:
        if heat.key in findings:
            cells[heat.key] = _cells(heat, findings[heat.key], rules, shared, subjects)
    ended = _run_study(cells, root / "seeds", _showing_progress(runner, later_steps=0))
    for heat in heats:
        envelopes[heat.key] = _envelope(heat, findings.get(heat.key), ended[heat.key], rules)
    return [envelopes[heat.key] for heat in every]


def _shipped(heat: _Heat, rules: Rules, shared: Options, subjects: Subjects) -> Envelope | None:
    """Returns a rival's measured envelope, if this race would measure the very same thing."""
    entrant, name = heat.entry.entrant, heat.loaded.name
    if heat.entry.mode != "tuned" or entrant != Entrant(entrant.source) or shared.hparams:
        return None
    rival = rivals.read_rival(str(subjects.submission(entrant.source).source))
    subject, made_with = subjects.of(entrant.source, heat.loaded), rival.made_with.get("rules", {})
    is_same = (
        rival.code == subject.code.digest
        and rival.workloads.get(name) == subject.version.workload
        and all(
            made_with.get(key) == rules.as_json()[key] for key in ("budgets", "num_tuning_trials")
        )
        and set(rules.seeds) <= set(made_with.get("seeds", ()))
    )
    if not is_same:
        return None
    (envelope,) = (envelope for envelope in rival.envelopes if envelope.workload == name)
    kept = [envelope.seeds.index(seed) for seed in rules.seeds]
    budgets = [
        msgspec.structs.replace(
            budget,
            losses=[budget.losses[index] for index in kept],
            metrics=[budget.metrics[index] for index in kept],
        )
        for budget in envelope.budgets
    ]
    return msgspec.structs.replace(
        envelope, entry=heat.entry.label, seeds=list(rules.seeds), budgets=budgets
    )


def _without_echoing(submission: LoadedSubmission) -> Point:
    """Returns the hyperparameters that turn echoing off, if the submission has it on by default.

    Echoed batches would make the number of examples depend on the machine's speed. The step limit
    of a race turns the default off anyway, but not a value from a settings file, which this
    overrides.
    """
    definition = submission.definition
    return {"echo_limit": 0} if definition and definition.settings.echo_limit else {}


def _campaign(
    entry: Entry, heats: Sequence[_Heat], rules: Rules, shared: Options, subjects: Subjects
) -> campaign.Campaign:
    submission = subjects.submission(entry.entrant.source)
    fixed, axes = _without_echoing(submission), dict[str, Axis]()
    if submission.definition and not submission.definition.clips:
        axes["grad_clip"] = Choice(list(_GRADIENT_CLIPS))
    # An algorithm that evaluates an average of its own, as a schedule-free one does, keeps that.
    if submission.definition and not submission.definition.eval_params:
        fixed |= _ENDS_AT_THE_BUDGET
        axes["weight_average"] = Choice(["none", "growing"])
        if submission.definition.settings.weight_average == "none":
            fixed["average_span_factor"] = _AVERAGE_SPAN
    return campaign.plan(
        label=entry.label,
        entrant=entry.entrant,
        workloads={heat.loaded.name: heat.loaded for heat in heats},
        request=rules.request(axes | {key: Choice([value]) for key, value in fixed.items()}),
        shared=shared.but(rng_seed=TUNING_SEED),
        subjects=subjects,
    )


def _cells(
    heat: _Heat, finding: Finding | None, rules: Rules, shared: Options, subjects: Subjects
) -> list[study.Cell]:
    """Returns the study's trials for each budget and seed, or for an anytime entry, each seed."""
    (label, entrant, mode), loaded = heat
    submission, steps = subjects.submission(entrant.source), rules.steps_on(loaded)
    cells = []
    for index in [len(steps) - 1] if mode == "anytime" else range(len(steps)):
        if finding:
            found = finding.by_budget[index]
            preset = Preset(
                submission_path=str(entrant.source),
                name=label,
                hparams=hparams_of(found.winner.point),
                batch_size=found.winner.point.get(BATCH_SIZE),
                tuning_trials=found.trials,
                tuned_code=found.search.subject.code.digest,
            )
            runs = Entrant(entrant.source, preset)
        else:
            hparams = _without_echoing(submission) | shared.hparams | entrant.hparams
            runs = dataclasses.replace(entrant, hparams=hparams)
        options = shared.but(
            step_hint=steps[index],
            eval_period_steps=math.gcd(*steps) if mode == "anytime" else steps[index],
            tuning_ruleset="self",
            stop_at_target=False,
            timed=False,
        )
        name = label if mode == "anytime" else f"{label}_budget{rules.budgets[index]:g}"
        cells += study.plan({name: runs}, {loaded.name: loaded}, rules.seeds, 1, options, subjects)
    return cells


def _steps_for_a_seed(heat: _Heat, rules: Rules) -> int:
    steps = rules.steps_on(heat.loaded)
    return steps[-1] if heat.entry.mode == "anytime" else sum(steps)


def _announce(campaigns: Sequence[campaign.Campaign], known: int, study_steps: int) -> None:
    efforts = [search.expected([]) for one in campaigns for search in one.first_searches]
    if known:
        display.announce(f"{known} envelopes of the rivals are already measured.")
    if study_steps:
        display.announce(
            f"The whole race takes about {sum(x.steps for x in efforts) + study_steps:,} steps. "
            "The time left is shown once a few trials have ended."
        )


def _showing_progress(runner: Runner, later_steps: int) -> Runner:
    watch = functools.partial(display.show_progress, later_steps=later_steps, each_trial=False)
    return dataclasses.replace(runner, watch=runner.watch or watch)


def _run_study(
    cells: Mapping[tuple[str, str], list[study.Cell]], root: Path, runner: Runner
) -> dict[tuple[str, str], list[Ended]]:
    """Returns each cell's one trial, in the order of the cells."""
    keys = [key for key, own in cells.items() for _ in own]
    every = [cell for own in cells.values() for cell in own]
    results, refusals = study.run(every, root, runner) if every else ([], [])
    if refusals:
        raise ShimError("\n".join(refusals))
    ended: dict[tuple[str, str], list[Ended]] = collections.defaultdict(list)
    for key, result in zip(keys, results, strict=True):
        ended[key] += result.ended
    return ended


def _envelope(
    heat: _Heat, finding: Finding | None, ended: Sequence[Ended], rules: Rules
) -> Envelope:
    workload, seeds = heat.loaded.workload, len(rules.seeds)
    metric, higher = workload.target_metric_name, bool(higher_is_better(workload))
    steps, budgets = rules.steps_on(heat.loaded), []
    options = ended[0].trial.options
    for index in range(len(steps)):
        is_anytime = heat.entry.mode == "anytime"
        trials = ended if is_anytime else ended[index * seeds :][:seeds]
        last = trials[0].trial.options.max_global_steps or 0
        step = round(last * steps[index] / steps[-1]) if is_anytime else last
        losses = [
            _value_at(step, trial, Objective(metric, higher, by_loss=True)) for trial in trials
        ]
        metrics = [_value_at(step, trial, Objective(metric, False)) for trial in trials]
        found = finding.by_budget[index] if finding else None
        budgets.append(
            BudgetResult(
                steps=step,
                examples=step * (options.batch_size or 0),
                hparams=hparams_of(found.winner.point) if found else options.hparams,
                tuning_trials=found.trials if found else options.tuned_with or 0,
                losses=losses,
                metrics=metrics,
                learning_rate_sweep=_learning_rate_sweep(found) if found else [],
                edges=_edges(found) if found else [],
            )
        )
    return Envelope(
        entry=heat.entry.label,
        workload=heat.loaded.name,
        mode=heat.entry.mode,
        metric=metric,
        higher_is_better=higher,
        batch_size=options.batch_size or 0,
        width=getattr(workload, "width", None),
        family=getattr(workload, "family", ""),
        seeds=list(rules.seeds),
        budgets=budgets,
        note="tuned on other code" if options.tuned_on_other_code else "",
    )


def _value_at(step: int, trial: Ended, objective: Objective) -> float | None:
    """Returns `None` if the trial had diverged or crashed by that step."""
    outcome = trial.outcome
    if outcome.ending == CRASHED or (outcome.ending == DIVERGED and step >= outcome.steps):
        return None
    value = objective.curve(trial.folder).get(step, math.inf)
    return value if math.isfinite(value) else None


def _learning_rate_sweep(found: Finding) -> list[tuple[float, float | None]]:
    """Returns the trials that differ from the winner in the learning rate alone."""
    winner = found.winner.point
    if LEARNING_RATE not in winner:
        return []
    alike = [
        x for x in found.searched if x.point | {LEARNING_RATE: winner[LEARNING_RATE]} == winner
    ]
    alike.sort(key=lambda result: result.point[LEARNING_RATE])
    return [(x.point[LEARNING_RATE], x.loss if math.isfinite(x.loss) else None) for x in alike]


def _edges(found: Finding) -> list[str]:
    """Returns the hyperparameters with a range, in which the winner lacks a tried neighbour."""
    keys = [x.key for x in edges(found.winner.point, [result.point for result in found.searched])]
    return [key for key in keys if not isinstance(found.search.space.axes.get(key), Choice)]

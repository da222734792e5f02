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
from ..results.marks import caveats
from ..runner.launch import display, study
from ..runner.launch.launchers import Runner
from ..runner.launch.subjects import LoadedWorkload, Subjects
from ..runner.launch.tasks import Ended
from ..runner.plan.loading import LoadedSubmission
from ..runner.plan.options import Options
from ..runner.plan.run_configs import RunConfig
from ..runner.plan.search_space import Choice, Configuration
from ..runner.plan.settings_files import TUNING_SEED, SettingsFile
from ..runner.store.records import higher_is_better
from ..runner.trial.progress import CRASHED
from . import sweep
from .coordinates import LEARNING_RATE
from .quasi_random import MAX_SEARCH_TRIALS, edges
from .ranges import BATCH_SIZE, Axis
from .search import Objective, SearchResult, hparams_of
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
    run_config: RunConfig
    mode: Mode


class Rules(NamedTuple):
    """The rules of a race give its budgets, its seeds and the trials for each search."""

    budgets: Sequence[float] = BUDGETS
    seeds: Sequence[int] = tuple(range(NUM_SEEDS))
    num_tuning_trials: int = MAX_SEARCH_TRIALS

    def request(self, more_axes: dict[str, Axis]) -> Request:
        """Returns the request for an entry's search, with `more_axes` added to its space."""
        return Request(
            method="coordinate",
            num_tuning_trials=self.num_tuning_trials,
            step_fractions=self.budgets,
            by_loss=True,
            more_axes=more_axes,
        )

    def steps_on(self, loaded: LoadedWorkload) -> list[int]:
        """Returns each budget in steps on a workload, and refuses budgets that coincide."""
        steps = self.request({}).budgets_on(loaded.workload)
        if len(set(steps)) < len(steps):
            raise ShimError(
                f"On {loaded.name} the budgets come to {steps} steps. Spread them more."
            )
        return steps

    def as_json(self) -> dict[str, object]:
        """Returns the rules in the form in which a rival's file records them."""
        return msgspec.json.decode(msgspec.json.encode(self._asdict()))


class _EntryOnWorkload(NamedTuple):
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
    subjects = Subjects()
    envelopes = {}
    pairs = []
    every = [_EntryOnWorkload(entry, loaded) for loaded in workloads.values() for entry in entries]
    for pair in every:
        if reuse_rivals and (known := _shipped(pair, rules, shared, subjects)):
            envelopes[pair.key] = known
        else:
            pairs.append(pair)
    plain = [pair for pair in pairs if pair.entry.mode != "tuned"]
    cells = {pair.key: _cells(pair, None, rules, shared, subjects) for pair in plain}
    sweeps = [
        _plan_sweep(entry, own, rules, shared, subjects)
        for entry in entries
        if entry.mode == "tuned" and (own := [pair for pair in pairs if pair.entry is entry])
    ]
    study_steps = len(rules.seeds) * sum(_steps_for_a_seed(pair, rules) for pair in pairs)
    _announce(sweeps, len(envelopes), study_steps)

    findings: dict[tuple[str, str], SearchResult] = {}
    searcher = _showing_progress(runner, later_steps=study_steps)
    with sweep.reserve_folders(sweeps, root / "searches", searcher) as placed:
        searches = {(x.label, search.name): search for x in placed for search in x.first_searches}
        findings.update(
            zip(searches, sweep.run_searches([*searches.values()], searcher), strict=True)
        )
    for pair in pairs:
        if pair.key in findings:
            cells[pair.key] = _cells(pair, findings[pair.key], rules, shared, subjects)
    ended = _run_study(cells, root / "seeds", _showing_progress(runner, later_steps=0))
    for pair in pairs:
        envelopes[pair.key] = _envelope(pair, findings.get(pair.key), ended[pair.key], rules)
    return [envelopes[pair.key] for pair in every]


def _shipped(
    pair: _EntryOnWorkload, rules: Rules, shared: Options, subjects: Subjects
) -> Envelope | None:
    """Returns a rival's measured envelope, if this race would measure the very same thing."""
    run_config, name = pair.entry.run_config, pair.loaded.name
    if pair.entry.mode != "tuned" or run_config != RunConfig(run_config.source) or shared.hparams:
        return None
    rival = rivals.read_rival(str(subjects.submission(run_config.source).source))
    subject = subjects.of(run_config.source, pair.loaded)
    made_with = rival.made_with.get("rules", {})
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
        envelope, entry=pair.entry.label, seeds=list(rules.seeds), budgets=budgets
    )


def _without_echoing(submission: LoadedSubmission) -> Configuration:
    """Returns the hyperparameters that turn echoing off, if the submission has it on by default.

    Echoed batches would make the number of examples depend on the machine's speed. The step limit
    of a race turns the default off anyway, but not a value from a settings file, which this
    overrides.
    """
    definition = submission.definition
    return {"echo_limit": 0} if definition and definition.settings.echo_limit else {}


def _plan_sweep(
    entry: Entry,
    pairs: Sequence[_EntryOnWorkload],
    rules: Rules,
    shared: Options,
    subjects: Subjects,
) -> sweep.Sweep:
    submission = subjects.submission(entry.run_config.source)
    fixed = _without_echoing(submission)
    axes = dict[str, Axis]()
    if submission.definition and not submission.definition.clips:
        axes["grad_clip"] = Choice(list(_GRADIENT_CLIPS))
    # An algorithm that evaluates an average of its own, as a schedule-free one does, keeps that.
    if submission.definition and not submission.definition.eval_params:
        fixed |= _ENDS_AT_THE_BUDGET
        axes["weight_average"] = Choice(["none", "growing"])
        if submission.definition.settings.weight_average == "none":
            fixed["average_span_factor"] = _AVERAGE_SPAN
    return sweep.plan(
        label=entry.label,
        run_config=entry.run_config,
        workloads={pair.loaded.name: pair.loaded for pair in pairs},
        request=rules.request(axes | {key: Choice([value]) for key, value in fixed.items()}),
        shared=shared.but(rng_seed=TUNING_SEED),
        subjects=subjects,
    )


def _cells(
    pair: _EntryOnWorkload,
    search_result: SearchResult | None,
    rules: Rules,
    shared: Options,
    subjects: Subjects,
) -> list[study.Cell]:
    """Returns the study's trials for each budget and seed, or for an anytime entry, each seed."""
    (label, run_config, mode), loaded = pair
    submission = subjects.submission(run_config.source)
    steps = rules.steps_on(loaded)
    cells = []
    for index in [len(steps) - 1] if mode == "anytime" else range(len(steps)):
        if search_result:
            found = search_result.by_budget[index]
            settings_file = SettingsFile(
                submission_path=str(run_config.source),
                name=label,
                hparams=hparams_of(found.winner.configuration),
                batch_size=found.winner.configuration.get(BATCH_SIZE),
                tuning_trials=found.trials,
                tuned_code=found.search.subject.code.digest,
            )
            runs = RunConfig(run_config.source, settings_file)
        else:
            hparams = _without_echoing(submission) | shared.hparams | run_config.hparams
            runs = dataclasses.replace(run_config, hparams=hparams)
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


def _steps_for_a_seed(pair: _EntryOnWorkload, rules: Rules) -> int:
    steps = rules.steps_on(pair.loaded)
    return steps[-1] if pair.entry.mode == "anytime" else sum(steps)


def _announce(sweeps: Sequence[sweep.Sweep], known: int, study_steps: int) -> None:
    efforts = [search.expected([]) for one in sweeps for search in one.first_searches]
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
    results, task_errors = study.run(every, root, runner) if every else ([], [])
    if task_errors:
        raise ShimError("\n".join(task_errors))
    ended: dict[tuple[str, str], list[Ended]] = collections.defaultdict(list)
    for key, result in zip(keys, results, strict=True):
        ended[key] += result.ended
    return ended


def _envelope(
    pair: _EntryOnWorkload, search_result: SearchResult | None, ended: Sequence[Ended], rules: Rules
) -> Envelope:
    workload = pair.loaded.workload
    seeds = len(rules.seeds)
    metric = workload.target_metric_name
    higher = bool(higher_is_better(workload))
    steps = rules.steps_on(pair.loaded)
    budgets = []
    options = ended[0].trial.options
    for index in range(len(steps)):
        is_anytime = pair.entry.mode == "anytime"
        trials = ended if is_anytime else ended[index * seeds :][:seeds]
        last = trials[0].trial.options.max_global_steps or 0
        step = round(last * steps[index] / steps[-1]) if is_anytime else last
        losses = [
            _value_at(step, trial, Objective(metric, higher, by_loss=True)) for trial in trials
        ]
        metrics = [_value_at(step, trial, Objective(metric, False)) for trial in trials]
        found = search_result.by_budget[index] if search_result else None
        budgets.append(
            BudgetResult(
                steps=step,
                examples=step * (options.batch_size or 0),
                hparams=hparams_of(found.winner.configuration) if found else options.hparams,
                tuning_trials=found.trials if found else options.tuned_with or 0,
                losses=losses,
                metrics=metrics,
                learning_rate_sweep=_learning_rate_sweep(found) if found else [],
                edges=_edges(found) if found else [],
            )
        )
    return Envelope(
        entry=pair.entry.label,
        workload=pair.loaded.name,
        mode=pair.entry.mode,
        metric=metric,
        higher_is_better=higher,
        batch_size=options.batch_size or 0,
        width=getattr(workload, "width", None),
        family=getattr(workload, "family", ""),
        seeds=list(rules.seeds),
        budgets=budgets,
        note=caveats(
            is_tuned_on_other_code=options.tuned_on_other_code,
            fresh_batches=sum(trial.outcome.steps for trial in ended),
            echoed_batches=sum(trial.outcome.echoed_batches for trial in ended),
        ),
    )


def _value_at(step: int, trial: Ended, objective: Objective) -> float | None:
    """Returns `None` if the trial had diverged or crashed by that step."""
    outcome = trial.outcome
    if outcome.ending == CRASHED or (outcome.ending == DIVERGED and step >= outcome.steps):
        return None
    value = objective.curve(trial.folder).get(step, math.inf)
    return value if math.isfinite(value) else None


def _learning_rate_sweep(found: SearchResult) -> list[tuple[float, float | None]]:
    """Returns the trials that differ from the winner in the learning rate alone."""
    winner = found.winner.configuration
    if LEARNING_RATE not in winner:
        return []
    alike = [
        x
        for x in found.searched
        if x.configuration | {LEARNING_RATE: winner[LEARNING_RATE]} == winner
    ]
    alike.sort(key=lambda result: result.configuration[LEARNING_RATE])
    return [
        (x.configuration[LEARNING_RATE], x.loss if math.isfinite(x.loss) else None) for x in alike
    ]


def _edges(found: SearchResult) -> list[str]:
    """Returns the hyperparameters with a range, in which the winner lacks a tried neighbour."""
    keys = [
        x.hparam
        for x in edges(
            found.winner.configuration, [result.configuration for result in found.searched]
        )
    ]
    return [key for key in keys if not isinstance(found.search.space.axes.get(key), Choice)]

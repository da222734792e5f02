"""Checks that a pool has the workloads, studies and trials that a fair score needs."""

from collections.abc import Iterator

from .logs import Trial
from .problems import Problem
from .targets import OFFICIAL, base_of

Studies = dict[tuple[str, str], dict[str, list[Trial]]]  # By submission and workload, then study.

_OFFICIAL_STUDIES, _OFFICIAL_TRIALS = 3, 5


def gaps(
    studies: Studies, submissions: list[str], workloads: list[str], tuning_ruleset: str | None
) -> Iterator[Problem]:
    """Yields a problem for each workload, study or trial that a pool lacks.

    Official workloads are held to the leaderboard's counts, and others to the pool's largest.
    """
    if OFFICIAL.keys() & workloads and (absent := sorted(OFFICIAL.keys() - workloads)):
        yield Problem("No submission", f"has {', '.join(absent)}; scores leave that out")
    is_v05 = any(map(base_of, workloads))  # It had five studies.
    official_studies = 5 if is_v05 else _OFFICIAL_STUDIES
    most_studies = max(map(len, studies.values()))
    most_trials = max(len(trials) for found in studies.values() for trials in found.values())
    for submission in submissions:
        for workload in workloads:
            found = studies.get((submission, workload), {})
            name = f"{submission} on {workload}"
            official = workload in OFFICIAL or bool(base_of(workload))
            count = len(found)
            if not found:
                yield Problem(name, "is missing; it counts as missing the target")
            elif official and count > official_studies:
                yield Problem(
                    name, f"has {count} studies; the leaderboard wants {official_studies}"
                )
            elif count < (wanted := official_studies if official else most_studies):
                yield Problem(name, f"has {count} of {wanted} studies; the median is of those")
            for study, trials in found.items():
                if text := _trial_gap(trials, official, most_trials, tuning_ruleset):
                    yield Problem(f"{name} in {study}", text)


def shortfalls(studies: Studies, submissions: list[str], workloads: list[str]) -> dict[str, str]:
    """Returns, for each incomplete submission, a few words on what it lacks."""
    found = {}
    for name in submissions:
        own = {workload: studies.get((name, workload), {}) for workload in workloads}
        trials = [trial for seeds in own.values() for study in seeds.values() for trial in study]
        most = {
            w: max(len(studies.get((other, w), ())) for other in submissions) for w in workloads
        }
        recorded = [trial.facts.get("version") or {} for trial in trials if trial.evaluations]
        versions = {(version.get("code"), version.get("plugin")) for version in recorded}
        counts = {
            "missing seeds": sum(most[workload] - len(own[workload]) for workload in workloads),
            "unfinished or crashed trials": sum(trial.cut_short for trial in trials),
            "versions of its code": len(versions) if len(versions) > 1 else 0,
        }
        if text := "; ".join(f"{what}: {count}" for what, count in counts.items() if count):
            found[name] = text
    return found


def _trial_gap(trials: list[Trial], official: bool, most: int, ruleset: str | None) -> str | None:
    count = len(trials)
    known = trials[0].ruleset or ruleset
    if known == "self":
        text = f"has {count} trials, though self-tuning has one; only the first counts"
        return text if count > 1 else None
    if official and count != _OFFICIAL_TRIALS:
        hint = ". For self-tuning, pass --tuning_ruleset=self" if count == 1 and not known else ""
        return f"has {count} of the {_OFFICIAL_TRIALS} trials that external tuning wants{hint}"
    if official or trials[0].is_of_a_search():  # A search has no fixed number of trials.
        return None
    return f"has {count} of {most} trials" if count < most else None

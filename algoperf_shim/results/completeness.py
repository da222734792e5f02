"""Whether a pool has the workloads, studies and trials that a fair score needs."""

from collections.abc import Iterator

from .logs import Trial
from .problems import Problem
from .targets import OFFICIAL

Studies = dict[tuple[str, str], dict[str, list[Trial]]]  # By submission and workload, then study.

_OFFICIAL_STUDIES, _OFFICIAL_TRIALS = 3, 5


def gaps(
    studies: Studies, submissions: list[str], workloads: list[str], tuning_ruleset: str | None
) -> Iterator[Problem]:
    """Official workloads are held to the leaderboard's counts, and others to the pool's largest."""
    if OFFICIAL.keys() & workloads and (absent := sorted(OFFICIAL.keys() - workloads)):
        yield Problem("No submission", f"has {', '.join(absent)}; scores leave that out")
    if variants := [w for w in workloads if w.startswith(tuple(f"{name}_" for name in OFFICIAL))]:
        yield Problem(
            f"Each held-out variant ({', '.join(variants)})",
            "is scored as a workload of its own. The rule of v0.5, by which a variant only cancels "
            "the result on its base workload, is not applied, so these scores are not v0.5's",
        )
    most_studies = max(map(len, studies.values()))
    most_trials = max(len(trials) for found in studies.values() for trials in found.values())
    for submission in submissions:
        for workload in workloads:
            found, name = studies.get((submission, workload), {}), f"{submission} on {workload}"
            official, count = workload in OFFICIAL, len(found)
            if not found:
                yield Problem(name, "is missing; it counts as missing the target")
            elif official and count > _OFFICIAL_STUDIES:
                yield Problem(
                    name, f"has {count} studies; the leaderboard wants {_OFFICIAL_STUDIES}"
                )
            elif count < (wanted := _OFFICIAL_STUDIES if official else most_studies):
                yield Problem(name, f"has {count} of {wanted} studies; the median is of those")
            for study, trials in found.items():
                if text := _trial_gap(trials, official, most_trials, tuning_ruleset):
                    yield Problem(f"{name} in {study}", text)


def _trial_gap(trials: list[Trial], official: bool, most: int, ruleset: str | None) -> str | None:
    count, known = len(trials), ruleset or trials[0].ruleset
    if known == "self":
        fate = "only the first counts" if ruleset else "the best counts"
        return f"has {count} trials, though self-tuning has one; {fate}" if count > 1 else None
    if official and count != _OFFICIAL_TRIALS:
        hint = ". For self-tuning, pass --tuning_ruleset=self" * (count == 1 and not known)
        return f"has {count} of the {_OFFICIAL_TRIALS} trials that external tuning wants{hint}"
    if official or trials[0].is_of_a_search():  # A search ends when it has found its point.
        return None
    return f"has {count} of {most} trials" if count < most else None

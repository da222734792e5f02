"""The check that a submission's state fits on the official cards."""

from ...cost.facts import official_facts
from ...cost.memory import SPARE_BYTES, memory_of, official_trial
from .findings import Finding, Findings, Skipped
from .training import Plain


def memory(plain: Plain) -> Findings:
    subject = plain.subject
    if subject.submission.definition is None:
        raise Skipped("only a submission on the shared step can be traced at the official shapes")
    tight = []
    for name, facts in official_facts().items():
        found = memory_of(official_trial(subject.submission, subject.point, facts))
        if not found.fits:
            tight.append(f"{name}, where they take {found.held / 1e9:.1f} GB")
    if tight:
        yield Finding(
            f"Its state and weights leave less than {SPARE_BYTES / 1e9:g} GB of an official GPU "
            f"free on {'; and on '.join(tight)}. A workload that runs out of memory never scores.",
            'Set "sharding" to "optimizer_state", or keep less state. `algoperf-shim cost` shows '
            "the sizes.",
            is_failure=False,
        )

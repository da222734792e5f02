"""The check that a submission's state fits on the official cards."""

from ...cost.estimate import estimate
from ...cost.facts import official_facts
from ...cost.memory import SPARE_BYTES, memory_of, official_trial
from .findings import Finding, Findings, Skipped
from .training import ReferenceRun

# The most copies of the weights that an update or a further pass is assumed to add.
_MOST_COPIES = 8


def memory(reference: ReferenceRun) -> Findings:
    """Checks that the submission leaves enough memory free on every official workload."""
    subject = reference.subject
    if subject.submission.definition is None:
        raise Skipped("only a submission on the shared step can be traced at the official shapes")
    tight = []
    for name, facts in official_facts().items():
        found = memory_of(official_trial(subject.submission, subject.configuration, facts))
        if found.spare < SPARE_BYTES + _MOST_COPIES * found.weights:  # A trace takes seconds.
            found = estimate(subject.submission, subject.configuration, facts).memory
        if not found.fits:
            tight.append(f"{name}, where its state and weights take {found.held / 1e9:.1f} GB")
    if tight:
        yield Finding(
            f"It leaves less than {SPARE_BYTES / 1e9:g} GB of an official GPU "
            f"free on {'; and on '.join(tight)}. A workload that runs out of memory never scores.",
            'Set "sharding" to "optimizer_state", keep less state or take a smaller batch. '
            "`algoperf-shim cost` shows the sizes.",
            is_failure=False,
        )

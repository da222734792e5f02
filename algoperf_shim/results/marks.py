"""The words that stand beside an entry whose results do not compare with the others' as usual."""

TUNED_ON_OTHER_CODE = "tuned on other code"


def joined(*remarks: str) -> str:
    """Returns the remarks that are not empty, as one."""
    return "; ".join(filter(None, remarks))


def batch_counts(fresh: int, echoed: int) -> str:
    """Returns a remark on trials that echoed, or nothing."""
    return f"trained on {fresh:,} fresh and {echoed:,} echoed batches" if echoed else ""


def caveats(*, is_tuned_on_other_code: bool, fresh_batches: int, echoed_batches: int) -> str:
    """Returns the note on an entry, given the batches of all its trials. It may be empty."""
    counts = batch_counts(fresh_batches, echoed_batches)
    return joined(
        TUNED_ON_OTHER_CODE if is_tuned_on_other_code else "",
        f"{counts} in all" if counts else "",
    )


def legend_label(name: str, is_incomplete: bool, is_tuned_on_other_code: bool) -> str:
    """Returns a submission's name for a legend, with its caveats in brackets."""
    marks = joined(
        "incomplete" if is_incomplete else "",
        TUNED_ON_OTHER_CODE if is_tuned_on_other_code else "",
    )
    return f"{name} ({marks})" if marks else name

"""The error that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class ShimError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class ShownElsewhere(ShimError):
    """The first process of the job has met a problem, and reports it."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with a leading space that suggests the nearest choice, or nothing."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""

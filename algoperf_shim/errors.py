"""The error that the command line shows without a traceback."""

import difflib
import errno
from collections.abc import Iterable


class ShimError(Exception):
    """This is a problem that the user can fix. The message names the cause and the fix."""


class ShownElsewhere(ShimError):
    """The first process of the job has met a problem, and reports it."""


def is_disk_full(error: BaseException) -> bool:
    """Returns whether an error comes from a full disk, a quota or a limit on a file's size."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explained(error: BaseException) -> str:
    """Returns an error's message, with advice if the disk is full."""
    if isinstance(error, OSError) and is_disk_full(error):
        where = error.filename or "A file"
        return f"{where} can't be written: {error.strerror}. Make room, and then resume."
    return str(error)


def summary(error: BaseException) -> str:
    """Returns an error's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line[:400]}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence with a leading space that suggests the nearest choice, or nothing."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""

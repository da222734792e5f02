"""What was left out of the logs or looked wrong, grouped so that one kind can't drown the rest."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_SHOWN = 3


class Problem(NamedTuple):
    """A problem says what is wrong with a file, a folder or a submission in the logs."""

    subject: str
    text: str  # Details follow a colon.

    def __str__(self) -> str:
        return f"{self.subject} {self.text}."


def by_kind(problems: Iterable[Problem]) -> list[list[Problem]]:
    """Groups the problems that differ only in their subject, numbers and details."""
    kinds: dict[str, list[Problem]] = {}
    for problem in dict.fromkeys(problems):
        kinds.setdefault(re.sub(r"\d[\d,]*|: .*", "", problem.text, flags=re.S), []).append(problem)
    return list(kinds.values())


def in_brief(problems: Iterable[Problem]) -> Iterator[str]:
    """Yields a sentence for each problem, or a single one for many of the same kind."""
    for kind in by_kind(problems):
        if len(kind) <= _SHOWN:
            yield from map(str, kind)
        else:
            yield f"{kind[0]} There are {len(kind) - 1:,} more of this kind."

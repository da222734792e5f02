"""The terminal. Markup is off, so that names from users are shown as they are."""

import contextlib
import itertools
import json
import logging
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

output = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True)

_PIPE_WIDTH = 1000  # Text for a file or another program is not wrapped.


def shown(value: object) -> str:
    """Returns a hyperparameter's value or a result as short text."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value)


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table. One that is too wide for the terminal is transposed, if that fits."""
    lines = [headers, *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    output.width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_WIDTH
    transposed = list(itertools.zip_longest(*lines, fillvalue=""))
    if _width(lines) > output.width >= _width(transposed):
        lines = list(transposed)
    columns = (Column(header, overflow="fold") for header in lines[0])
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for line in lines[1:]:
        table.add_row(*line)
    output.print(f"\n{title}", style="bold", soft_wrap=True)
    output.print(table)


def _width(lines: Sequence[Sequence[str]]) -> int:
    return sum(3 + max(map(len, column)) for column in itertools.zip_longest(*lines, fillvalue=""))


class _OncePerMessage(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._seen:
            self._seen.add(message)
            errors.print(f"{record.levelname.title()}: {message}", style="yellow", soft_wrap=True)


@contextlib.contextmanager
def show_warnings(level: int) -> Iterator[None]:
    """Prints each log message of this level or above once, for the length of the block."""
    handler = _OncePerMessage(level)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)

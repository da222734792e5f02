"""The terminal. Markup is off, so that names from users are shown as they are."""

import contextlib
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
    """A hyperparameter or a result, in brief."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value)


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    output.width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_WIDTH
    output.print(f"\n{title}", style="bold", soft_wrap=True)
    output.print(table)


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
    handler = _OncePerMessage(level)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)

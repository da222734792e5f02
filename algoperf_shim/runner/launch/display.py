"""Shows the progress of many trials: a line for each that ends, above a bar with the time left."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from rich import progress as bars
from rich.console import Console

from ..trial.progress import Outcome
from .tasks import Task, effort_of

_CONSOLE = Console(markup=False, emoji=False, highlight=False, stderr=True)
_TRIALS_FOR_AN_ESTIMATE = 5  # The first trial's time is mostly its compile.


@contextlib.contextmanager
def show_progress(
    tasks: Sequence[Task], later_steps: int = 0, each_trial: bool = True
) -> Iterator[Callable[[list[Task]], None]]:
    """Shows a progress bar, and yields the function that updates it from the running tasks.

    Args:
        tasks: All tasks, finished or not.
        later_steps: The steps that the command will take afterwards, for the time left.
        each_trial: If false, a line is printed only once a minute.
    """
    ended = {trial.folder: trial for task in tasks for trial in task.status().ended}
    efforts = {task: task.expected() for task in tasks}
    stored = [trial.trial for trial in ended.values()]  # Those that this command did not run.
    start_of_command = time.time()
    last_line = -float("inf")

    def time_left() -> str:
        done = effort_of(trial.trial for trial in ended.values())
        steps = sum(effort.steps for effort in efforts.values()) + later_steps - done.steps
        if done.trials - len(stored) < _TRIALS_FOR_AN_ESTIMATE or steps <= 0:
            return ""
        seconds = steps * (time.time() - start_of_command) / (done.steps - effort_of(stored).steps)
        return f", about {max(seconds / 60, 1):.0f} min left"

    columns = bars.BarColumn(), bars.MofNCompleteColumn()
    with bars.Progress(*columns, "trials{task.description}", console=_CONSOLE) as progress:
        bar = progress.add_task("", total=sum(x.trials for x in efforts.values()))
        progress.update(bar, completed=len(ended))

        def on_poll(active: list[Task]) -> None:
            nonlocal last_line
            for task in active:
                for new in [x for x in task.status().ended if x.folder not in ended]:
                    ended[new.folder] = new
                    if (new.folder / "outcome.json").stat().st_mtime < start_of_command:
                        # It was stored earlier, and the search has only now asked for it.
                        stored.append(new.trial)
                        continue
                    efforts[task] = task.expected()
                    total = sum(effort.trials for effort in efforts.values())
                    left = time_left()
                    progress.update(bar, completed=len(ended), total=total, description=left)
                    if each_trial or (left and time.monotonic() - last_line > 60):
                        last_line = time.monotonic()
                        number = new.folder.name.replace("_", " ")
                        line = f"{new.trial.title}, {number}: {_described(new.outcome)}"
                        _CONSOLE.print(f"[{len(ended)}/{total}{left}] {line}", soft_wrap=True)

        try:
            yield on_poll
        except KeyboardInterrupt:
            _CONSOLE.print("To go on, run the same command again.")
            raise


def announce(text: str) -> None:
    """Prints a message above the progress bar."""
    _CONSOLE.print(text, soft_wrap=True)


def _described(outcome: Outcome) -> str:
    result = "" if outcome.validation is None else f", validation {outcome.validation:.4g}"
    return f"{outcome.ending}{result}. {outcome.message}".strip()

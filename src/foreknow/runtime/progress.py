"""Progress bars on standard error, displayed only in a terminal or a notebook, and only by rank 0's main thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from foreknow.runtime.launcher import get_launch_info


@contextmanager
def show_progress_bar(title: str, total: int | None, completed: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Display a progress bar that starts at `completed` of `total`, and yield `advance(amount, status)`."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}", markup=False),
    )
    is_primary_thread = threading.current_thread() is threading.main_thread() and not get_launch_info().rank
    is_disabled = not (is_primary_thread and (console.is_terminal or console.is_jupyter))
    with Progress(*columns, console=console, transient=True, disable=is_disabled, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=total, completed=completed, status="")
        yield lambda amount, status: progress.update(task, advance=amount, status=status)

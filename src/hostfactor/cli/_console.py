"""Standard error: diagnostics, progress and error messages."""

import sys
from collections.abc import Generator, Iterable
from contextlib import contextmanager

import typer

from hostfactor._errors import InputError
from hostfactor._progress import ProgressCallback

INVALID_INPUT_EXIT_CODE = 2
OUT_OF_MEMORY_EXIT_CODE = 1


def log_messages(messages: Iterable[str], level: str = "Note") -> None:
    """Print each message to standard error, with `level` as its prefix."""
    for message in messages:
        print(f"{level}: {message}", file=sys.stderr)


@contextmanager
def exit_on_error() -> Generator[None]:
    """Convert an `InputError` or a `MemoryError` to a message and an exit code, without a traceback."""
    try:
        yield
    except InputError as error:
        log_messages([str(error)], "Error")
        raise typer.Exit(INVALID_INPUT_EXIT_CODE) from None
    except MemoryError as error:
        cause = f" ({error})" if str(error) else ""
        remedy = "Request more memory, lower --max-genes or --jobs, or save the table as h5ad, which can stay on disk."
        log_messages([f"Out of memory{cause}. {remedy}"], "Error")
        raise typer.Exit(OUT_OF_MEMORY_EXIT_CODE) from None


@contextmanager
def add_error_context(*paths: object) -> Generator[None]:
    """Prefix an `InputError` with the files that it concerns, which the lower layers do not know."""
    try:
        yield
    except InputError as error:
        unique_paths = dict.fromkeys(str(path) for path in paths)
        raise InputError(f"{' and '.join(unique_paths)}: {error}") from error


@contextmanager
def show_progress() -> Generator[ProgressCallback]:
    """Yield a callback that draws a progress bar on a terminal, and otherwise prints one line per stage."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    display = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task_ids: dict[str, TaskID] = {}

    def update_progress(stage: str, n_completed: int, n_total: int | None) -> None:
        if stage not in task_ids:
            for task_id in task_ids.values():
                display.update(task_id, visible=False)
            task_ids[stage] = display.add_task(stage, total=n_total)
            if not console.is_terminal:
                print(f"{stage}...", file=sys.stderr)
        display.update(task_ids[stage], completed=n_completed)

    with display:
        yield update_progress

"""The callback through which long computations report their progress, and its display in a notebook."""

import html
import sys
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any

# The arguments are the name of the stage, the number of completed steps, and the total number of steps if it is known.
ProgressCallback = Callable[[str, int, int | None], None]

# The minimum time between two updates of one stage, so that a fast loop does not flood the notebook with messages.
UPDATE_INTERVAL_SECONDS = 0.25


def ignore_progress(stage: str, n_completed: int, n_total: int | None) -> None:
    """Discard a progress update. This is the default callback."""


@contextmanager
def show_notebook_progress() -> Generator[ProgressCallback]:
    """Yield a callback that draws a progress bar in a Jupyter kernel, and does nothing elsewhere.

    The bar is plain HTML, so it needs no widget library. It is erased at the end.
    """
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        yield ignore_progress
        return
    from IPython.display import display

    bar = _NotebookBar(display({"text/plain": ""}, raw=True, display_id=True))
    try:
        yield bar.update
    finally:
        bar.erase()


class _NotebookBar:
    """A progress bar in the output that an IPython display handle refers to."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._stage = ""
        self._update_time = 0.0

    def update(self, stage: str, n_completed: int, n_total: int | None) -> None:
        now = time.monotonic()
        if stage == self._stage and now - self._update_time < UPDATE_INTERVAL_SECONDS:
            return
        self._stage = stage
        self._update_time = now
        text = f"{stage}: {n_completed:,} of {n_total:,}" if n_total else f"{stage}..."
        attributes = f' value="{n_completed}" max="{n_total}"' if n_total else ""
        markup = f"<progress{attributes}></progress> {html.escape(text)}"
        self._handle.update({"text/plain": text, "text/html": markup}, raw=True)

    def erase(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)

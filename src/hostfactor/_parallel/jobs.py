"""Long jobs, such as folds and chains, with progress reports and cancellation."""

import pickle
import tempfile
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from threadpoolctl import threadpool_limits

from hostfactor._errors import InputError
from hostfactor._parallel.cluster import map_on_cluster, resubmit_unfinished, retry_on_data_loss
from hostfactor._parallel.processes import can_start_processes, get_process_executor, submit_to_process

PROGRESS_INTERVAL_SECONDS = 0.1
STARTUP_POLL_SECONDS = 0.02
# Jobs with more input than this run on threads, which share it. They spend most of their time outside the GIL anyway.
MAX_PROCESS_INPUT_BYTES = 2**27

# The shared state of a job is one row of integers, with these columns.
_CANCELLED, _FINISHED, _STEP_COUNT = range(3)
_STATE_WIDTH = 3

# In a worker process, the function of the current `run_jobs` call, by the path of that call's job states.
_job_functions: dict[Any, Callable[..., Any]] = {}


class JobProgress(NamedTuple):
    """The progress of all jobs of one `run_jobs` call."""

    finished_count: int
    step_count: int  # The sum of what the jobs have passed to `JobContext.report_steps`.


class JobContext:
    """The channel through which a running job reports progress and detects cancellation.

    Ctrl-C interrupts only the calling thread, so a long job must poll `is_cancelled`.
    """

    def __init__(self, states: np.ndarray, index: int) -> None:
        self._states = states
        self._index = index

    @property
    def is_cancelled(self) -> bool:
        return bool(self._states[self._index, _CANCELLED])

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise CancelledError

    def report_steps(self, count: int) -> None:
        """Set the number of steps, such as sweeps, that this job has completed."""
        self._states[self._index, _STEP_COUNT] = count


@dataclass
class _JobOutcome:
    """What a worker returns. An error is raised only after the other jobs have returned and saved their checkpoints."""

    result: Any = None
    error: BaseException | None = None
    warning_messages: list[Warning | str] = field(default_factory=list)


def run_jobs[Item, Result](
    function: Callable[[Item, JobContext], Result],
    items: Sequence[Item],
    *,
    n_workers: int = 1,
    client: Any = None,
    use_processes: bool = False,
    on_progress: Callable[[JobProgress], None] | None = None,
    concurrent_task: Callable[[], object] | None = None,
) -> list[Result]:
    """Call `function(item, context)` for each item, such as a fold or a chain, and return the results in order.

    Each local job uses one BLAS thread, so the results do not depend on `n_workers`. Ctrl-C, or an exception in a
    callback, cancels all local jobs. An exception in a job cancels the later jobs, so that the first failing item's
    error is raised, as in a serial run. In both cases the running jobs return first, which lets them save a checkpoint.

    Parameters
    ----------
    function : callable
    items : sequence
    n_workers : int
        The number of local jobs that run at once.
    client : distributed.Client, optional
        Runs each job as one task on this cluster. Such a job is not cancelled, and its steps are not reported.
    use_processes : bool
        Whether to prefer processes, which do not contend for the GIL, to threads. The calling process is always one
        of the workers. For the others, `function` and `items` are pickled, and warnings are issued again here.
    on_progress : callable, optional
        Is called on the calling thread, periodically and after the last job.
    concurrent_task : callable, optional
        Runs on the calling thread, before this process takes any job and while the other workers run theirs.

    Raises
    ------
    MemoryError
        If a worker process is killed, which is usually the work of the out-of-memory killer.
    """
    on_progress = on_progress or _do_nothing
    concurrent_task = concurrent_task or _do_nothing
    if client is not None:
        return _run_cluster_jobs(function, items, client, on_progress, concurrent_task)

    n_workers = max(min(n_workers, len(items)), 1)
    use_processes = (
        use_processes and can_start_processes(n_workers) and _measure_pickled_bytes(function) <= MAX_PROCESS_INPUT_BYTES
    )
    with (
        threadpool_limits(1),
        _allocate_job_states(len(items), is_shared=use_processes) as states,
        ThreadPoolExecutor(n_workers) as executor,
    ):
        queue = _JobQueue(function, items, states)
        try:
            if use_processes:
                workers = [executor.submit(queue.run_in_process, index) for index in range(1, n_workers)]
            else:
                workers = [executor.submit(queue.run_in_thread) for _ in range(1, n_workers)]
            concurrent_task()
            workers.append(executor.submit(queue.run_in_thread))
            is_done = False
            while not is_done:
                on_progress(_read_progress(states))
                is_done = not wait(workers, PROGRESS_INTERVAL_SECONDS).not_done
            on_progress(_read_progress(states))
        finally:
            states[:, _CANCELLED] = True
    for worker in workers:
        worker.result()
    return [_unwrap_outcome(queue.outcomes[index]) for index in range(len(items))]


class _JobQueue:
    """The jobs of one `run_jobs` call. Each worker takes the next job when it has finished its last one.

    A worker process takes none until it has started up, so a short run does not wait for it.
    """

    def __init__(self, function: Callable[..., Any], items: Sequence[Any], states: np.ndarray) -> None:
        self.outcomes: dict[int, _JobOutcome] = {}
        self._function = function
        self._items = items
        self._states = states
        self._pending_indices = deque(range(len(items)))

    def run_in_thread(self) -> None:
        """Run jobs on the calling thread until none is pending."""
        for index in self._take_indices():
            self.outcomes[index] = _run_job(self._function, self._items[index], self._states, index)

    def run_in_process(self, worker_index: int) -> None:
        """Send jobs to one worker process until none is pending."""
        states_path = cast(np.memmap, self._states).filename
        try:
            startup = submit_to_process(worker_index, _do_nothing)
            while not startup.done():
                if not self._pending_indices or self._states[:, _CANCELLED].all():
                    return
                wait([startup], STARTUP_POLL_SECONDS)
            executor = get_process_executor(worker_index)
            for index in self._take_indices():
                # The function is bound to the data, which are slow to transfer, so it is sent only if the worker lacks
                # it. That can recur, because loky replaces a worker whose memory has grown.
                job = partial(_run_job_in_process, self._items[index], states_path, index)
                outcome = executor.submit(job).result() or executor.submit(job, self._function).result()
                self.outcomes[index] = cast(_JobOutcome, outcome)
            executor.submit(_release_job_function, states_path)
        except BaseException as error:
            self._states[:, _CANCELLED] = True
            if isinstance(error, BrokenExecutor):
                raise MemoryError("a worker process was killed") from error
            raise

    def _take_indices(self) -> Iterator[int]:
        with suppress(IndexError):
            while True:
                yield self._pending_indices.popleft()


def _do_nothing(*_: object) -> None:
    pass


def _measure_pickled_bytes(value: Any) -> int:
    """Measure the pickled size of `value`, without copying its contiguous arrays."""
    import cloudpickle

    buffers: list[pickle.PickleBuffer] = []
    in_band_bytes = len(cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append))
    return in_band_bytes + sum(buffer.raw().nbytes for buffer in buffers)


@contextmanager
def _allocate_job_states(n_jobs: int, *, is_shared: bool) -> Iterator[np.ndarray]:
    """Allocate the state array, as a memory-mapped file if worker processes share it."""
    shape = (n_jobs, _STATE_WIDTH)
    if not is_shared:
        yield np.zeros(shape, np.int64)
        return
    with tempfile.TemporaryDirectory(prefix="hostfactor-", ignore_cleanup_errors=True) as directory:
        yield np.memmap(Path(directory) / "job_states", np.int64, "w+", shape=shape)


def _read_progress(states: np.ndarray) -> JobProgress:
    return JobProgress(int(states[:, _FINISHED].sum()), int(states[:, _STEP_COUNT].sum()))


def _run_job(function: Callable[..., Any], item: Any, states: np.ndarray, index: int) -> _JobOutcome:
    context = JobContext(states, index)
    try:
        context.raise_if_cancelled()
        result = function(item, context)
    except BaseException as error:
        states[index:, _CANCELLED] = True
        return _JobOutcome(error=error)
    states[index, _FINISHED] = True
    return _JobOutcome(result=result)


def _run_job_in_process(
    item: Any, states_path: Any, index: int, function: Callable[..., Any] | None = None
) -> _JobOutcome | None:
    """Run a job, and record its warnings and traceback, which would not otherwise reach the parent process.

    `function` is kept for the later jobs of the same `states_path`. Return None if it is neither given nor kept.
    """
    if function is not None:
        _job_functions.clear()
        _job_functions[states_path] = function
    if states_path not in _job_functions:
        return None
    states = np.memmap(states_path, np.int64, "r+").reshape(-1, _STATE_WIDTH)
    with warnings.catch_warnings(record=True, action="always") as records:
        outcome = _run_job(_job_functions[states_path], item, states, index)
    outcome.warning_messages = [record.message for record in records]
    if outcome.error is not None and not isinstance(outcome.error, InputError):
        frames = "".join(traceback.format_tb(outcome.error.__traceback__))
        outcome.error.add_note(f"Traceback in the worker process:\n{frames}")
    return outcome


def _release_job_function(states_path: Any) -> None:
    _job_functions.pop(states_path, None)


def _unwrap_outcome(outcome: _JobOutcome) -> Any:
    for message in outcome.warning_messages:
        warnings.warn(message, stacklevel=2)
    if outcome.error is not None:
        raise outcome.error
    return outcome.result


def _run_cluster_jobs(
    function: Callable[..., Any],
    items: Sequence[Any],
    client: Any,
    on_progress: Callable[[JobProgress], None],
    concurrent_task: Callable[[], object],
) -> list[Any]:
    def submit_jobs(indices: Sequence[int]) -> list[Any]:
        return map_on_cluster(client, partial(_run_cluster_job, function, items), list(indices))

    def get_result(index: int) -> Any:
        return futures[index].result()

    futures = submit_jobs(range(len(items)))
    concurrent_task()
    on_progress(JobProgress(finished_count=0, step_count=0))
    results = []
    for index in range(len(items)):
        result = retry_on_data_loss(partial(get_result, index), partial(resubmit_unfinished, futures, submit_jobs))
        results.append(result)
        on_progress(JobProgress(finished_count=len(results), step_count=0))
    return results


def _run_cluster_job(function: Callable[..., Any], items: Sequence[Any], index: int) -> Any:
    return function(items[index], JobContext(np.zeros((1, _STATE_WIDTH), np.int64), 0))

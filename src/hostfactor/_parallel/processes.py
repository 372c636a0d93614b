"""Reusable worker processes, which outlive a call so that later calls skip their start-up."""

import atexit
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import suppress
from typing import Any

PARENT_POLL_SECONDS = 0.1
IDLE_TIMEOUT_SECONDS = 300
BLAS_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

# The executor of each worker process, by worker index.
_process_executors: dict[int, Executor] = {}


def can_start_processes(n_workers: int) -> bool:
    """Return whether there is more than one worker to start, and the caller is not itself a worker."""
    is_main_process = multiprocessing.current_process().name == "MainProcess"
    return n_workers > 1 and is_main_process and threading.current_thread() is threading.main_thread()


def prestart_workers(n_workers: int, module_names: Sequence[str]) -> None:
    """Start the worker processes of a later `run_jobs` call, and import `module_names` in each, without waiting.

    A new process spends over a second on imports, which can thus overlap with the serial work that precedes the jobs.
    """
    if can_start_processes(n_workers):
        for worker_index in range(1, n_workers):
            submit_to_process(worker_index, _import_modules, module_names)


def _import_modules(module_names: Sequence[str]) -> None:
    for name in module_names:
        importlib.import_module(name)


def submit_to_process(worker_index: int, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Submit a call to one of the reusable worker processes, which is started if it does not exist or was killed.

    These are joblib's loky executors. `joblib.Parallel` cannot use the calling process as one of its workers, and the
    extra process nearly doubles the CPU time of a small cross-validation on two cores.
    """
    from joblib.externals.loky import ProcessPoolExecutor

    if worker_index in _process_executors:
        with suppress(BrokenExecutor):
            return _process_executors[worker_index].submit(function, *arguments)
    _process_executors[worker_index] = ProcessPoolExecutor(
        max_workers=1,
        timeout=IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        env=dict.fromkeys(BLAS_THREAD_VARIABLES, "1"),
    )
    return _process_executors[worker_index].submit(function, *arguments)


def get_process_executor(worker_index: int) -> Executor:
    """Return the executor of a worker that `submit_to_process` has started."""
    return _process_executors[worker_index]


def _initialize_worker(parent_pid: int) -> None:
    """Make a worker process ignore Ctrl-C, which the parent handles, and exit if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    atexit.register(gc.freeze)  # The parent waits for this process, whose last garbage collections are slow.
    if sys.platform != "win32":  # On Windows, the parent's id does not change when it exits.
        threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)

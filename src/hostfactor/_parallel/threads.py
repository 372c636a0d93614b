"""A bounded thread pool for short tasks, such as the chunks of one pass over the data."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

from threadpoolctl import ThreadpoolController

# Held while a thread pool runs, so that nested and concurrent calls run serially and do not oversubscribe the CPU.
_thread_pool_lock = threading.Lock()


def run_in_threads[Result](tasks: Sequence[Callable[[], Result]]) -> Iterator[Result]:
    """Run `tasks` on as many threads as BLAS may use, and yield their results in order.

    `OMP_NUM_THREADS` and threadpoolctl thus limit these threads too. Unlike BLAS's own threads, they also parallelize
    sparse products and elementwise functions. joblib is not used, because it polls for results every 10 ms and does not
    bound the number of results that wait in memory, and a fit calls this function for every pass over the data.
    """
    n_threads = min(len(tasks), _count_blas_threads()) if len(tasks) > 1 else 1
    if n_threads == 1 or not _thread_pool_lock.acquire(blocking=False):
        yield from (task() for task in tasks)
        return
    try:
        blas_threads_per_task = max(_count_blas_threads() // n_threads, 1)
        with _get_blas_controller().limit(limits=blas_threads_per_task), ThreadPoolExecutor(n_threads) as executor:
            pending: deque[Future[Result]] = deque()
            for task in tasks:
                pending.append(executor.submit(task))
                if len(pending) > 2 * n_threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        _thread_pool_lock.release()


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _count_blas_threads() -> int:
    return min((library.num_threads for library in _get_blas_controller().lib_controllers), default=1)

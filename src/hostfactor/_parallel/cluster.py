"""Connecting to a Dask cluster, sending data and tasks to it, and recovering from the loss of a worker."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from hostfactor._errors import InputError, import_extra

SCHEDULER_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 60
# One pass or job on a cluster is resubmitted at most this many times.
MAX_RESUBMISSIONS = 5

# The Dask clients that can connect to their scheduler but not to its workers.
_indirect_clients: weakref.WeakSet[Any] = weakref.WeakSet()

# Takes task indices, submits those tasks to a cluster, and returns their futures.
SubmitFunction = Callable[[Sequence[int]], list[Any]]


def get_current_client() -> Any:
    """Return the Dask client that the user has opened, or None."""
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None


@contextmanager
def connect_to_scheduler(address: str | None) -> Iterator[Any]:
    """Open a client of the Dask scheduler at `address`, and wait for a worker. Yield None if `address` is None."""
    if address is None:
        yield None
        return
    distributed = import_extra("distributed", "cluster", "A scheduler")
    try:
        client = distributed.Client(address, timeout=SCHEDULER_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler responds at {address!r} ({error}).") from error
    with client:
        _reservation = _reserve_worker(client)
        yield client


def _reserve_worker(client: Any) -> Any:
    """Run an empty task, and return its future.

    An adaptive cluster starts a worker only for a pending task, and keeps its last one while that holds a result.
    """
    future = client.submit(int, pure=False)
    try:
        future.result(timeout=WORKER_TIMEOUT_SECONDS)
    except TimeoutError as error:
        if client.nthreads():  # The workers are busy with other tasks.
            return future
        raise InputError(
            f"The Dask scheduler at {client.scheduler.address!r} has no workers, and started none in "
            f"{WORKER_TIMEOUT_SECONDS} seconds. Start a worker, or wait until a queued one runs."
        ) from error
    return future


def scatter(client: Any, values: list[Any], worker: str | None = None) -> list[Any]:
    """Send `values` directly to `worker`, or to any worker, and fall back to relaying them through the scheduler."""
    _reservation = None if worker or client.nthreads() else _reserve_worker(client)
    if client not in _indirect_clients:
        try:
            return client.scatter(values, worker, direct=True, hash=False)
        except OSError:
            has_worker_exited = worker is not None and worker not in client.nthreads()
            if not has_worker_exited:
                _indirect_clients.add(client)
    return client.scatter(values, direct=False, hash=False)


class _OpaqueFunction:
    """A wrapper that keeps Dask from searching the bound arguments of a function for tasks."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def _call_opaque(wrapper: _OpaqueFunction, *arguments: Any) -> Any:
    return wrapper.function(*arguments)


def map_on_cluster(client: Any, function: Callable[..., Any], *iterables: Sequence[Any]) -> list[Any]:
    """Submit `function` like `client.map`, but scatter it, so that its bound data reach each worker only once."""
    n_tasks = len(iterables[0])
    if not n_tasks:
        return []
    (wrapper,) = scatter(client, [_OpaqueFunction(function)])
    return client.map(_call_opaque, [wrapper] * n_tasks, *iterables, pure=False)


def retry_on_data_loss[Result](compute: Callable[[], Result], resubmit: Callable[[], None]) -> Result:
    """Call `compute`, and `resubmit` the inputs each time that Dask cancels it.

    Dask itself reruns the tasks of a lost worker. It cancels a task only if that worker held the last copy of a
    scattered input, which has no task to recompute it from.
    """
    for _ in range(MAX_RESUBMISSIONS):
        try:
            return compute()
        except CancelledError:
            resubmit()
    return compute()


def resubmit_unfinished(futures: list[Any], submit: SubmitFunction) -> None:
    """Replace each unfinished item of `futures` in place."""
    indices = [index for index, future in enumerate(futures) if future.status != "finished"]
    for index, future in zip(indices, submit(indices), strict=True):
        futures[index] = future

import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import Future
from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from hostfactor import FactorClassifier, InputError
from hostfactor._parallel import JobProgress, jobs, prestart_workers, run_in_threads, run_jobs, threads

TIMEOUT_SECONDS = 60

with_each_backend = pytest.mark.parametrize("use_processes", [False, True], ids=["threads", "processes"])


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "_count_blas_threads", lambda: 3)


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_tasks_run_concurrently_and_return_in_order(three_threads):
    barrier = threading.Barrier(3, timeout=10)

    def wait_for_others(index):
        barrier.wait()
        return index

    assert list(run_in_threads([partial(wait_for_others, index) for index in range(12)])) == list(range(12))


def test_blas_limit_keeps_tasks_on_the_calling_thread():
    with threadpool_limits(1):
        assert set(run_in_threads([threading.get_ident] * 5)) == {threading.get_ident()}


def test_failing_task_restores_blas_limits_and_releases_the_pool(three_threads):
    initial_limits = threadpool_info()
    with pytest.raises(ZeroDivisionError):
        list(run_in_threads([int, lambda: 1 / 0, int]))
    assert threadpool_info() == initial_limits
    assert threading.get_ident() not in run_in_threads([threading.get_ident] * 3)


def test_chunked_fit_does_not_depend_on_the_thread_count(counts, monkeypatch):
    def fit_decision_values(n_threads):
        monkeypatch.setattr(threads, "_count_blas_threads", lambda: n_threads)
        with threadpool_limits(1):
            return FactorClassifier().fit(counts.X, counts.y).decision_function(counts.X)

    np.testing.assert_array_equal(fit_decision_values(1), fit_decision_values(3))


def run_in_worker_process(function, directory):
    """Run `function` as a job in a worker process. The calling process is occupied until that job has started."""
    flag_path = directory / "started"

    def run_job(index, job):
        if index > 0:
            return None
        flag_path.touch()
        return function()

    result, _ = run_jobs(
        run_job,
        range(2),
        n_workers=2,
        use_processes=True,
        concurrent_task=partial(wait_until, flag_path.exists),
    )
    flag_path.unlink()
    return result


def test_worker_process_returns_results_and_warnings(tmp_path):
    def warn_and_get_pid():
        warnings.warn("from the worker", stacklevel=1)
        return os.getpid()

    with pytest.warns(UserWarning, match="from the worker"):
        assert run_in_worker_process(warn_and_get_pid, tmp_path) != os.getpid()


def test_calling_process_is_one_of_the_workers(tmp_path):
    def wait_for_other_job(index, job):
        (tmp_path / str(index)).touch()
        wait_until((tmp_path / str(1 - index)).exists)
        return os.getpid()

    pids = run_jobs(wait_for_other_job, range(2), n_workers=2, use_processes=True)
    assert pids.count(os.getpid()) == 1


def test_function_is_sent_again_to_a_worker_that_lost_it(tmp_path):
    def lose_function(index, job):
        jobs._job_functions.clear()  # A replaced worker process has none either.
        (tmp_path / str(index)).touch()
        return os.getpid()

    wait_for_last_job = partial(wait_until, (tmp_path / "2").exists)
    pids = run_jobs(lose_function, range(3), n_workers=2, use_processes=True, concurrent_task=wait_for_last_job)
    assert len(pids) == 3
    assert os.getpid() not in pids


def test_jobs_do_not_wait_for_a_worker_process_to_start(monkeypatch):
    monkeypatch.setattr(jobs, "submit_to_process", lambda *arguments: Future())
    assert run_jobs(lambda index, job: index, range(3), n_workers=2, use_processes=True) == [0, 1, 2]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_killed_worker_raises_memory_error_and_is_replaced(tmp_path):
    parent_pid = os.getpid()

    def kill_worker():
        assert os.getpid() != parent_pid
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(MemoryError, match="killed"):
        run_in_worker_process(kill_worker, tmp_path)
    (tmp_path / "started").unlink()
    assert run_in_worker_process(os.getpid, tmp_path) != parent_pid


def test_worker_process_does_not_inherit_a_lock_that_another_thread_holds(tmp_path):
    release = threading.Event()

    def hold_lock():
        with threads._thread_pool_lock:
            release.wait()

    thread = threading.Thread(target=hold_lock)
    thread.start()
    try:
        wait_until(threads._thread_pool_lock.locked)
        assert run_in_worker_process(lambda: threads._thread_pool_lock.locked(), tmp_path) is False
    finally:
        release.set()
        thread.join()


def test_jobs_reuse_prestarted_workers(tmp_path):
    prestart_workers(2, ["colorsys"])
    assert run_in_worker_process(lambda: "colorsys" in sys.modules, tmp_path)


def test_worker_process_uses_one_blas_thread(tmp_path):
    assert run_in_worker_process(threads._count_blas_threads, tmp_path) == 1


def test_jobs_with_large_input_run_on_threads(monkeypatch):
    monkeypatch.setattr(jobs, "MAX_PROCESS_INPUT_BYTES", 10_000)
    values = np.ones(10_000)
    results = run_jobs(lambda index, job: (os.getpid(), id(values)), range(2), n_workers=2, use_processes=True)
    assert results == [(os.getpid(), id(values))] * 2


@with_each_backend
def test_jobs_use_one_blas_thread(use_processes):
    def count_blas_threads(index, job):
        return threads._count_blas_threads()

    assert run_jobs(count_blas_threads, range(2), n_workers=2, use_processes=use_processes) == [1, 1]


@with_each_backend
def test_progress_sums_the_steps_of_all_jobs(use_processes):
    updates = []
    run_jobs(
        lambda count, job: job.report_steps(count),
        [1, 10, 100],
        n_workers=2,
        use_processes=use_processes,
        on_progress=updates.append,
    )
    assert updates[-1] == JobProgress(finished_count=3, step_count=111)


@with_each_backend
def test_interrupt_lets_running_jobs_return_and_skips_the_others(use_processes, tmp_path):
    def save_when_cancelled(index, job):
        job.report_steps(1)
        wait_until(lambda: job.is_cancelled)
        (tmp_path / str(index)).touch()

    def interrupt_when_two_have_started(progress):
        if progress.step_count == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_jobs(
            save_when_cancelled,
            range(4),
            n_workers=2,
            use_processes=use_processes,
            on_progress=interrupt_when_two_have_started,
        )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


@with_each_backend
def test_error_of_the_first_item_is_raised_even_if_it_occurs_last(use_processes, tmp_path):
    def fail(index, job):
        (tmp_path / str(index)).touch()
        if index == 0:
            wait_until((tmp_path / "1").exists)
            time.sleep(0.1)
            job.raise_if_cancelled()
        raise InputError(f"item {index}")

    with pytest.raises(InputError, match=r"^item 0$"):
        run_jobs(fail, range(4), n_workers=2, use_processes=use_processes)
    assert not (tmp_path / "3").exists()


@with_each_backend
def test_concurrent_task_runs_while_the_jobs_run(use_processes, tmp_path):
    flag_path = tmp_path / "flag"
    run_jobs(
        lambda index, job: wait_until(flag_path.exists),
        range(2),
        n_workers=2,
        use_processes=use_processes,
        concurrent_task=flag_path.touch,
    )

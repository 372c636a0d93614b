"""Measurement of CPU time and memory, shared by the benchmarks."""

import resource
import time
from pathlib import Path

import numpy as np


def time_call(function, *arguments):
    """Call `function` once, and return its result and its CPU seconds."""
    start = time.process_time()
    result = function(*arguments)
    return result, time.process_time() - start


def measure_cpu_seconds(function, repeats=5):
    """Return the median CPU seconds of `repeats` calls, after one call that warms up the caches."""
    function()
    return np.median([time_call(function)[1] for _ in range(repeats)])


def get_child_cpu_seconds():
    """Return the user and system seconds of all child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def read_memory_bytes(field, process="self"):
    """Read the current (VmRSS) or peak (VmHWM) resident memory of a Linux process.

    The peak from getrusage is not used, because it includes that of the parent process.
    """
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(status.split(f"{field}:")[1].split()[0])

"""Parallel execution: short tasks on threads, and long jobs on worker processes or on a Dask cluster.

No process is forked. Arrow, the progress display and the caller may all have threads, and a forked child would inherit
the locks that they hold.
"""

from hostfactor._parallel.cluster import (
    SubmitFunction,
    connect_to_scheduler,
    get_current_client,
    map_on_cluster,
    resubmit_unfinished,
    retry_on_data_loss,
    scatter,
)
from hostfactor._parallel.jobs import JobContext, JobProgress, run_jobs
from hostfactor._parallel.processes import prestart_workers
from hostfactor._parallel.threads import run_in_threads

__all__ = [
    "JobContext",
    "JobProgress",
    "SubmitFunction",
    "connect_to_scheduler",
    "get_current_client",
    "map_on_cluster",
    "prestart_workers",
    "resubmit_unfinished",
    "retry_on_data_loss",
    "run_in_threads",
    "run_jobs",
    "scatter",
]

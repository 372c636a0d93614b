"""Wall-clock seconds on one core and on two. This needs Linux, an idle machine, and OMP_NUM_THREADS unset.

python -m benchmarks.cores SETS_DIRECTORY [--parts command cv chains large] [--earlier SOURCE_DIRECTORY]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

COHORT = "tb_rnaseq_4cohorts"
COMMAND_REPEATS = 3
PYTHON_REPEATS = 2


def run_on_cores(n_cores, arguments, source_directory=None):
    """Run Python in a new process, whose libraries see `n_cores` cores. Return its seconds and its output."""
    set_affinity = partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:n_cores])
    environment = os.environ | ({"PYTHONPATH": str(source_directory)} if source_directory else {})
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, env=environment, preexec_fn=set_affinity
    )
    return time.perf_counter() - start, process.stdout


def time_command(sets_directory, n_cores, source_directory=None):
    """Time `hostfactor cv`, from the file to the report."""
    directory = sets_directory / COHORT
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = ["-c", "from hostfactor.cli.app import app; app()", "cv", directory / "expression.tsv.gz"]
        arguments += ["--samples", directory / "samples.tsv", "--outcome", "label", "--out", output_directory]
        return min(run_on_cores(n_cores, arguments, source_directory)[0] for _ in range(COMMAND_REPEATS))


def time_in_subprocess(part, sets_directory, n_cores):
    _, output = run_on_cores(n_cores, ["-m", "benchmarks.cores", sets_directory, "--only", part])
    return float(output)


def time_in_this_process(part, sets_directory):
    from benchmarks.datasets import get_metadata, read_cohort
    from hostfactor import FactorClassifier, FactorModel, cross_validate
    from hostfactor._simulation import make_factor_data

    warnings.simplefilter("ignore")
    if part == "large":
        run = partial(FactorModel().fit, make_factor_data(60_000, 5000, 50).X)
    else:
        dataset = read_cohort(sets_directory / (COHORT if part == "cv" else "tb_gse19491"))
        X = dataset.views[0].values
        y = get_metadata(dataset)["label"].tolist()
        sampler = FactorClassifier(inference="gibbs", n_burnin=100, n_draws=200)
        run = partial(cross_validate, FactorClassifier(), X, y) if part == "cv" else partial(sampler.fit, X, y)
    times = []
    for _ in range(PYTHON_REPEATS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", default=["command", "cv", "chains", "large"])
    parser.add_argument("--earlier", type=Path, help="the src directory of another version, to time its command too")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        print(time_in_this_process(arguments.only, arguments.directory))
        return
    for part in arguments.parts:
        measure_seconds = time_command if part == "command" else partial(time_in_subprocess, part)
        one_core = measure_seconds(arguments.directory, 1)
        two_cores = measure_seconds(arguments.directory, 2)
        speedup = one_core / two_cores
        print(
            f"{part}: {one_core:.2f} s on one core, {two_cores:.2f} s on two, {speedup:.2f} times as fast", flush=True
        )
        if part == "command" and arguments.earlier:
            earlier = time_command(arguments.directory, 2, arguments.earlier)
            print(f"  the earlier version: {earlier:.2f} s on two", flush=True)


if __name__ == "__main__":
    main()

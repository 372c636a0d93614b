"""Measure the CPU time and peak memory of every feature, through Python and through the command line.

    python -m benchmarks.interfaces [--size small|large] [--only REGEX] [--interface python|command] [--profile]

Each Python call is made once on the small study before it is timed, so that its time excludes imports and compilation.
A command's time is that of its whole process. Both use one thread. Memory, on Linux, is a call's peak above the memory
in use before it, or the peak of a command's main process.
"""

import argparse
import contextlib
import cProfile
import ctypes
import pstats
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from threadpoolctl import threadpool_limits

import hostfactor
from benchmarks.interface_study import COMMAND, ENVIRONMENT, Study
from benchmarks.timing import get_child_cpu_seconds, read_memory_bytes
from hostfactor import FactorClassifier, FactorModel, FactorOrdinal, FactorRegressor, FactorSurvival, plotting
from hostfactor._io.reader import read_dataset
from hostfactor.interpretation import find_networks
from hostfactor.report import make_report

# The numbers of samples and genes. A typical cohort has 200 samples.
SIZES = {"small": (60, 1500), "large": (2000, 14_000)}
# A sampler's time is proportional to its number of sweeps, so one short chain is timed.
SHORT_CHAIN = {"n_burnin": 100, "n_draws": 100, "n_chains": 1}
MEMORY_POLL_SECONDS = 0.02
N_PROFILED_FUNCTIONS = 45
TRAINING_FILES = "{study.table_path} --samples {study.metadata_path}"
NEW_FILES = "{study.model_directory} " + TRAINING_FILES


class Feature(NamedTuple):
    """A feature, and how each interface runs it. The study's attributes that either uses are computed untimed."""

    name: str
    bind_call: Callable[[Study], Callable[[], object]] | None = None
    arguments: str | None = None  # A template of the command's arguments, without --out.


class Measurement(NamedTuple):
    cpu_seconds: float
    peak_bytes: int


def make_fit_feature(name, **settings):
    """Describe the fit of a classifier with `settings`, which are also options of the command."""
    options = [f"--{key.replace('_', '-')}" + ("" if value is True else f" {value}") for key, value in settings.items()]
    return Feature(
        f"fit, {name}",
        lambda study: partial(FactorClassifier(**settings).fit, study.X, study.y),
        f"fit {TRAINING_FILES} --outcome y {' '.join(options)}",
    )


def make_read_feature(file_name):
    return Feature(f"read {file_name}", lambda study: partial(read_dataset, study.write_table(file_name)))


def bind_plot(function, *arguments, **keywords):
    """Bind a call that builds a figure and renders it as a notebook does."""
    return lambda: function(*arguments, **keywords)._repr_svg_()


def run_partial_fit(study, n_batches=4):
    model = FactorClassifier()
    for batch in range(n_batches):
        model.partial_fit(study.X[batch::n_batches], study.y[batch::n_batches])


FEATURES = [
    Feature("help", arguments="--help"),
    Feature("fit, no outcome", lambda study: partial(FactorModel().fit, study.X), "fit {study.table_path}"),
    make_fit_feature("classes"),
    Feature(
        "fit, continuous",
        lambda study: partial(FactorRegressor().fit, study.X, study.metadata["level"]),
        f"fit {TRAINING_FILES} --outcome level",
    ),
    Feature(
        "fit, ordinal",
        lambda study: partial(FactorOrdinal().fit, study.X, study.metadata["grade"]),
        f"fit {TRAINING_FILES} --ordinal grade",
    ),
    Feature(
        "fit, survival",
        lambda study: partial(FactorSurvival().fit, study.X, study.metadata[["time", "event"]]),
        f"fit {TRAINING_FILES} --survival time,event",
    ),
    make_fit_feature("probit", head="probit"),
    make_fit_feature("SVM", head="svm"),
    make_fit_feature("panel of 20", panel_size=20),
    make_fit_feature("nonlinear", nonlinear=True),
    make_fit_feature("decision threshold", sensitivity=0.9),
    make_fit_feature("rank likelihood", likelihood="rank", scale="counts"),
    make_fit_feature("online", inference="online"),
    make_fit_feature("Gibbs, 200 sweeps", inference="gibbs", **SHORT_CHAIN),
    make_fit_feature("IBP, 200 sweeps", prior="ibp", **SHORT_CHAIN),
    Feature(
        "fit, no atlas",
        lambda study: partial(FactorClassifier(atlas=None).fit, study.X, study.y),
        f"fit {TRAINING_FILES} --outcome y --atlas none",
    ),
    Feature(
        "fit, prior sets",
        lambda study: partial(FactorClassifier(prior_sets=study.gene_set_path).fit, study.X, study.y),
        f"fit {TRAINING_FILES} --outcome y --prior-sets {{study.gene_set_path}}",
    ),
    Feature(
        "fit, covariate and predictor",
        lambda study: partial(
            FactorClassifier().fit,
            study.X,
            study.y,
            covariates=study.metadata[["site"]],
            predictors=study.metadata[["age"]],
        ),
        f"fit {TRAINING_FILES} --outcome y --covariate site --predictor age",
    ),
    Feature(
        "fit, repeated subjects",
        lambda study: partial(FactorClassifier().fit, study.X, study.y, study.metadata["pair"]),
        f"fit {TRAINING_FILES} --outcome y --group pair --time occasion",
    ),
    Feature(
        "fit, two cohorts",
        lambda study: partial(FactorClassifier().fit, study.X, study.y, cohorts=study.metadata["site"]),
        f"fit {TRAINING_FILES} --outcome y --cohort site",
    ),
    Feature(
        "fit, two views",
        lambda study: partial(FactorClassifier().fit, study.views, study.y),
        f"fit {TRAINING_FILES} --outcome y --view protein={{study.protein_path}}",
    ),
    Feature("partial_fit, 4 batches", lambda study: partial(run_partial_fit, study)),
    Feature(
        "cv, 10 folds",
        lambda study: partial(hostfactor.cross_validate, FactorClassifier(), study.X, study.y, jobs=1),
        f"cv {TRAINING_FILES} --outcome y --jobs 1",
    ),
    Feature(
        "cv, 3 folds, baselines and a signature",
        lambda study: partial(
            hostfactor.cross_validate,
            FactorClassifier(),
            study.X,
            study.y,
            n_folds=3,
            baselines=True,
            signatures=study.signature,
            jobs=1,
        ),
        f"cv {TRAINING_FILES} --outcome y --folds 3 --baselines --signature {{study.signature}} --jobs 1",
    ),
    Feature("predict, all samples", lambda study: partial(study.model.predict_proba, study.X), f"predict {NEW_FILES}"),
    Feature(
        "predict, one sample",
        lambda study: partial(study.model.predict_proba, study.X[:1]),
        "predict {study.model_directory} {study.single_sample_path}",
    ),
    Feature(
        "explain",
        lambda study: partial(study.model.explain, study.X),
        f"predict {NEW_FILES} --explain {{study.directory}}/explained.tsv",
    ),
    Feature(
        "impute",
        lambda study: partial(study.model.impute, study.X),
        f"predict {NEW_FILES} --impute expression={{study.directory}}/imputed.tsv",
    ),
    Feature("align", lambda study: partial(study.model.aligned_to, study.X), f"predict {NEW_FILES} --align"),
    Feature(
        "validate",
        lambda study: partial(
            hostfactor.validate, study.model, study.X, study.y, align=True, signatures=study.signature
        ),
        f"validate {NEW_FILES} --align --signature {{study.signature}}",
    ),
    Feature("associations", lambda study: partial(hostfactor.compute_associations, study.model, study.X, study.y)),
    Feature(
        "associations, repeated subjects",
        lambda study: partial(
            hostfactor.compute_associations,
            study.model,
            study.X,
            study.y,
            study.metadata["pair"],
            time=study.metadata["occasion"],
        ),
    ),
    Feature("cell scores", lambda study: partial(hostfactor.score_cell_types, study.X)),
    Feature("networks and enrichment", lambda study: partial(find_networks, study.model)),
    Feature(
        "report",
        lambda study: lambda model=study.model: make_report(model, study.X, study.y).save(study.directory / "r.html"),
        "report {study.model_directory}",
    ),
    Feature(
        "compare",
        lambda study: partial(hostfactor.compare_networks, [study.model, study.unguided_model_path]),
        "compare {study.model_directory} {study.unguided_model_path}",
    ),
    Feature("annotate", lambda study: partial(hostfactor.annotate, study.to_anndata(), study.model)),
    Feature("plot scores", lambda study: bind_plot(plotting.plot_scores, study.model, study.X, color=study.y)),
    Feature("plot heatmap", lambda study: bind_plot(plotting.plot_heatmap, study.model, study.X, study.y)),
    Feature("plot loading matrix", lambda study: bind_plot(plotting.plot_loading_matrix, study.model)),
    Feature("save", lambda study: partial(study.model.save, study.directory / "saved.npz")),
    Feature("load", lambda study: partial(hostfactor.load, study.model_directory)),
    *map(make_read_feature, ["x.tsv", "x.csv.gz", "x.parquet", "x.h5ad", "x.gct", "20_samples.xlsx"]),
]


def measure_call(call):
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets VmHWM.
    initial_bytes = read_memory_bytes("VmRSS")
    start = time.process_time()
    call()
    return Measurement(time.process_time() - start, read_memory_bytes("VmHWM") - initial_bytes)


def measure_command(command):
    peak_bytes = 0
    start = get_child_cpu_seconds()
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, env=ENVIRONMENT, stdout=log, stderr=log) as process:
        while process.poll() is None:
            with contextlib.suppress(IndexError):  # A process that has just exited has no VmHWM.
                peak_bytes = read_memory_bytes("VmHWM", process.pid)
            time.sleep(MEMORY_POLL_SECONDS)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{log.read().decode()}")
    return Measurement(get_child_cpu_seconds() - start, peak_bytes)


def run_python_feature(feature, study, small_study, profile_path):
    feature.bind_call(small_study)()
    call = feature.bind_call(study)
    if profile_path is None:
        return measure_call(call)
    profiler = cProfile.Profile()
    measurement = measure_call(partial(profiler.runcall, call))
    profiler.dump_stats(profile_path)
    return measurement


def run_command_feature(feature, study, profile_path):
    arguments = feature.arguments.format(study=study).split()
    if arguments[0] not in ("--help", "report"):
        arguments += ["--out", str(study.directory / re.sub(r"\W+", "-", feature.name))]
    profiler = [] if profile_path is None else [sys.executable, "-m", "cProfile", "-o", str(profile_path)]
    return measure_command([*profiler, COMMAND, *arguments])


def print_table(features, study, small_study, interfaces, *, profile):
    """Print a Markdown table with one row per feature, and with `profile` each measurement's slowest functions."""
    print(f"\n| {len(study.X):,} x {study.X.shape[1]:,} | Python, s | MB | command, s | MB |\n|---|---|---|---|---|")
    profile_path = study.directory / "profile" if profile else None
    for feature in features:
        runners = {
            "python": feature.bind_call and partial(run_python_feature, feature, study, small_study),
            "command": feature.arguments and partial(run_command_feature, feature, study),
        }
        cells = []
        for interface, run in runners.items():
            if run is None or interface not in interfaces:
                cells.append(" | ")
                continue
            measurement = run(profile_path)
            cells.append(f"{measurement.cpu_seconds:.2f} | {measurement.peak_bytes / 2**20:,.0f}")
            if profile:
                pstats.Stats(str(profile_path)).sort_stats("cumulative").print_stats("hostfactor", N_PROFILED_FUNCTIONS)
        print(f"| {feature.name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, action="append", help="the size of the study; by default both")
    parser.add_argument("--only", default="", help="a regular expression that selects features by name")
    parser.add_argument("--interface", choices=["python", "command"], action="append", help="by default both")
    parser.add_argument("--profile", action="store_true", help="print a profile of each measurement, which slows it")
    options = parser.parse_args()
    features = [feature for feature in FEATURES if re.search(options.only, feature.name)]
    if not features:
        parser.error(f"--only matches none of: {'; '.join(feature.name for feature in FEATURES)}")

    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        studies = {size: Study(Path(directory, size), *shape) for size, shape in SIZES.items()}
        interfaces = options.interface or ["python", "command"]
        for size in options.size or SIZES:
            print_table(features, studies[size], studies["small"], interfaces, profile=options.profile)


if __name__ == "__main__":
    main()

"""The Typer application. Each command imports its implementation when it runs."""

import atexit
import gc
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from hostfactor import __version__
from hostfactor._errors import InputError, import_extra
from hostfactor.bundled import INFLUENZA_DIRECTORY
from hostfactor.cli._console import exit_on_error
from hostfactor.cli._declarations import REPEATED_OPTIONS_EPILOG, Panel, declare_option, expand_option_groups
from hostfactor.cli._model_options import ModelOptions
from hostfactor.cli._options import (
    AlignmentOptions,
    AnnotationOptions,
    CohortOptions,
    ColumnOptions,
    CrossValidationOptions,
    FileOptions,
    OutputOptions,
    ValidationOptions,
)

__all__ = ["app"]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="rich")

ExpressionPaths = Annotated[
    list[Path],
    typer.Argument(
        metavar="EXPRESSION",
        description="The expression values: one table or MuData, one table per cohort, one file per sample, or a "
        "directory of such per-sample files.",
        default_factory=list,
        show_default=False,
    ),
]
ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", description="The directory that fit or cv wrote, or a model file.")
]
OutputDirectory = Annotated[Path, declare_option(Panel.FILES, "DIR", "The output directory.")]

# Imports and the gene tables create a million long-lived objects, and at the default threshold the garbage collector
# spends a second searching them for cycles.
GC_THRESHOLD = 200_000
# Any client of a Dask scheduler can run code on its workers, so every server binds to the loopback interface.
LOOPBACK_ADDRESS = "127.0.0.1"
# With Dask's default trim threshold of 64 KiB, glibc maps new pages for every temporary array, which makes a pass over
# the data a third slower. These are the largest values that glibc's own dynamic thresholds reach (mallopt(3)).
WORKER_CONFIG = {
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**26,
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"hostfactor {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", metavar="", description="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    """Find the gene networks that are associated with a phenotype, and predict it in new patients."""
    gc.set_threshold(GC_THRESHOLD)
    # The interpreter's last collections would take a second or more to traverse the objects of numba and the gene sets.
    atexit.register(gc.freeze)


@app.command()
@exit_on_error()
def demo(out: OutputDirectory = Path("hostfactor-demo")) -> None:
    """Cross-validate and fit the bundled influenza challenge study."""
    from hostfactor.cli._fit import run_fit

    run_fit(
        [INFLUENZA_DIRECTORY / "expression.tsv.gz"],
        out,
        file_options=FileOptions(samples=[INFLUENZA_DIRECTORY / "samples.tsv"]),
        column_options=ColumnOptions(outcome=["label"], group="subject"),
        cohort_options=CohortOptions(),
        model_options=ModelOptions(),
        annotation_options=AnnotationOptions(),
        cv_options=CrossValidationOptions(folds=8),
    )


@app.command(epilog=REPEATED_OPTIONS_EPILOG)
@exit_on_error()
@expand_option_groups
def fit(
    expression: ExpressionPaths,
    out: OutputDirectory,
    model_options: ModelOptions,
    file_options: FileOptions,
    column_options: ColumnOptions,
    cohort_options: CohortOptions,
    annotation_options: AnnotationOptions,
) -> None:
    """Fit the gene networks and a predictor for each outcome, and write the model and its report."""
    from hostfactor.cli._fit import run_fit

    run_fit(
        expression,
        out,
        file_options=file_options,
        column_options=column_options,
        cohort_options=cohort_options,
        model_options=model_options,
        annotation_options=annotation_options,
    )


@app.command(epilog=REPEATED_OPTIONS_EPILOG)
@exit_on_error()
@expand_option_groups
def cv(
    expression: ExpressionPaths,
    out: OutputDirectory,
    model_options: ModelOptions,
    file_options: FileOptions,
    column_options: ColumnOptions,
    cohort_options: CohortOptions,
    annotation_options: AnnotationOptions,
    cv_options: CrossValidationOptions,
) -> None:
    """Estimate the accuracy by cross-validation, and also fit all samples as the command fit does."""
    from hostfactor.cli._fit import run_fit

    run_fit(
        expression,
        out,
        file_options=file_options,
        column_options=column_options,
        cohort_options=cohort_options,
        model_options=model_options,
        annotation_options=annotation_options,
        cv_options=cv_options,
    )


@app.command(epilog=REPEATED_OPTIONS_EPILOG)
@exit_on_error()
@expand_option_groups
def validate(
    model: ModelPath,
    expression: ExpressionPaths,
    out: OutputDirectory,
    alignment_options: AlignmentOptions,
    file_options: FileOptions,
    validation_options: ValidationOptions,
    cohort_options: CohortOptions,
) -> None:
    """Evaluate a saved model on other cohorts. It is aligned to each cohort that is from another platform."""
    from hostfactor.cli._validate import run_validate

    run_validate(
        model,
        expression,
        out,
        file_options=file_options,
        cohort_options=cohort_options,
        alignment_options=alignment_options,
        validation_options=validation_options,
    )


@app.command(epilog=REPEATED_OPTIONS_EPILOG)
@exit_on_error()
@expand_option_groups
def predict(
    model: ModelPath,
    expression: ExpressionPaths,
    out: Annotated[
        Path,
        declare_option(
            Panel.FILES,
            "FILE",
            "The output table. It is CSV if its name ends in .csv, and otherwise TSV. A further suffix such as .gz "
            "compresses it.",
        ),
    ],
    alignment_options: AlignmentOptions,
    file_options: FileOptions,
    output_options: OutputOptions,
    training_cohort: Annotated[
        str | None,
        declare_option(
            Panel.ALIGNMENT, "NAME", "Read the samples on the scale of this training cohort, without an alignment."
        ),
    ] = None,
) -> None:
    """Predict new samples with a saved model. A model without outcomes gives their factor scores."""
    from hostfactor.cli._predict import run_predict

    run_predict(
        model,
        expression,
        out,
        file_options=file_options,
        alignment_options=alignment_options,
        output_options=output_options,
        training_cohort=training_cohort,
    )


@app.command(epilog=REPEATED_OPTIONS_EPILOG)
@exit_on_error()
@expand_option_groups
def report(
    directory: Annotated[Path, typer.Argument(metavar="DIR", description="The directory that fit, cv or demo wrote.")],
    annotation_options: AnnotationOptions,
) -> None:
    """Rebuild the network tables and the report of a fit. An omitted option keeps its previous value."""
    from hostfactor.cli._report import run_report

    run_report(directory, annotation_options)


@app.command()
@exit_on_error()
def compare(
    models: Annotated[
        list[Path],
        typer.Argument(metavar="MODEL", description="Two or more directories that fit or cv wrote, or model files."),
    ],
    out: OutputDirectory,
) -> None:
    """Match the networks of two or more fits."""
    from hostfactor.cli._compare import run_compare

    run_compare(models, out)


@app.command()
@exit_on_error()
def cluster(
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", ge=1, description="The number of worker processes.", show_default="all cores"),
    ] = None,
    port: Annotated[int, typer.Option(metavar="N", ge=0, le=65535, description="The port of the scheduler.")] = 8786,
) -> None:
    """Run a local Dask cluster for --scheduler until it is interrupted. Only this machine can connect to it."""
    with suppress(KeyboardInterrupt), start_local_cluster(workers, port) as local_cluster:
        print(f"{len(local_cluster.workers)} workers. Use --scheduler {local_cluster.scheduler_address}", flush=True)
        threading.Event().wait()


def start_local_cluster(n_workers: int | None, port: int) -> Any:
    """Start a `distributed.LocalCluster` of single-threaded workers that only this machine can reach."""
    distributed = import_extra("distributed", "cluster", "A cluster")
    try:
        with import_extra("dask", "cluster", "A cluster").config.set(WORKER_CONFIG):
            return distributed.LocalCluster(
                n_workers=n_workers,
                threads_per_worker=1,
                host=LOOPBACK_ADDRESS,
                scheduler_port=port,
                dashboard_address=f"{LOOPBACK_ADDRESS}:0",
                worker_dashboard_address=f"{LOOPBACK_ADDRESS}:0",
            )
    except RuntimeError as error:
        raise InputError(f"The cluster did not start on port {port} ({error}). Choose another with --port.") from error

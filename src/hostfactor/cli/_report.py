"""The command `report`, with which `fit` and `cv` also end. It imports neither numba nor scikit-learn."""

from collections.abc import Sequence
from pathlib import Path

from hostfactor._diagnostics import get_messages
from hostfactor._errors import InputError
from hostfactor._io.results import lock_output_directory
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.serialization import load_model
from hostfactor.cli import _results
from hostfactor.cli._console import log_messages
from hostfactor.cli._options import (
    AnnotationOptions,
)
from hostfactor.cli._results import PRESERVATION_FILE
from hostfactor.interpretation._annotation_file import load_annotation
from hostfactor.interpretation._gene_sets import Annotation, read_annotation
from hostfactor.report._serialization import load_report_data


def run_report(directory: Path, options: AnnotationOptions) -> None:
    """Rebuild the networks, the enrichment and the report of the fit in `directory`."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Give the directory that fit, cv or demo wrote.")
    if (directory / PRESERVATION_FILE).exists():
        raise InputError(f"{directory} has the results of validate. Run report on the directory of a fit instead.")
    with lock_output_directory(directory):
        model = load_model(directory)
        annotation = read_annotation_options(options, model.unprefixed_genes, previous=load_annotation(directory))
        build_report(directory, model, annotation)


def read_annotation_options(
    options: AnnotationOptions, genes: Sequence[str], previous: Annotation | None = None
) -> Annotation:
    """Read the gene sets and the gene table. An option that is not given keeps its value in `previous`."""
    return read_annotation(
        genes,
        gene_sets=options.gene_sets,
        gene_table=options.gene_table,
        gene_column=options.gene_column,
        rule=options.network_rule,
        previous=previous,
    )


def build_report(directory: Path, model: FittedModel, annotation: Annotation) -> None:
    """Write the report and print the summary. Both use the saved results, so `report` reproduces them exactly."""
    data = load_report_data(directory, model, annotation)
    log_messages(get_messages(data.diagnostics))
    _results.write_report(directory, data, annotation)
    _results.print_fit_summary(directory, data)

"""The gene symbols through which a saved model is aligned to a cohort that has another type of gene id."""

from collections.abc import Iterable
from pathlib import Path

from hostfactor._data.dataset import Dataset
from hostfactor._io.formats import read_table
from hostfactor._io.metadata import get_source
from hostfactor._io.platforms import Platform, select_platform
from hostfactor._model.fitted_model import FittedModel
from hostfactor.cli._options import (
    FileOptions,
)
from hostfactor.interpretation._annotation_file import load_annotation
from hostfactor.interpretation._gene_sets import Annotation, add_file_symbols


def collect_gene_symbols(
    model_path: Path, model: FittedModel, datasets: Iterable[Dataset], file_options: FileOptions
) -> dict[str, str]:
    """Map gene ids to symbols, from the fit's gene table, a --platform table of the model's probes, and the files."""
    symbols = dict(load_model_annotation(model_path).symbols)
    probes = model.unprefixed_genes
    platforms = [Platform(path, read_table(path)) for path in file_options.platform or []]
    platform = select_platform(probes, platforms)
    if platform is not None:
        symbols |= {probe: gene for probe, gene in zip(probes, platform.get_genes(probes), strict=True) if gene}
    for dataset in datasets:
        symbols |= add_file_symbols(Annotation(), get_source(dataset).gene_annotations).symbols
    return symbols


def load_model_annotation(model_path: Path) -> Annotation:
    """Load the annotation of a results directory. A bare model file has the default annotation."""
    return load_annotation(model_path) if model_path.is_dir() else Annotation()

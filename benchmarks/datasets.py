"""Loading of the real cohorts, each a directory with expression.tsv.gz and samples.tsv."""

import pandas as pd

from hostfactor._io.metadata import get_column_names, parse_column
from hostfactor._io.reader import read_dataset


def read_cohort(directory, **options):
    """Read a cohort as the command line does."""
    return read_dataset(directory / "expression.tsv.gz", directory / "samples.tsv", **options)


def get_metadata(dataset):
    """Return the sample metadata as text, with None for missing values."""
    return pd.DataFrame({name: parse_column(dataset, name) for name in get_column_names(dataset)})


def encode_subjects(dataset):
    """Return an integer code per subject. Without a column `subject`, each sample is its own subject."""
    has_subjects = "subject" in get_column_names(dataset)
    subjects = parse_column(dataset, "subject") if has_subjects else dataset.get_sample_ids()
    return pd.factorize(pd.Series(subjects))[0]


def read_views(directory):
    """Read a cohort of several views as DataFrames with samples in rows, and its sample metadata."""
    paths = sorted(directory.glob("*.tsv.gz"), key=lambda path: path.name != "expression.tsv.gz")
    views = {path.name.split(".")[0]: pd.read_csv(path, sep="\t", index_col=0).T for path in paths}
    return views, pd.read_csv(directory / "samples.tsv", sep="\t", index_col=0)

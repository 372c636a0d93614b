"""The reading of cohorts from the files of a command, their names, and the columns that options refer to."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hostfactor._io import sample_files
from hostfactor._io.metadata import parse_column
from hostfactor.cli._inputs import _derive_cohort_names, read_cohorts
from hostfactor.cli._labels import relabel_classes
from hostfactor.cli._options import FileOptions
from tests.support.command_line import run_command

PLEXSET_DIRECTORY = Path(__file__).parents[1] / "io/cases/nanostring-plexset/rcc"


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("a.h5ad b.parquet c.RData d.gct.gz e.zarr f.v2", "a b c d e f.v2"),
        ("a/counts.h5ad", "a"),
        ("a/b/../matrix.mtx.gz", "a"),
        ("a/x.tsv b/x.csv", "a b"),
        ("x.h5ad x.parquet", "x.h5ad x.parquet"),
        ("/counts.tsv", "counts"),
    ],
)
def test_cohort_is_named_after_its_file_or_directory(paths, expected):
    assert _derive_cohort_names(list(map(Path, paths.split()))) == expected.split()


def test_per_sample_files_are_one_cohort_named_after_their_directory(cohort):
    paths = [Path("study", sample_id, "counts.tsv") for sample_id in cohort.X.index[:3]]
    for path in paths:
        path.parent.mkdir(parents=True)
        cohort.X.loc[path.parent.name].rename_axis("gene").to_csv(path, sep="\t")
    assert list(read_cohorts(paths, FileOptions(), [])) == ["study"]

    (lanes,) = read_cohorts(sorted(PLEXSET_DIRECTORY.iterdir()), FileOptions(), []).values()
    assert lanes.n_samples == 32


def test_each_cohort_is_read_once(cohort, monkeypatch):
    cohort.new_X.T.rename_axis("gene").to_csv("y.tsv", sep="\t")
    read_paths = []
    read_expression_file = sample_files.read_expression_file

    def record_path(path, *arguments):
        read_paths.append(path)
        return read_expression_file(path, *arguments)

    monkeypatch.setattr(sample_files, "read_expression_file", record_path)
    paths = [Path("x.tsv"), Path("y.tsv")]
    assert list(read_cohorts(paths, FileOptions(), [])) == ["x", "y"]
    assert read_paths == paths


def test_label_leaves_a_continuous_outcome_unchanged():
    metadata = pd.read_csv("metadata.csv").assign(months=np.arange(120), status=np.arange(120) % 3)
    metadata.to_csv("metadata.csv", index=False)
    names = ["months", "status"]
    cohorts = read_cohorts([Path("x.tsv")], FileOptions(samples=[Path("metadata.csv")]), names)
    relabeled = relabel_classes(cohorts, ["1=2", "0=*"], names, [])
    assert parse_column(relabeled["x"], "months") == parse_column(cohorts["x"], "months")
    assert set(parse_column(relabeled["x"], "status")) == {"0", "1"}


def test_saved_model_recognizes_training_ids_and_covariates(cohort):
    table = cohort.X.assign(status=cohort.y, Site=["a", "b"] * 60).add_prefix("run/", axis=0)
    table.rename_axis("sample").to_csv("table.csv")
    run_command("fit table.csv --outcome status --covariate site --out model")
    assert "inferred" not in run_command("predict model table.csv --out p.tsv").stderr
    assert "120 sample ids were also in training" in run_command("validate model table.csv --out validation").stderr

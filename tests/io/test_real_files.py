"""Published files, compared with what pandas reads when it is given their layout."""

import numpy as np
import pandas as pd
import pytest

from hostfactor._errors import InputError
from hostfactor._io.formats import read_table
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from tests.support.reading import assert_view_equal, get_genes, get_values


@pytest.fixture
def directory(shared_data):
    return shared_data / "formats"


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("GSE201926_raw_counts.tsv.gz", (12, 39376), {}),
        ("GSE285754_series_matrix.txt.gz", (18, 757), {"comment": "!"}),
        ("all_aml_test.gct.gz", (35, 7129), {"skiprows": 2}),
        ("miGCM_expressed.gct", (75, 187), {"skiprows": 2}),
        ("featurecounts_counts.txt", (9, 3683), {"skiprows": 1}),
        ("featurecounts_small.txt", (8, 20), {"skiprows": 1}),
        ("r_write_csv.csv", (40, 500), {"sep": ","}),
        ("r_write_table_space.txt", (40, 500), {"sep": " "}),
        ("r_write_table_tab.txt.gz", (37, 13399), {}),
    ],
)
def test_text_tables(directory, name, shape, options):
    dataset = read_dataset(directory / name)
    n_samples, _ = shape
    expected = pd.read_csv(directory / name, index_col=0, **({"sep": "\t"} | options)).iloc[:, -n_samples:]
    assert get_values(dataset).shape == shape
    assert_view_equal(
        dataset,
        sample_ids=list(expected.columns.str.strip()),
        genes=list(expected.index.astype(str)),
        values=expected.to_numpy(np.float32).T,
    )


@pytest.mark.parametrize(
    ("name", "metadata_name", "column", "label", "expected_count"),
    [
        ("GSE201926_raw_counts.tsv.gz", "GSE201926_series_matrix.txt.gz", "phenotype", "progestin insensitivity", 6),
        ("GSE285754_series_matrix.txt.gz", None, "sex", "male", 18),
        ("all_aml_test.gct.gz", "all_aml_test.cls", "label", "AML", 14),
        ("r_write_csv.csv", "r_write_csv_samples.csv", "label", "baseline", 20),
        ("r_write_table_tab.txt.gz", "r_write_table_tab_samples.csv", "Severity", "severe", 8),
    ],
)
def test_outcomes(directory, name, metadata_name, column, label, expected_count):
    metadata_path = None if metadata_name is None else directory / metadata_name
    assert parse_column(read_dataset(directory / name, metadata_path), column).count(label) == expected_count


def test_workbook_with_padded_numbers_and_a_label_column(directory):
    pytest.importorskip("python_calamine")
    dataset = read_dataset(directory / "normalised_gene_counts.xlsx")
    expected = pd.read_excel(directory / "normalised_gene_counts.xlsx", index_col=0, engine="openpyxl")
    assert parse_column(dataset, "label") == expected.pop("LABEL").tolist()
    assert_view_equal(dataset, values=expected.to_numpy(np.float32))


def test_h5ad(directory):
    pytest.importorskip("anndata")
    dataset = read_dataset(directory / "rsv_dense.h5ad")
    values = get_values(dataset)
    assert values.shape == (37, 2000)
    assert values[0, 0] == 201
    assert parse_column(dataset, "label").count("severe") == 8
    np.testing.assert_array_equal(get_values(read_dataset(directory / "rsv_sparse.h5ad")).toarray(), values)
    assert get_values(read_dataset(directory / "anndata_v0.7.8.h5ad", layer="array")).shape == (30, 20)


@pytest.mark.parametrize(
    ("name", "probe", "gene"),
    [("GPL4133_head.txt", "12", "APOBEC3B"), ("GPL97_first3000.annot.gz", "200001_at", "CAPNS1")],
)
def test_platforms(directory, write_file, name, probe, gene):
    dataset = read_dataset(write_file(f"ID_REF,a,b\n1,1,2\n{probe},3,4\n"), platform=directory / name)
    assert get_genes(dataset) == [gene]


def test_named_cls_labels(directory):
    assert read_table(directory / "Leukemia.cls")["label"].tolist() == ["ALL"] * 24 + ["AML"] * 24


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("GSE99709_series_matrix.txt.gz", "no expression values.*Stat3RNA-Seq-counts"),
        ("GSE201926_series_matrix.txt.gz", "no expression values"),
        ("GPL4133_head.txt", "--platform"),
        ("Leukemia.cls", "--samples"),
    ],
)
def test_file_without_expression_values_raises(directory, name, message):
    with pytest.raises(InputError, match=message):
        read_dataset(directory / name)

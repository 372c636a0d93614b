"""GCT, CLS, GEO, Excel, Parquet and AnnData files."""

import sys

import numpy as np
import pandas as pd
import pytest

from hostfactor._errors import InputError
from hostfactor._io import binary_formats
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from tests.support.reading import assert_view_equal, get_diagnostic_message, get_genes, get_values

GCT = "#1.2\n2\t3\nName\tDescription\ta\tb\tc\nA\t1\t1\t2\t3\nB\t2\t4\t\t6\n"
SERIES = """!Series_title\t"A study"
!Series_supplementary_file\t"counts.csv.gz"

!Sample_title\t"one"\t"two"
!Sample_geo_accession\t"GSM1"\t"GSM2"
!Sample_characteristics_ch1\t"age: 30"\t"state: stage: II"
!Sample_characteristics_ch1\t"state: well"\t""
!series_matrix_table_begin
"ID_REF"\t"GSM1"\t"GSM2"
{rows}!series_matrix_table_end
"""
PROBES = '"p1"\t1\t2\n\n"p2"\t3\tnull\n"p3"\t5\t6\n"p4"\t7\t8\n'


@pytest.mark.parametrize(
    ("labels", "classes"), [("0 1 1", ["x", "y", "y"]), ("y x y", ["y", "x", "y"]), ("B A B", ["x", "y", "x"])]
)
def test_gct_with_cls(write_file, labels, classes):
    dataset = read_dataset(write_file(GCT), write_file(f"3 2 1\n# x y\n{labels}\n", "labels.cls"))
    assert_view_equal(dataset, values=[[1, 4], [2, np.nan], [3, 6]])
    assert parse_column(dataset, "label") == classes


def test_cls_labels_that_gsea_and_genepattern_read_differently_raise(write_file):
    with pytest.raises(InputError, match=r"line 3.*GSEA"):
        read_dataset(write_file(GCT), write_file("3 2 1\n# x y\n1 0 1\n", "labels.cls"))


def test_gct_field_of_minus_666_is_missing(write_file):
    dataset = read_dataset(write_file("#1.3\n1\t2\t0\t1\nid\ta\tb\ndose\t-666\t900\nA\t1\t2\n"))
    assert parse_column(dataset, "dose") == [None, "900"]


def test_numeric_cls(write_file):
    dataset = read_dataset(write_file(GCT), write_file("#numeric\n#dose\n1 2.5 3\n", "d.cls"))
    assert parse_column(dataset, "dose") == ["1", "2.5", "3"]


def test_gct_1_3_contains_sample_metadata(write_file):
    dataset = read_dataset(write_file("#1.3\n1\t2\t1\t1\nid\tlen\ta\tb\ndose\tna\t5\t9\nA\t70\t1\t2\n"))
    assert_view_equal(dataset, values=[[1], [2]])
    assert parse_column(dataset, "dose") == ["5", "9"]


def test_declared_sizes_must_match(write_file):
    with pytest.raises(InputError, match="3 genes and 3 samples are declared"):
        read_dataset(write_file(GCT.replace("2\t3\nName", "3\t3\nName")))
    with pytest.raises(InputError, match=r"has 2 labels, but .* has 3 samples"):
        read_dataset(write_file(GCT), write_file("2 2 1\n# x y\n0 1\n", "labels.cls"))


def test_series_characteristics_are_grouped_by_tag_and_not_by_line(write_file):
    dataset = read_dataset(write_file(SERIES.format(rows=PROBES)))
    assert parse_column(dataset, "state") == ["well", "stage: II"]
    assert parse_column(dataset, "age") == ["30", None]


def test_series_without_table_names_supplementary_files_and_is_valid_as_metadata(write_file):
    series_path = write_file(SERIES.format(rows=""), "series.txt")
    with pytest.raises(InputError, match=r"no expression values.*counts\.csv\.gz"):
        read_dataset(series_path)
    dataset = read_dataset(write_file("gene,two,one\nA,1,2\n"), series_path)
    assert parse_column(dataset, "age") == [None, "30"]


def test_series_truncated_at_a_line_end_raises(write_file):
    with pytest.raises(InputError, match="truncated"):
        read_dataset(write_file(SERIES.format(rows=PROBES).removesuffix("!series_matrix_table_end\n")))


@pytest.mark.parametrize(
    "platform",
    [
        "^PLATFORM = GPL1\n\n!platform_table_begin\nID\tGENE\tGene Symbol\np4\t1\tA\n\np1\t1\tA /// A\np2\t2\tB /// C\n"
        "p3\n!platform_table_end\n",
        "probe,to\np1,A\np2,B\np2,C\np4,A\n",
        "ID,gene_assignment\np1,NM_1 // A // one /// NM_2 // A // one\np3,---\np4,NM_1 // A // one\n",
    ],
)
def test_probes_with_one_gene_are_renamed(write_file, platform):
    dataset = read_dataset(write_file(SERIES.format(rows=PROBES)), platform=write_file(platform, "platform.txt"))
    assert_view_equal(dataset, genes=["A", "A"], values=[[1, 7], [2, 8]])
    assert "excluded: 'p2', 'p3'" in get_diagnostic_message(dataset, "probes_mapped")


def test_mismatched_platform_error_lists_probes_of_both_files(write_file):
    platform_path = write_file("probe,symbol\nq1,A\n", "platform.csv")
    with pytest.raises(InputError, match=r"probes are 'p1'.* has 'q1'"):
        read_dataset(write_file(SERIES.format(rows=PROBES)), platform=platform_path)


def test_workbook_with_notes_numeric_ids_and_an_error_cell(tmp_path):
    pytest.importorskip("python_calamine")
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"notes": ["see the next sheet"]}).to_excel(writer, sheet_name="notes", index=False)
        pd.DataFrame({"gene": [7157, 60], "a": [1.5, 2], "b": [3, 4]}).to_excel(writer, sheet_name="data", index=False)
    dataset = read_dataset(path)
    assert_view_equal(dataset, genes=["7157", "60"], values=[[1.5, 2], [3, 4]])
    assert "'data', and not 'notes'" in get_diagnostic_message(dataset, "worksheet_selected")
    pd.DataFrame({"gene": ["A", "B"], "a": [1, "#DIV/0!"]}).to_excel(path, index=False, startrow=2)
    with pytest.raises(InputError, match="line 5, column 'a': '#DIV/0!'"):
        read_dataset(path)


def test_format_is_detected_from_content_and_not_from_suffix(write_file):
    assert get_genes(read_dataset(write_file("gene\ta\nA\t1\n", "counts.xls"))) == ["A"]


def test_missing_extra_error_has_the_install_command(write_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"pip install '\.\[excel\]'"):
        read_dataset(write_file(b"PK\x03\x04", "book.xlsx"))


@pytest.mark.parametrize("values", [[1.5, None], ["1.5", "NA"]])
def test_parquet_with_annotations(tmp_path, values):
    frame = pd.DataFrame({"A": values, "sample": ["s1", "s2"], "kind": pd.Categorical(["x", None]), "age": [30, None]})
    frame.to_parquet(tmp_path / "t.parquet")
    dataset = read_dataset(tmp_path / "t.parquet")
    assert_view_equal(dataset, sample_ids=["s1", "s2"], values=[[1.5], [np.nan]])
    assert parse_column(dataset, "kind") == ["x", None]
    assert parse_column(dataset, "age") == ["30", None]


def test_empty_parquet_raises(tmp_path):
    pd.DataFrame().to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="no rows"):
        read_dataset(tmp_path / "t.parquet")


@pytest.mark.filterwarnings("ignore:Writing")
def test_h5ad_layers_and_obs(tmp_path):
    anndata = pytest.importorskip("anndata")
    sparse = pytest.importorskip("scipy.sparse")
    path = tmp_path / "t.h5ad"
    obs = pd.DataFrame({"y": pd.Categorical(["x", None])}, index=["s1", "s2"])
    layers = {"counts": sparse.csc_matrix([[0, 2], [3, 0]]), "logs": sparse.csr_matrix([[0, 0], [-np.inf, 0]])}
    anndata.AnnData(np.eye(2), obs=obs, var=pd.DataFrame(index=["A", "B"]), layers=layers).write_h5ad(path)
    assert_view_equal(read_dataset(path), values=[[1, 0], [0, 1]])

    dataset = read_dataset(path, layer="counts")
    values = get_values(dataset)
    assert values.format == "csr"
    assert values.dtype == np.float32
    assert values.toarray().tolist() == [[0, 2], [3, 0]]
    assert parse_column(dataset, "y") == ["x", None]
    with pytest.raises(InputError, match=r"no layer 'count'.*'counts'"):
        read_dataset(path, layer="count")
    with pytest.raises(InputError, match="gene 'A', sample 's2'"):
        read_dataset(path, layer="logs")


@pytest.mark.filterwarnings("ignore:Writing")
def test_h5ad_raw_has_separate_genes(tmp_path):
    anndata = pytest.importorskip("anndata")
    adata = anndata.AnnData(np.eye(2), var=pd.DataFrame({"symbol": ["a", "b"]}, index=["A", "B"]))
    adata.raw = adata.copy()
    adata[:, ["B"]].copy().write_h5ad(tmp_path / "t.h5ad")
    dataset = read_dataset(tmp_path / "t.h5ad", layer="raw")
    assert dataset.source.gene_annotations["symbol"].to_dict() == {"A": "a", "B": "b"}
    assert_view_equal(dataset, values=[[1, 0], [0, 1]])


def test_excel_numbers_are_not_parsed_as_text(tmp_path):
    pytest.importorskip("python_calamine")
    rows = [["kind", "sick", "well"], ["A", 1.234, 35], ["B", "NA", " 2 "]]
    pd.DataFrame(rows, columns=["gene", "a", "b"]).to_excel(tmp_path / "t.xlsx", index=False)
    dataset = read_dataset(tmp_path / "t.xlsx")
    assert_view_equal(dataset, values=[[1.234, np.nan], [35, 2]])
    assert parse_column(dataset, "kind") == ["sick", "well"]


def test_parquet_is_read_in_column_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(binary_formats, "PARQUET_COLUMN_BATCH_SIZE", 2)
    pd.DataFrame([[1, 2, 3, 4]], pd.Index(["s1"], name="sample"), list("DCBA")).to_parquet(tmp_path / "t.parquet")
    dataset = read_dataset(tmp_path / "t.parquet")
    assert_view_equal(dataset, sample_ids=["s1"], genes=list("DCBA"), values=[[1, 2, 3, 4]])


def test_import_error_of_an_extra_is_reported(write_file, tmp_path, monkeypatch):
    write_file("raise ImportError('zarr 3 is not supported')", "python_calamine.py")
    monkeypatch.delitem(sys.modules, "python_calamine", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="zarr 3 is not supported"):
        read_dataset(write_file(b"PK\x03\x04", "book.xlsx"))


@pytest.mark.parametrize("signature", [b"PK\x03\x04", b"PAR1\x15", b"\x89HDF\r\n\x1a\n"])
def test_damaged_binary_file_raises(write_file, signature):
    with pytest.raises(InputError, match=r"damaged|needs the package"):
        read_dataset(write_file(signature + bytes(50)))

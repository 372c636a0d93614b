"""Detection of the gene axis, the id column, and metadata within the expression table."""

import pandas as pd
import pytest

from hostfactor._errors import InputError
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from tests.support.reading import assert_view_equal, get_diagnostic_codes, get_diagnostic_message, get_genes

SQUARE_TABLE = ",a,b\nc,1,2\nd,3,4\n"


def make_numbered_table(n_rows, n_columns, corner=""):
    """Return a table of zeros whose rows and columns are named 1, 2, 3 and so on."""
    frame = pd.DataFrame(0, index=range(1, n_rows + 1), columns=range(1, n_columns + 1))
    return frame.to_csv(index_label=corner, lineterminator="\n")


def test_ambiguous_orientation_raises(write_file):
    with pytest.raises(InputError, match="--genes-in"):
        read_dataset(write_file(SQUARE_TABLE))


def test_option_model_or_metadata_determines_orientation_without_diagnostic(write_file):
    path = write_file(SQUARE_TABLE)
    for dataset in (
        read_dataset(path, genes_in="columns"),
        read_dataset(path, known_genes=["B", "A", "z"]),
        read_dataset(path, write_file("id,y\nd,1\nc,2\n", "metadata.csv")),
    ):
        assert_view_equal(dataset, genes=["a", "b"], values=[[1, 2], [3, 4]])
        assert get_diagnostic_codes(dataset) == []


@pytest.mark.parametrize(
    ("text", "genes_in"),
    [
        (make_numbered_table(200, 3), "rows"),
        (make_numbered_table(3, 200), "columns"),
        (",GSM1,GSM2\nc,1,2\n", "rows"),
        ("id,ACTB\nc,1\n", "columns"),
    ],
    ids=["tall", "wide", "sample names", "gene names"],
)
def test_inferred_orientation_is_reported(write_file, text, genes_in):
    assert f"genes in {genes_in}" in get_diagnostic_message(read_dataset(write_file(text)), "orientation_inferred")


def test_corner_cell_that_contradicts_the_shape_raises(write_file):
    with pytest.raises(InputError, match="cannot determine"):
        read_dataset(write_file(make_numbered_table(1000, 3, corner="sample")))


def test_numeric_ids_on_both_axes(write_file):
    metadata_path = write_file("sample,y\n3,a\n2,b\n1,c\n", "metadata.csv")
    dataset = read_dataset(write_file(make_numbered_table(20, 3)), metadata_path)
    assert get_genes(dataset)[-1] == "20"
    assert parse_column(dataset, "y") == ["c", "b", "a"]


def test_known_genes_select_the_id_column(write_file):
    path = write_file("gene_id,symbol,s1,s2\nENSG00000141510,TP53,1,2\n")
    assert get_genes(read_dataset(path)) == ["ENSG00000141510"]
    assert get_genes(read_dataset(path, known_genes=["TP53"])) == ["TP53"]


def test_unnamed_entrez_ids_take_precedence_over_incomplete_symbols(write_file):
    dataset = read_dataset(write_file(",symbol,s1\n7157,TP53,1\n60,NA,3\n"), genes_in="rows")
    assert get_genes(dataset) == ["7157", "60"]


def test_known_gene_is_never_an_annotation(write_file):
    assert get_genes(read_dataset(write_file("sample,A,end\ns1,1,2\n"), known_genes=["A", "end"])) == ["A", "end"]
    with pytest.raises(InputError, match="column 'B': 'failed'"):
        read_dataset(write_file("sample,A,B\ns1,1,failed\n"), known_genes=["A", "B"])


@pytest.mark.parametrize(
    "text",
    [
        "sample,kind,GC,label,titer\ns1,sick,1,0,7\ns2,well,2,1,9\n",
        "gene,s1,s2\nkind,sick,well\nlabel,0,1\nGC,1,2\ntiter,7,9\n",
    ],
)
def test_outcomes_in_the_expression_table_are_metadata(write_file, text):
    path = write_file(text)
    dataset = read_dataset(path, requested_columns=["titer"])
    assert_view_equal(dataset, genes=["GC"], values=[[1], [2]])
    assert parse_column(dataset, "kind") == ["sick", "well"]
    assert parse_column(dataset, "label") == ["0", "1"]
    assert parse_column(dataset, "titer") == ["7", "9"]
    assert get_genes(read_dataset(path, path, requested_columns=["titer"])) == ["GC"]
    with pytest.raises(InputError, match="read as a gene"):
        parse_column(read_dataset(path), "titer")


def test_gene_named_like_a_metadata_column_is_dropped_only_if_values_are_equal(write_file):
    path = write_file("sample,TP53,days\ns1,5.5,7\ns2,6.5,9\n")
    metadata_path = write_file("sample,days,TP53\ns2,9,1\ns1,7,0\n", "metadata.csv")
    assert get_genes(read_dataset(path, metadata_path, requested_columns=["days", "TP53"])) == ["TP53"]


@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize(("name", "requested_columns"), [("patient_id", []), ("mrn", ["mrn"])])
@pytest.mark.parametrize("first_id", [1, 100_000_001])
def test_row_of_numeric_ids_is_exact_metadata(tmp_path, extension, name, requested_columns, first_id):
    ids = [first_id, first_id + 1, first_id + 2]
    genes = pd.Index([name, "TP53", "ACTB", "GBP5"], name="gene")
    frame = pd.DataFrame([ids, [1, 2, 3], [4, 5, 6], [3, 3, 4]], genes, ["s1", "s2", "s3"])
    path = tmp_path / f"table.{extension}"
    getattr(frame, f"to_{extension}")(path)
    dataset = read_dataset(path, requested_columns=requested_columns)
    assert get_genes(dataset) == ["TP53", "ACTB", "GBP5"]
    assert parse_column(dataset, name) == list(map(str, ids))


@pytest.mark.parametrize(("names", "expected"), [(["NA", "#N/A", "NA", "#N/A"], []), (["NA", "Na"], ["NA", "Na"])])
def test_repeated_missing_value_is_no_gene_name(write_file, names, expected):
    rows = "".join(f"{gene},{index},2,3\n" for index, gene in enumerate(["TP53", "ACTB", *names]))
    dataset = read_dataset(write_file("gene,s1,s2,s3\n" + rows))
    assert get_genes(dataset) == ["TP53", "ACTB", *expected]

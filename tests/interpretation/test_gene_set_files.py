"""The GMT, OBO and GAF formats, and gene tables."""

import gzip

import pandas as pd
import pytest

from hostfactor import InputError
from hostfactor._io.gene_sets import read_gene_sets
from hostfactor.interpretation._gene_sets import read_annotation

GMT = "S1\tfirst, of two\tA\tB\tC\nS2\tsecond é\tC\tD\n"
OBO = r"""format-version: 1.2

[Term]
id: GO:1
name: root

[Term]
id: GO:2
name: a \! b {source="x"} ! a comment
alt_id: GO:22
is_a: GO:1 {source="y"} ! root

[Term]
id: GO:3
name: part
relationship: part_of GO:2 ! child

[Term]
id: GO:4
name: regulator
relationship: regulates GO:2

[Term]
id: GO:5
name: obsolete thing
is_obsolete: true

[Typedef]
id: part_of
name: part of
"""


def format_gaf(*annotations):
    rows = [
        ["DB", "id", *row, "ref", "IDA", "", "P", "", "", "protein", "taxon:1", "20200101", "DB"] for row in annotations
    ]
    return "!gaf-version: 2.2\n" + "".join("\t".join(row) + "\n" for row in rows)


def write_and_read_sets(directory, **files):
    """Write each keyword argument to a file of that name, and return the (term, name, members) of each set."""
    for name, content in files.items():
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (sets,) = read_gene_sets([directory / name for name in files])
    return list(zip(sets.terms, sets.names, sets.members, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        GMT.replace("\n", "\r\n"),
        GMT.replace("\n", "\r"),
        GMT.replace("\n", "\t\t\n\n\t\n"),
        GMT.replace("\tB", "\t B \t").rstrip(),
        GMT.replace("first, of two", '"first, of two"'),
        GMT.encode("utf-8-sig"),
        GMT.encode("utf-16"),
        gzip.compress(GMT.encode()),
    ],
    ids=["crlf", "cr", "padded", "spaces", "quoted", "bom", "utf-16", "gzip"],
)
def test_gmt_parsing_is_independent_of_encoding_and_whitespace(tmp_path, content):
    assert write_and_read_sets(tmp_path, sets=content) == [
        ("S1", "first, of two", ["A", "B", "C"]),
        ("S2", "second é", ["C", "D"]),
    ]


def test_set_name_comes_from_the_descriptive_column(tmp_path):
    gene_sets = write_and_read_sets(
        tmp_path, sets="HYPOXIA\thttp://example.org/x\tA\nMine\tna\tA\nCell-Cycle\tR-HSA-1640170\tA\n"
    )
    assert [entry[:2] for entry in gene_sets] == [
        ("HYPOXIA", "HYPOXIA"),
        ("Mine", "Mine"),
        ("R-HSA-1640170", "Cell-Cycle"),
    ]


def test_annotations_propagate_only_through_is_a_and_part_of(tmp_path):
    annotations = format_gaf(
        ("A", "involved_in", "GO:3"),
        ("B", "", "GO:22"),
        ("C", "NOT|involved_in", "GO:3"),
        ("D", "", "GO:4"),
        ("E", "", "GO:5"),
    )
    assert write_and_read_sets(tmp_path, annotations=annotations, ontology=OBO) == [
        ("GO:1", "root", ["A", "B"]),
        ("GO:2", "a ! b", ["A", "B"]),
        ("GO:3", "part", ["A"]),
        ("GO:4", "regulator", ["D"]),
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": "\n\n"}, "a is empty"),
        ({"a": GMT + "S3,third,A,B\n"}, "a, line 3: .* separated by tabs, but this is 'S3,third,A,B'"),
        ({"a": GMT + "S1\tagain\tZ\n"}, "a, line 3: the set 'S1' is listed again"),
        ({"a": "S1\tA\nS1\tB\n"}, "a lists no genes"),
        ({"a": OBO}, "needed together"),
        (
            {"a": OBO, "b": format_gaf(("A", "", "GO:1")) + "DB\tid\tB\n"},
            "b, line 3: a GAF line has at least 15 columns",
        ),
        ({"a": OBO, "b": format_gaf(("A", "", "HP:9"))}, "annotations are to 'HP:9', and the ontology has 'GO:1'"),
    ],
)
def test_error_names_the_file_the_line_and_the_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        write_and_read_sets(tmp_path, **files)


def test_real_gmt_gaf_and_obo_files(shared_data):
    names = ["hallmark_v7.0.gmt", "goa_yeast.gaf", "goslim_generic.obo"]
    hallmark, slim = read_gene_sets([shared_data / "genesets" / name for name in names])
    assert len(hallmark.terms) == 50
    assert "YAL019W-A" in slim.members[slim.names.index("biological_process")]


GENE_TABLE = pd.DataFrame(
    {"probe": ["p1", "p2", "p3", "p4"], "entrez": ["1", "2", "3", "4"], "hgnc": ["MX1", "OAS1", "", "A /// B"]}
)


def test_gene_table_column_is_selected_by_its_overlap_with_the_sets(tmp_path):
    probes = ["P1", "p2", "p3", "p4", "p5"]
    assert read_annotation(probes, gene_table=GENE_TABLE).symbols == {"P1": "MX1", "p2": "OAS1"}
    (tmp_path / "entrez.gmt").write_text("S\tna\t1\t3\n")
    assert read_annotation(probes, tmp_path / "entrez.gmt", GENE_TABLE).symbols["p3"] == "3"
    assert read_annotation(probes, gene_table=GENE_TABLE, gene_column="Entrez").symbols["p2"] == "2"
    assert read_annotation(["MX1", "OAS1"], gene_table=GENE_TABLE).symbols == {}


def test_gene_table_without_the_ids_or_the_column_is_rejected():
    with pytest.raises(InputError, match=r"expression data have 'x1'.*'p1'"):
        read_annotation(["x1"], gene_table=GENE_TABLE.set_index("probe"))
    with pytest.raises(InputError, match="no column 'symbol'"):
        read_annotation(["p1"], gene_table=GENE_TABLE, gene_column="symbol")

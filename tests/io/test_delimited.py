"""Dialects, encodings and errors of delimited text."""

import gzip
import io
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from hostfactor._errors import InputError
from hostfactor._io import text
from hostfactor._io.formats import read_table
from hostfactor._io.gene_sets import read_gene_sets
from hostfactor._io.reader import read_dataset
from tests.support.reading import assert_view_equal, get_genes, get_values

BASE_TABLE = "gene,Sé,S2\nTP53,1.5,-2\nNA,30,4\n"
DIALECTS = {
    "tabs": BASE_TABLE.replace(",", "\t"),
    "semicolons": BASE_TABLE.replace(",", ";").replace(".", ","),
    "quoted decimal commas": BASE_TABLE.replace("1.5", '"1,5"'),
    "aligned spaces": "gene  Sé   S2\nTP53  1.5  -2\n  NA  30    4\n",
    "write.table": '"Sé" "S2"\n"TP53" 1.5 -2\n"NA" 30 4\n',
    "write.csv with row numbers": '"","gene","Sé","S2"\n"1","TP53",1.5,-2\n"3","NA",30,4\n',
    "byte-order mark": BASE_TABLE.encode("utf-8-sig"),
    "utf-16": BASE_TABLE.encode("utf-16"),
    "windows": BASE_TABLE.replace("\n", "\r\n").encode("cp1252"),
    "carriage returns": BASE_TABLE.replace("\n", "\r"),
    "gzip under a plain name": gzip.compress(BASE_TABLE.encode()),
    "Unicode minus": BASE_TABLE.replace("-", "−"),
    "titles": "sep=,\nTable S1,,\nExported by:,Ann,\n\n" + BASE_TABLE,
    "a title with commas": "Counts, batch 2, final\n" + BASE_TABLE.removeprefix("gene"),
    "comments": "# made by a tool, v2\n" * 150 + BASE_TABLE + "# end\n",
    "commented header": "#" + BASE_TABLE,
    "groups above the header": ",sick,well\n" + BASE_TABLE,
    "empty rows": BASE_TABLE.replace("\n", "\n,,\n\n"),
    "trailing separators": BASE_TABLE.replace("\n", ",\n"),
    "trailing separators in rows only": "gene,Sé,S2\nTP53,1.5,-2,\nNA,30,4,\n",
    "padding": BASE_TABLE.replace(",", " , "),
    "summaries": BASE_TABLE + "__no_feature,9,9\nTotal,9,9\n",
    "ids last": "Sé,S2,gene\n1.5,-2,TP53\n30,4,NA\n",
    "annotations": 'gene,Entrez ID,Sé,note,S2,Length\nTP53,7157,1.5,"a, b\nc",-2,900\nNA,1,30,5" end,4,80\n',
    "genes in columns": "sample,TP53,NA\nSé,1.5,30\nS2,-2,4\nTotal,0,34\n",
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_dataset(write_file, dialect):
    dataset = read_dataset(write_file(DIALECTS[dialect]))
    assert_view_equal(dataset, sample_ids=["Sé", "S2"], genes=["TP53", "NA"], values=[[1.5, 30], [-2, 4]])


@pytest.mark.parametrize("chunk_size", [1, 7])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_result_is_independent_of_chunk_boundaries(write_file, monkeypatch, dialect, chunk_size):
    monkeypatch.setattr(text, "CHUNK_SIZE", chunk_size)
    dataset = read_dataset(write_file(DIALECTS[dialect]))
    assert_view_equal(dataset, sample_ids=["Sé", "S2"], genes=["TP53", "NA"], values=[[1.5, 30], [-2, 4]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (",,\n,,\n", "is empty"),
        ("gene,a,b\n", "no rows below its header"),
        (bytes(range(256)), "not text"),
        (gzip.compress(BASE_TABLE.encode())[:-9], "truncated"),
        (BASE_TABLE[:-3], "line 3: the row 'NA' has 2 of the header's 3 cells"),
        (BASE_TABLE + "IL6,1,2\nCD4,1,2,3\n", "line 5: 4 cells"),
        (BASE_TABLE + '"IL6,1,2\nCD4,1,2\n', "line 4: a quote"),
        (BASE_TABLE.replace("30", "low"), "line 3, column 'Sé': 'low' is not a number"),
        ("gene,a,b\nA,<5,1\nB,<5,2\n", "line 2, column 'a': '<5' is not a number"),
        (BASE_TABLE.replace("30", "-Inf"), "gene 'NA', sample 'Sé': the value is '-inf'"),
        (BASE_TABLE.replace("30", "1e50"), "too large"),
        (BASE_TABLE.replace("Sé", "S2"), "more than once: 'S2'"),
        ("gene\ta\tb\nA\t1,234\t5\n", "'1,234' may have a decimal or thousands"),
        ("gene\ta\tb\nA\t1.200\t5\n", "'1.200' may have a decimal or thousands"),
        ("gene;a;b\nA;1,5;2.5\n", "'2.5' has a point"),
        ("TP53\t5\t6\nIL6\t7\t8\n", "no header"),
        ("a,b,c\n1.5,2,3\n4.5,5,6\n", "no column of ids"),
        ("gene,a,,c\nA,1,2,3\nB,4,5,6\n", "has no name"),
        ("sample,A,B\ns1,1,2\n,3,4\n", "line 3: the sample has no id"),
        ("sample,kind\ns1,sick\n", "no column of expression values"),
        ("gene,a,b\nTotal,1,2\n", "only summaries"),
    ],
)
def test_invalid_table_raises_with_path_and_cause(write_file, content, message):
    path = write_file(content)
    with pytest.raises(InputError, match=message) as error:
        read_dataset(path)
    assert str(path) in str(error.value)


def make_ascii_rows():
    """Return 2 MB of rows with two values each."""
    return "".join(f"gene{index:090}\t1\t2\n" for index in range(20_000))


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["uncompressed", "gzip"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_non_ascii_character_after_the_first_megabyte_is_decoded(write_file, encoding, compress):
    content = "gene\ta\tb\n" + make_ascii_rows() + "IL6 (µg)\t3\t4\n"
    dataset = read_dataset(write_file(compress(content.encode(encoding))))
    assert len(get_genes(dataset)) == 20_001
    assert get_genes(dataset)[-1] == "IL6 (µg)"


def compress_to_zip(content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("table.txt", content)
    return stream.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("compress", [bytes, gzip.compress, compress_to_zip], ids=["uncompressed", "gzip", "zip"])
@pytest.mark.parametrize("names", [["5 µg", "Müller", "€"], ["Sé", "β".encode().decode("cp1252"), "37 °C"]])
def test_distant_windows_1252_characters_are_decoded_by_every_reader(write_file, compress, names):
    content = "gene\ta\tb\n" + "".join(f"{make_ascii_rows()}{name}\t3\t4\n" for name in names)
    path = write_file(compress(content.encode("cp1252")))
    assert get_genes(read_dataset(path))[20_000::20_001] == names
    assert read_table(path)["gene"].tolist()[20_000::20_001] == names
    assert read_gene_sets([path])[0].terms[-3:] == names


@pytest.mark.parametrize("padding", ["", "x", "xx"])
def test_utf8_character_at_a_buffer_boundary_is_decoded(write_file, padding):
    genes = [f"{'€' * 100}{index:05}" for index in range(6000)]
    content = f"gene\ta{padding}\tb\n" + "".join(f"{gene}\t1\t2\n" for gene in genes)
    assert get_genes(read_dataset(write_file(content))) == genes


@pytest.mark.parametrize(
    ("header", "last_row", "message"),
    [
        ("gene\tSé\tb\n".encode(), b"IL6 (\xb5g)\t3\t4\n", r"not valid utf-8 text: byte 0xb5 in .*IL6"),
        (b"gene\ta\tb\n", b"IL6 (\x81g)\t3\t4\n", r"byte 0x81 in .*IL6"),
    ],
    ids=["mixed encodings", "undefined in Windows-1252"],
)
def test_undecodable_byte_raises_instead_of_being_replaced(write_file, header, last_row, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_file(header + make_ascii_rows().encode() + last_row))


def test_missing_file_and_empty_directory_raise(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_dataset(tmp_path / "absent.tsv")
    with pytest.raises(InputError, match="is a directory"):
        read_dataset(tmp_path)


def test_missing_value_markers_become_nan(write_file):
    dataset = read_dataset(write_file("gene,a,b,c,d\nA,NA,,#N/A,1\nB,nan, NA ,null,2\n"))
    assert_view_equal(dataset, values=[[np.nan] * 2] * 3 + [[1, 2]])


@pytest.mark.parametrize("header", ["gene\ts1", "\ts1", "s1"])
def test_single_sample_table(write_file, header):
    dataset = read_dataset(write_file(f"{header}\nA\t1\nB\t2\nC\t3\n"), known_genes=["A", "B"])
    assert_view_equal(dataset, sample_ids=["s1"], values=[[1, 2, 3]])


def test_later_chunks_are_parsed_and_validated_like_the_first(write_file, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_SIZE", 1)
    content = "gene;a;b\n" + "".join(f"g{index};{index};1\n" for index in range(40))
    values = get_values(read_dataset(write_file(content + "z;0,5;NA\n")))
    np.testing.assert_array_equal(values[:, -2:], [[39, 0.5], [1, np.nan]])
    with pytest.raises(InputError, match="line 42, column 'b': 'x'"):
        read_dataset(write_file(content + "z;1;x\n"))
    with pytest.raises(InputError, match=r"line 42, column 'a': '1\.200' may have a decimal or thousands"):
        read_dataset(write_file(content + "z;1.200;1\n"))


def test_read_table_does_not_convert_text(write_file):
    table = read_table(write_file("id\tsymbol\n007\tNA\n8\n"))
    assert table.to_dict("list") == {"id": ["007", "8"], "symbol": ["NA", ""]}


def test_reader_imports_no_heavy_library():
    code = "import sys, hostfactor._io.reader; print({'scipy', 'sklearn', 'numba', 'anndata'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

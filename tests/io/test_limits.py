"""Small files that expand to, or declare, more than the limits. Each must be rejected before it is parsed."""

import bz2
import gzip
import io
import lzma
import struct
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hostfactor._data import storage
from hostfactor._errors import InputError
from hostfactor._io import limits
from hostfactor._io.formats import read_table
from hostfactor._io.gene_sets import read_gene_sets
from hostfactor._io.reader import read_dataset
from tests.support.reading import get_values

MEBIBYTE = 2**20
COMPRESSORS = {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lambda content: lzma.compress(content, preset=0)}
READERS = {
    "expression": read_dataset,
    "metadata": read_table,
    "gene sets": lambda path: read_gene_sets([path]),
}
MATRIX_MARKET_BANNER = "%%MatrixMarket matrix coordinate integer general\n"


def compress_repeats(header, block, count, compress=gzip.compress):
    """Compress `header` and `count` copies of `block`. Concatenated streams decompress as one."""
    return compress(header) + compress(block) * count


@pytest.mark.parametrize("reader", READERS)
def test_oversized_line_raises(write_file, reader):
    path = write_file(compress_repeats(b"gene\ta\n", b"A" * MEBIBYTE, 70))
    with pytest.raises(InputError, match="line 2: the line exceeds the limit of 67,108,864 characters"):
        READERS[reader](path)


@pytest.mark.parametrize("separator", ["\t", ",", " "])
@pytest.mark.parametrize("terminator", ["", "\n"])
def test_line_with_too_many_columns_raises(write_file, separator, terminator):
    with pytest.raises(InputError, match="line 1: the line exceeds the limit of 2,000,000 columns"):
        read_dataset(write_file(f"a{separator}" * 2_000_001 + terminator))


def test_oversized_column_name_raises(write_file):
    with pytest.raises(InputError, match="limit of 20,000 characters"):
        read_dataset(write_file(f"gene,{'1' * 100_000}x\nA,1\n"))


@pytest.mark.parametrize(
    "compression", ["gzip", *(pytest.param(name, marks=pytest.mark.slow) for name in ("xz", "bzip2"))]
)
def test_oversized_expansion_raises(write_file, compression):
    rows = (b"A" + b"\t0" * 511 + b"\n") * 1024
    header = "\t".join(["gene", *(f"s{index}" for index in range(511))]) + "\n"
    path = write_file(compress_repeats(header.encode(), rows, 300, COMPRESSORS[compression]))
    with pytest.raises(InputError, match=r"expands to more than the limit of .* decompress it first"):
        read_dataset(path)


@pytest.mark.parametrize("member_name", ["table.csv", "[Content_Types].xml"], ids=["zip", "xlsx"])
def test_oversized_archive_raises(write_file, monkeypatch, member_name):
    pytest.importorskip("python_calamine")
    monkeypatch.setattr(limits, "EXPANDED_BYTES", limits.EXPANDED_BYTES._replace(minimum=MEBIBYTE))
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member_name, "A,1\n" * MEBIBYTE)
    with pytest.raises(InputError, match="expands to more than"):
        read_dataset(write_file(stream.getvalue()))


def test_uncompressed_file_has_no_size_limit(write_file, monkeypatch):
    for name in ("EXPANDED_BYTES", "ARRAY_BYTES", "OBJECT_COUNT"):
        monkeypatch.setattr(limits, name, getattr(limits, name)._replace(minimum=0))
    content = "gene\ta\tb\n" + "".join(f"g{index}\t0\t{index % 7}\n" for index in range(5000))
    for file_content in (content, gzip.compress(content.encode())):
        assert get_values(read_dataset(write_file(file_content))).shape == (2, 5000)


def test_highly_compressed_table_below_the_limit_is_read(write_file):
    header = "\t".join(["gene", *(f"s{index}" for index in range(500))]) + "\n"
    content = header + "".join(f"g{index}" + "\t0" * 500 + "\n" for index in range(2000))
    assert get_values(read_dataset(write_file(gzip.compress(content.encode())))).shape == (500, 2000)


@pytest.mark.parametrize(
    ("content", "name", "reader", "noun"),
    [
        ("gene\ta\n" + "\n" * 2000, "table.txt", "expression", "lines"),
        (",".join(f"c{index}" for index in range(50)) + "\n" + "x,1\n" * 50, "table.txt", "metadata", "cells"),
        ("set\tna" + "\tA" * 2000, "sets.gmt", "gene sets", "words"),
        ("2000 1 1\n# a\n" + "0 " * 2000, "labels.cls", "metadata", "words"),
        ("#1.3\n1\t1\t0\t2000000000\nid\ta\nA\t1\n", "table.gct", "expression", "cells of sample metadata"),
    ],
    ids=["blank lines", "padded rows", "GMT", "CLS", "GCT"],
)
def test_too_many_objects_raise(write_file, monkeypatch, content, name, reader, noun):
    monkeypatch.setattr(limits, "OBJECT_COUNT", limits.SizeLimit(minimum=1000, per_stored_byte=1))
    with pytest.raises(InputError, match=f"exceeds the limit of 1,000 {noun}"):
        READERS[reader](write_file(gzip.compress(content.encode()), name))


@pytest.mark.parametrize("size", ["2000000000", "9" * 5000])
def test_declared_text_sizes_allocate_nothing(write_file, size):
    with pytest.raises(InputError, match="line 2"):
        read_dataset(write_file(f"#1.2\n{size}\t{size}\nName\tDescription\ta\nA\tx\t1\n"))
    with pytest.raises(InputError, match=r"labels\.cls"):
        read_table(write_file(f"{size} 2 1\n# x y\n0 1\n", "labels.cls"))


def test_long_table_with_a_nearly_empty_grid_raises(write_file):
    content = "sample,gene,value\n" + "".join(f"s{index},g{index},1\n" for index in range(20_000))
    with pytest.raises(InputError, match="20,000 features x 20,000 samples would take 1,600,000,000 bytes"):
        read_dataset(write_file(content))


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["uncompressed", "gzip"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MATRIX_MARKET_BANNER + "2 2 2000000000\n1 1 5\n", "declares 2,000,000,000 entries"),
        (MATRIX_MARKET_BANNER + "2000000000 2000000000 1\n1 1 5\n", "but has the names of 2 features"),
        ("%%MatrixMarket matrix array real general\n100000 100000\n1\n", "but has the names of 2 features"),
        (MATRIX_MARKET_BANNER + "2 2 3\n1 1 5\n", "damaged or truncated"),
        (MATRIX_MARKET_BANNER + "2 2 1\n1 9 5\n", "damaged or truncated"),
        (MATRIX_MARKET_BANNER + "2 2 -1\n1 1 5\n", "damaged or truncated"),
    ],
    ids=["entries", "shape", "dense", "truncated", "index", "negative"],
)
def test_invalid_matrix_market_sizes_raise(write_file, content, message, compress):
    write_file("g1\tA\ng2\tB\n", "features.tsv")
    write_file("c1\nc2\n", "barcodes.tsv")
    with pytest.raises(InputError, match=message):
        read_dataset(write_file(compress(content.encode()), "matrix.mtx"))


def test_workbook_with_a_distant_cell_raises(tmp_path):
    pytest.importorskip("python_calamine")
    openpyxl = pytest.importorskip("openpyxl")
    workbook = openpyxl.Workbook()
    workbook.active.append(["gene", "a"])
    workbook.active.append(["A", 1])
    workbook.active["XFD1048576"].number_format = "0.00"
    workbook.save(tmp_path / "formatted.xlsx")
    assert get_values(read_dataset(tmp_path / "formatted.xlsx")).tolist() == [[1]]
    workbook.active["XFD1048576"] = 1
    workbook.save(tmp_path / "distant.xlsx")
    with pytest.raises(InputError, match="A worksheet extends to XFD1048576"):
        read_dataset(tmp_path / "distant.xlsx")


@pytest.mark.parametrize(("address", "extent"), [("B1048576", "CV1048576"), ("XFD9999", "XFD9999")])
def test_workbook_with_a_cell_beyond_its_declared_extent_raises(write_file, address, extent):
    pytest.importorskip("python_calamine")
    original = io.BytesIO()
    pd.DataFrame(np.ones((2, 99))).to_excel(original)
    modified = io.BytesIO()
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(modified, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'r="B2"', f'r="{address}"'.encode()))
    with pytest.raises(InputError, match=f"A worksheet extends to {extent}"):
        read_dataset(write_file(modified.getvalue()))


def make_archive(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def make_ods(repeated_cell):
    """Return a table of one value, followed by a million rows that repeat `repeated_cell` a thousand times."""
    text_cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    content = (
        '<office:document-content><office:body><office:spreadsheet><table:table table:name="data">'
        f"<table:table-row>{text_cell.format('gene')}{text_cell.format('s1')}</table:table-row>"
        f'<table:table-row>{text_cell.format("A")}<table:table-cell office:value-type="float" office:value="7"/>'
        '</table:table-row><table:table-row table:number-rows-repeated="1000000">'
        f'<table:table-cell table:number-columns-repeated="1000" {repeated_cell}/></table:table-row>'
        "</table:table></office:spreadsheet></office:body></office:document-content>"
    )
    mimetype = "application/vnd.oasis.opendocument.spreadsheet"
    return make_archive({"mimetype": mimetype, "META-INF/manifest.xml": "<manifest/>", "content.xml": content})


def test_ods_may_repeat_empty_cells_but_not_values(write_file):
    pytest.importorskip("python_calamine")
    assert get_values(read_dataset(write_file(make_ods("")))).tolist() == [[7]]
    with pytest.raises(InputError, match="A worksheet extends to ALL1000002"):
        read_dataset(write_file(make_ods('office:value-type="float" office:value="1"')))


def test_xlsb_with_a_distant_cell_raises(write_file):
    pytest.importorskip("python_calamine")
    begin_data = b"\x91\x01\x00"
    row_header = b"\x00\x11" + (1_048_575).to_bytes(4, "little") + bytes(13)
    real_cell = b"\x05\x10" + (16_383).to_bytes(4, "little") + bytes(12)
    files = {"[Content_Types].xml": "", "xl/worksheets/sheet1.bin": begin_data + row_header + real_cell}
    with pytest.raises(InputError, match="A worksheet extends to XFD1048576"):
        read_dataset(write_file(make_archive(files)))


def test_parquet_with_too_many_rows_raises(tmp_path):
    pq.write_table(pa.table({"a": pa.nulls(5_000_000, pa.int8())}), tmp_path / "t.parquet")
    with pytest.raises(InputError, match="5,000,000 rows"):
        read_dataset(tmp_path / "t.parquet")


@pytest.fixture(params=["h5ad", "zarr", "h5mu"])
def anndata_store(request, tmp_path):
    """Yield the writable group of an AnnData of 2 x 2, and a function that reads it."""
    anndata = pytest.importorskip("anndata")
    path = tmp_path / f"data.{request.param}"
    if request.param == "zarr":
        root = pytest.importorskip("zarr").open_group(path, mode="w")
    else:
        root = pytest.importorskip("h5py").File(path, "w")
    is_mudata = request.param == "h5mu"
    group = root.require_group("mod/rna") if is_mudata else root
    for parent in {id(root): root, id(group): group}.values():
        anndata.io.write_elem(parent, "obs", pd.DataFrame(index=pd.Index(["s1", "s2"], dtype=object)))
    anndata.io.write_elem(group, "var", pd.DataFrame(index=pd.Index(["A", "B"], dtype=object)))
    anndata.io.write_elem(group, "X", pytest.importorskip("scipy.sparse").csc_matrix(np.eye(2)))

    def read_store():
        if request.param != "zarr":
            root.close()
        return read_dataset(path, view="rna" if is_mudata else None)

    return group, read_store


def declare_array(group, key, shape):
    """Replace an element by an array of which no chunk is stored."""
    del group[key]
    create = getattr(group, "create_array", None) or group.create_dataset
    create(key, shape=shape, dtype="float32", chunks=(100,) * len(shape))


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("X", (400_000, 500_000), "would take 800,000,000,000 bytes"),
        ("X/data", (2_000_000_000,), "would take 8,000,000,0.. bytes"),
        ("X", (1000, 1000), "shape 1000 x 1000, but there are 2 samples"),
        ("obs/_index", (2_000_000_000,), "2,000,000,000 cells in"),
        ("var/_index", (2_000_000_000,), "2,000,000,000 cells in"),
    ],
)
def test_oversized_anndata_element_raises(anndata_store, key, shape, message):
    group, read_store = anndata_store
    declare_array(group, key, shape)
    with pytest.raises(InputError, match=message):
        read_store()


def test_invalid_sparse_shape_raises(anndata_store):
    group, read_store = anndata_store
    group["X"].attrs["shape"] = [2_000_000_000, 2]
    with pytest.raises(InputError, match="shape 2000000000 x 2"):
        read_store()


def test_invalid_sparse_index_raises(anndata_store):
    group, read_store = anndata_store
    group["X/indices"][1] = 2_000_000_000
    with pytest.raises(InputError, match="damaged"):
        read_store()


@pytest.mark.parametrize("key", ["indices", "indptr"])
def test_invalid_index_of_a_sparse_matrix_on_disk_raises(anndata_store, monkeypatch, key):
    monkeypatch.setattr(storage, "MAX_LOADED_BYTES", 0)
    group, read_store = anndata_store
    group["X"].attrs["encoding-type"] = "csr_matrix"
    group["X"][key][1] = 2_000_000_000
    with pytest.raises(InputError, match=r"invalid (indices|row pointers)"):
        read_store().views[0].load_values()


def test_matrix_above_the_minimum_limit_stays_on_disk(anndata_store, monkeypatch):
    monkeypatch.setattr(limits, "ARRAY_BYTES", limits.ARRAY_BYTES._replace(minimum=0))
    monkeypatch.setattr(storage, "MAX_LOADED_BYTES", 0)
    group, read_store = anndata_store
    del group["X"]
    pytest.importorskip("anndata").io.write_elem(group, "X", np.eye(2))
    assert isinstance(get_values(read_store()), storage.DiskArray)


@pytest.mark.parametrize("key", ["data", "indptr", "barcodes"])
def test_oversized_10x_element_raises(tmp_path, key):
    h5py = pytest.importorskip("h5py")
    elements = {"data": [1], "indices": [0], "indptr": [0, 1], "shape": [1, 1], "barcodes": ["c"], "features/id": ["A"]}
    with h5py.File(tmp_path / "t.h5", "w") as file:
        for name, values in elements.items():
            file[f"matrix/{name}"] = values
        declare_array(file["matrix"], key, (2_000_000_000,))
    with pytest.raises(InputError, match="exceeds the limit"):
        read_dataset(tmp_path / "t.h5")


def pack_integers(*integers):
    return struct.pack(f">{len(integers)}i", *integers)


def pack_r_symbol(name):
    return pack_integers(1, 0x40009, len(name)) + name


RDS_HEADER = b"X\n" + pack_integers(3, 0x40300, 0x30500, 5) + b"UTF-8"
R_COMPACT_SEQUENCE = b"".join(
    [
        pack_integers(238, 2) + pack_r_symbol(b"compact_intseq"),
        pack_integers(2) + pack_r_symbol(b"base"),
        pack_integers(2, 13, 1, 13, 254, 14, 3) + struct.pack(">3d", 2e9, 1, 1) + pack_integers(254),
    ]
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RDS_HEADER + R_COMPACT_SEQUENCE, "2,000,000,000 elements in a sequence"),
        (RDS_HEADER + pack_integers(19, 2_000_000_000), "damaged"),
        (compress_repeats(RDS_HEADER + pack_integers(14, 300 * 2**17), bytes(MEBIBYTE), 300), "expands to more than"),
    ],
    ids=["1:n", "list", "zeros"],
)
def test_oversized_r_object_raises(write_file, content, message):
    pytest.importorskip("rdata")
    with pytest.raises(InputError, match=message):
        read_dataset(write_file(content, "t.rds"))


def test_deep_ontology_is_propagated_in_linear_time(write_file):
    depth = 20_000
    terms = "".join(f"[Term]\nid: T:{index}\nis_a: T:{index + 1}\n" for index in range(depth))
    annotations = "".join(f"db\tid\tA\t\tT:{index}" + "\t" * 8 + "taxon:1\t\t\n" for index in range(depth))
    (collection,) = read_gene_sets([write_file(terms, "t.obo"), write_file(annotations, "t.gaf")])
    assert collection.members == [["A"]] * depth

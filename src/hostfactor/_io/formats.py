"""Format detection and dispatch to the reader of each format.

Formats are detected from the content, because a file named counts.xls is often plain text.
"""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from hostfactor._data.sample_ids import strip_compression_suffix
from hostfactor._errors import InputError
from hostfactor._io import binary_formats, r_objects, text_formats, workbooks
from hostfactor._io.column_names import KnownNames
from hostfactor._io.files import InputPath, check_no_layer, find_single_file, is_zarr_store, read_signature
from hostfactor._io.header import read_delimited_grid
from hostfactor._io.layout_parsing import parse_known_layout
from hostfactor._io.long_tables import pivot_by_known_samples
from hostfactor._io.metadata import MetadataTable
from hostfactor._io.olink import SCALE_BY_OLINK_TITLE, parse_olink_table
from hostfactor._io.parsing import Grid, RawTable, make_no_rows_error, parse_grid
from hostfactor._io.qpcr import is_qpcr_header, parse_qpcr_table
from hostfactor._io.text import LineReader


class FileFormat(StrEnum):
    """A supported format. The value is its name in messages."""

    CLS = "CLS"
    DELIMITED = "delimited"
    EXCEL = "Excel"
    GCT = "GCT"
    HDF5 = "HDF5"  # Also a Zarr store.
    MATRIX_MARKET = "Matrix Market"
    PARQUET = "Parquet"
    R = "R"
    RCC = "RCC"
    SERIES_MATRIX = "series matrix"
    SOFT = "SOFT"


class _UnsupportedFormat(NamedTuple):
    """A format that is recognized in order to explain how to convert it."""

    description: str
    remedy: str
    suffixes: tuple[str, ...] = ()
    signatures: tuple[bytes, ...] = ()


_BINARY_SIGNATURES = {
    FileFormat.HDF5: (b"\x89HDF",),
    FileFormat.PARQUET: (b"PAR1\x15",),  # This includes the first byte of the first structure, as PAR1 is also a gene.
    FileFormat.EXCEL: (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"),
    # The binary and the ASCII serialization, of one object and of a workspace.
    FileFormat.R: (
        b"X\n\0\0\0",
        b"A\n2\n",
        b"A\n3\n",
        b"A\r\n2\r",
        b"A\r\n3\r",
        b"RDX2\n",
        b"RDX3\n",
        b"RDA2\n",
        b"RDA3\n",
    ),
}
_TEXT_SIGNATURES = {
    FileFormat.SERIES_MATRIX: ("!Series_", "!Sample_"),
    FileFormat.SOFT: ("^PLATFORM", "^Annotation", "^DATABASE", "^SERIES", "^SAMPLE", "!platform_table_begin"),
    FileFormat.MATRIX_MARKET: ("%%MatrixMarket",),
    FileFormat.RCC: ("<Header>",),
}
_GCT_VERSION_LINES = ("#1.2", "#1.3")

_EXTRACT_REMEDY = "Extract it, and pass the table or the directory."
_COUNT_READS_REMEDY = "Count the reads per gene first, with salmon, STAR or featureCounts."
_QUANTIFY_PROTEINS_REMEDY = "Quantify the proteins first, with MaxQuant or DIA-NN."
_EXPORT_CSV_REMEDY = "Export the table as CSV."
_UNSUPPORTED_FORMATS = (
    _UnsupportedFormat("a tar archive", _EXTRACT_REMEDY, suffixes=(".tar", ".tgz")),
    _UnsupportedFormat(
        "a 7-Zip or RAR archive", _EXTRACT_REMEDY, suffixes=(".7z", ".rar"), signatures=(b"7z\xbc\xaf", b"Rar!")
    ),
    _UnsupportedFormat("a FASTQ file of reads", _COUNT_READS_REMEDY, suffixes=(".fastq", ".fq")),
    _UnsupportedFormat(
        "a file of aligned reads",
        _COUNT_READS_REMEDY,
        suffixes=(".bam", ".sam", ".cram"),
        signatures=(b"BAM\x01", b"@HD\t"),
    ),
    _UnsupportedFormat(
        "an Affymetrix CEL file",
        "Summarize the arrays with oligo's rma(), and save that in R.",
        suffixes=(".cel",),
        signatures=(b"[CEL]",),
    ),
    _UnsupportedFormat(
        "an Illumina IDAT file",
        "Export a probe profile from GenomeStudio, or use limma's read.idat().",
        suffixes=(".idat",),
    ),
    _UnsupportedFormat(
        "a scanner's raw array file",
        "Use limma's read.maimages(), and save the matrix.",
        suffixes=(".gpr",),
        signatures=(b"TYPE\ttext\t",),
    ),
    _UnsupportedFormat(
        "a file of mass spectra",
        _QUANTIFY_PROTEINS_REMEDY,
        suffixes=(".mzml", ".mzxml", ".wiff"),
        signatures=(b"\x01\xa1F\x00i\x00n\x00",),
    ),
    _UnsupportedFormat(
        "a SomaScan ADAT file",
        "Use SomaDataIO's read_adat(), and save as CSV.",
        suffixes=(".adat",),
        signatures=(b"^HEADER", b"!Checksum"),
    ),
    _UnsupportedFormat(
        "a Loom file", "In Python, run anndata.io.read_loom(file).write_h5ad('data.h5ad').", suffixes=(".loom",)
    ),
    _UnsupportedFormat(
        "a Seurat file", "In R, run saveRDS(LayerData(object, 'counts'), 'counts.rds').", suffixes=(".h5seurat",)
    ),
    _UnsupportedFormat("a GCTX file", "Convert it to GCT with cmapPy's gctx2gct.", suffixes=(".gctx",)),
    _UnsupportedFormat(
        "kallisto's HDF5 output", "Pass abundance.tsv, which `kallisto h5dump` writes.", suffixes=("abundance.h5",)
    ),
    _UnsupportedFormat(
        "an R file of the qs or fst package",
        "In R, load it and save it with saveRDS().",
        suffixes=(".qs", ".qs2", ".fst"),
    ),
    _UnsupportedFormat(
        "a Feather file", "Save the table as Parquet.", suffixes=(".feather", ".arrow"), signatures=(b"ARROW1",)
    ),
    _UnsupportedFormat(
        "a NumPy or pickle file",
        "Save it with its names as CSV.",
        suffixes=(".npy", ".pkl", ".pickle"),
        signatures=(b"\x93NUMPY",),
    ),
    _UnsupportedFormat("a MATLAB file", _EXPORT_CSV_REMEDY, signatures=(b"MATLAB ",)),
    _UnsupportedFormat(
        "an SPSS, Stata or SAS file",
        _EXPORT_CSV_REMEDY,
        suffixes=(".sav", ".dta", ".sas7bdat"),
        signatures=(b"$FL2", b"<stata_dta>"),
    ),
    _UnsupportedFormat(
        "a document",
        "Copy the table into a spreadsheet, and save that.",
        suffixes=(".pdf", ".docx"),
        signatures=(b"%PDF",),
    ),
    _UnsupportedFormat(
        "a web page",
        "If a download failed, fetch the file again.",
        signatures=(b"<!DOCTYPE html", b"<!doctype html", b"<html"),
    ),
    _UnsupportedFormat(
        "a Git LFS pointer", "Fetch the file with `git lfs pull`.", signatures=(b"version https://git-lfs",)
    ),
)


def read_metadata_table(path: Path) -> MetadataTable:
    """Read a table of annotations as text, from a file, or from a directory or archive that contains one file."""
    reader = LineReader(find_single_file(path))
    file_format = _detect_format(reader)
    if file_format == FileFormat.CLS:
        return MetadataTable(path, text_formats.read_cls(reader), is_positional=True)
    if file_format == FileFormat.SERIES_MATRIX:
        return MetadataTable(path, text_formats.read_series_metadata(reader))
    grid = _read_grid(file_format, reader, known=None)
    frame = grid.to_frame()
    if frame.empty:
        raise make_no_rows_error(grid)
    has_content = (frame.columns != "") | frame.ne("").any().to_numpy()
    return MetadataTable(path, frame.loc[:, has_content], diagnostics=grid.diagnostics)


def read_table(path: Path) -> pd.DataFrame:
    """Read a small table in any format as stripped text, with "" for blank cells and for missing column names."""
    return read_metadata_table(Path(path)).frame.reset_index(drop=True)


def _detect_format(reader: LineReader) -> FileFormat:
    """Detect the format of the reader's file, without consuming any line. A binary file is not decoded."""
    path = reader.path
    if is_zarr_store(path):
        return FileFormat.HDF5
    signature = read_signature(path)
    file_name = strip_compression_suffix(path.name).lower()
    for unsupported in _UNSUPPORTED_FORMATS:
        if signature.startswith(unsupported.signatures) or file_name.endswith(unsupported.suffixes):
            raise InputError(
                f"{path} is {unsupported.description}, which hostfactor does not read. {unsupported.remedy}"
            )
    for file_format, signatures in _BINARY_SIGNATURES.items():
        if signature.startswith(signatures):
            return file_format

    first_line = next((line.strip().lstrip('"') for _, line in reader.peek_lines() if line.strip()), None)
    if first_line is None:
        raise InputError(f"{path} is empty.")
    if file_name.endswith(".cls"):
        return FileFormat.CLS
    if first_line.rstrip('"') in _GCT_VERSION_LINES:
        return FileFormat.GCT
    for file_format, prefixes in _TEXT_SIGNATURES.items():
        if first_line.startswith(prefixes):
            return file_format
    return FileFormat.DELIMITED


def read_expression_file(path: InputPath, known: KnownNames, layer: str | None, max_loaded_bytes: int = 0) -> RawTable:
    """Read the expression values of one file in any format. An AnnData above `max_loaded_bytes` stays on disk."""
    reader = LineReader(path)
    file_format = _detect_format(reader)
    content: RawTable | Grid
    match file_format:
        case FileFormat.HDF5:
            return binary_formats.read_store(path, layer, max_loaded_bytes)
        case FileFormat.MATRIX_MARKET:
            return binary_formats.read_10x_matrix_market(path, layer)
        case FileFormat.R:
            content = r_objects.read_r_expression(path, layer)
            layer = None  # It has selected the object, and so does not apply to the object's columns.
        case FileFormat.GCT:
            content = text_formats.read_gct(reader)
        case FileFormat.SERIES_MATRIX:
            content = text_formats.read_series_matrix(reader)
        case FileFormat.CLS:
            raise InputError(f"{path} is a CLS file, with labels and no expression values. Pass it as --samples.")
        case FileFormat.SOFT:
            raise InputError(
                f"{path} is a GEO SOFT record, not a table of expression values. Use the series matrix or the "
                "series' supplementary files, and pass a platform table as --platform."
            )
        case _:
            content = _read_grid(file_format, reader, known)
    if isinstance(content, RawTable):
        check_no_layer(path, layer)
        return content
    if content.header and content.header[0] in SCALE_BY_OLINK_TITLE:
        check_no_layer(path, layer)
        return parse_olink_table(content, known)
    if table := parse_known_layout(content, known, layer):
        return table
    if is_qpcr_header(content.header):
        return parse_qpcr_table(content, known, layer)
    return replace(pivot_by_known_samples(parse_grid(content, known), known), pending_layer=layer)


def _read_grid(file_format: FileFormat, reader: LineReader, known: KnownNames | None) -> Grid:
    """Read a format that is a plain table. `known` is None unless the table contains expression values."""
    match file_format:
        case FileFormat.EXCEL:
            return workbooks.read_excel_grid(reader.path, known)
        case FileFormat.PARQUET:
            return binary_formats.read_parquet_grid(reader.path)
        case FileFormat.R:
            return r_objects.read_r_metadata_grid(reader.path)
        case FileFormat.SOFT:
            return text_formats.read_soft_platform_grid(reader)
        case FileFormat.RCC:
            return text_formats.read_rcc_grid(reader)
        case FileFormat.DELIMITED:
            return read_delimited_grid(reader, known)
    raise InputError(f"{reader.path} is an expression file ({file_format}), but a table of annotations is expected.")

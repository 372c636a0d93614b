"""Readers for the text formats that wrap a table in metadata: GCT, CLS, GEO's series matrix and SOFT, and RCC."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import islice

import pandas as pd

from hostfactor._data.sample_ids import derive_sample_name
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.column_names import KnownNames
from hostfactor._io.files import InputPath
from hostfactor._io.header import read_delimited_grid
from hostfactor._io.limits import check_object_count
from hostfactor._io.parsing import ColumnRoles, RawTable, parse_grid
from hostfactor._io.text import MAX_QUOTED_LENGTH, LineReader, TextGrid, normalize_rows, split_header, strip_cells

# The Connectivity Map writes these for a missing field of a GCT file.
_GCT_MISSING_FIELDS = ("-666", "-666.0")
# The !Sample_ fields of a series matrix that become metadata columns, in addition to the characteristics.
_GEO_SAMPLE_FIELDS = ("geo_accession", "title", "source_name_ch1", "source_name_ch2", "description", "platform_id")
_SIZE_PATTERN = re.compile(r"\d{1,18}")

type GeoFields = list[tuple[str, list[str]]]  # The key and the cells of each line above the table.


def read_gct(reader: LineReader) -> RawTable:
    """Read GenePattern's GCT 1.2 or 1.3: a version line, a line of dimensions, and a table with genes in rows."""
    path = reader.path
    rows = ((line_number, row) for line_number, row in normalize_rows(path, reader, "\t") if row.strip())
    next(rows, None)  # The version.
    _, dimension_row = next(rows, (0, ""))
    _, header_row = next(rows, (0, ""))
    tokens = dimension_row.split()
    if len(tokens) not in (2, 4) or not all(map(_SIZE_PATTERN.fullmatch, tokens)):
        raise InputError(
            f"{path}, line 2: expected the numbers of genes and samples of a GCT file, but got "
            f"{dimension_row[:MAX_QUOTED_LENGTH]!r}."
        )
    dimensions = [int(token) for token in tokens]
    if len(dimensions) == 2:  # Version 1.2 has one column of gene annotations, and no rows of sample metadata.
        dimensions += [1, 0]
    n_genes, n_samples, n_gene_fields, n_sample_fields = dimensions

    grid = TextGrid(reader, split_header(header_row))
    text_count = 1 + n_gene_fields
    check_object_count(path, n_sample_fields * len(grid.header), "cells of sample metadata according to line 2")
    field_rows = [grid.split_row(line_number, row) for line_number, row in islice(rows, n_sample_fields)]
    table = parse_grid(grid, KnownNames(), ColumnRoles.from_leading_text(text_count, len(grid.header)))
    if table.values.shape != (n_genes, n_samples):
        raise InputError(
            f"{path}, line 2: {n_genes:,} genes and {n_samples:,} samples are declared, but the table has "
            f"{table.values.shape[0]:,} and {table.values.shape[1]:,}. The file may be truncated."
        )
    table = replace(table, genes_in="rows", id_column=0)
    if not field_rows:
        return table
    metadata = pd.DataFrame({cells[0].strip(): cells[text_count:] for cells in field_rows}, dtype=object)
    return replace(table, sample_metadata=metadata.mask(metadata.isin(_GCT_MISSING_FIELDS), ""))


def read_cls(reader: LineReader) -> pd.DataFrame:
    """Read GenePattern's CLS, which has one label per sample and no sample ids.

    Classes are returned in the column `label`. A #numeric file gives one named column per profile.
    """
    path = reader.path
    lines = [line.strip() for _, line in reader.read_lines()]
    if lines and lines[0].lower() == "#numeric":
        return _parse_numeric_cls(path, lines[1:])
    sizes = lines[0].split() if lines else []
    if (
        len(lines) < 3
        or len(sizes) != 3
        or not all(map(_SIZE_PATTERN.fullmatch, sizes))
        or not lines[1].startswith("#")
    ):
        content = format_items((line[:30] for line in lines), 3) or "no text"
        raise InputError(
            f"{path}: a CLS file has a line of sizes such as '35 2 1', a line of classes such as '# ALL AML' and a "
            f"line of labels. This one has {content}."
        )
    classes = lines[1].removeprefix("#").split()
    labels = " ".join(lines[2:]).split()
    if len(labels) != int(sizes[0]) or len(classes) != int(sizes[1]):
        raise InputError(
            f"{path}, line 1: {sizes[0]} samples and {sizes[1]} classes are declared, but the file has "
            f"{len(labels)} and {len(classes)}."
        )
    class_by_label = _map_cls_labels(path, classes, list(dict.fromkeys(labels)))
    return pd.DataFrame({"label": [class_by_label[label] for label in labels]}, dtype=object)


def _map_cls_labels(path: InputPath, classes: list[str], labels: list[str]) -> dict[str, str]:
    """Map the unique labels to classes. They are class names, indices from 0, or symbols in order of occurrence."""
    if set(labels) <= set(classes):
        return {label: label for label in labels}
    class_by_index = {str(index): name for index, name in enumerate(classes)}
    if set(labels) <= class_by_index.keys():
        if labels != list(class_by_index)[: len(labels)]:
            raise InputError(
                f"{path}, line 3: the labels first occur in the order {format_items(labels)}. GSEA assigns the classes "
                f"{format_items(classes)} to the labels in that order, and GenePattern by their numbers. Write the "
                "class names as the labels."
            )
        return class_by_index
    if len(labels) != len(classes):
        raise InputError(
            f"{path}, line 3: the labels {format_items(labels)} do not match the classes {format_items(classes)}."
        )
    return dict(zip(labels, classes, strict=True))


def _parse_numeric_cls(path: InputPath, lines: list[str]) -> pd.DataFrame:
    name_lines = lines[::2]
    profiles = [line.split() for line in lines[1::2]]
    is_rectangular = len(name_lines) == len(profiles) and len(set(map(len, profiles))) == 1
    if not is_rectangular or not all(line.startswith("#") for line in name_lines):
        raise InputError(f"{path}: after '#numeric', each '#name' line needs a line with one number per sample.")
    names = [line.removeprefix("#").strip() for line in name_lines]
    return pd.DataFrame(dict(zip(names, profiles, strict=True)), dtype=object)


def read_series_matrix(reader: LineReader) -> RawTable:
    """Read the expression values and the sample metadata of a GEO series matrix."""
    path = reader.path
    fields = _read_geo_fields(reader)
    grid = _read_geo_grid(reader, has_quoting=True)
    if not any(line.strip() for _, line in reader.peek_lines()):
        urls = [url for key, cells in fields if key == "!Series_supplementary_file" for url in cells]
        url_list = f" ({format_items(urls)})" if urls else ""
        raise InputError(
            f"{path} contains no expression values, as is common for RNA-seq in GEO. Download the counts from the "
            f"series' supplementary files{url_list}, and pass this file as --samples."
        )
    table = parse_grid(grid, KnownNames(), ColumnRoles.from_leading_text(1, len(grid.header)))
    metadata = _build_geo_metadata(path, fields)
    if metadata["geo_accession"].tolist() != table.column_names:
        raise InputError(
            f"{path}: the table's columns ({format_items(table.column_names)}) differ from !Sample_geo_accession."
        )
    return replace(table, genes_in="rows", id_column=0, sample_metadata=metadata)


def read_series_metadata(reader: LineReader) -> pd.DataFrame:
    """Read only the sample metadata of a GEO series matrix."""
    return _build_geo_metadata(reader.path, _read_geo_fields(reader))


def read_soft_platform_grid(reader: LineReader) -> TextGrid:
    """Return the platform table of a GEO SOFT record."""
    if not any(line.lower().startswith("!platform_table_begin") for _, line in reader):
        raise InputError(
            f"{reader.path} is a GEO record with no platform table: it has no line '!platform_table_begin'."
        )
    return _read_geo_grid(reader, has_quoting=False)  # In SOFT, a quotation mark is part of its cell.


def _read_geo_fields(reader: LineReader) -> GeoFields:
    fields: GeoFields = []
    cell_count = 0
    for _, row in normalize_rows(reader.path, reader, "\t"):
        key, *cells = strip_cells(row.split("\t"))
        if key == "!series_matrix_table_begin":
            return fields
        cell_count += len(cells)
        check_object_count(reader.path, cell_count, "cells of sample metadata")
        fields.append((key, cells))
    raise InputError(f"{reader.path} ends before the line '!series_matrix_table_begin'. The file may be truncated.")


def _read_geo_grid(reader: LineReader, *, has_quoting: bool) -> TextGrid:
    reader.set_end_marker("_table_end")
    grid = TextGrid(reader, header=[], has_quoting=has_quoting)
    _, header_row = next(grid.iter_rows(reader), (0, ""))
    return replace(grid, header=split_header(header_row))


def _build_geo_metadata(path: InputPath, fields: GeoFields) -> pd.DataFrame:
    """Build one row per sample, with its names and one column per tag of the "tag: value" characteristics."""
    accessions = [cell for cell in dict(fields).get("!Sample_geo_accession", []) if cell]
    if not accessions:
        raise InputError(f"{path} has no line '!Sample_geo_accession' with the sample ids.")
    columns: dict[str, list[str]] = defaultdict(lambda: [""] * len(accessions))
    for key, cells in fields:
        field_name = key.removeprefix("!Sample_")
        if field_name not in _GEO_SAMPLE_FIELDS and not field_name.startswith("characteristics_"):
            continue
        # If a sample lacks a tag, its later tags move up a line, so each cell is parsed separately.
        for sample_index, cell in enumerate(cells[: len(accessions)]):
            column_name, value = _parse_geo_cell(field_name, cell)
            if value:
                column = columns[column_name]
                check_object_count(path, len(columns) * len(accessions), "cells of sample metadata")
                column[sample_index] = f"{column[sample_index]}; {value}" if column[sample_index] else value
    return pd.DataFrame(columns, dtype=object)


def _parse_geo_cell(field_name: str, cell: str) -> tuple[str, str]:
    """Return the metadata column and the value of one cell of a !Sample_ line."""
    if not field_name.startswith("characteristics_") or ":" not in cell:
        return field_name, cell
    tag, value = strip_cells(cell.split(":", 1))
    if field_name.endswith("ch2"):
        return f"{tag} (ch2)", value
    if tag in _GEO_SAMPLE_FIELDS:
        return f"{tag} (characteristic)", value
    return tag, value


def read_rcc_grid(reader: LineReader) -> TextGrid:
    """Return the counts of a NanoString RCC file, with the sample id as the name of their column.

    The file describes one sample, in sections between tags. Its column of probe classes matches a known layout.
    """
    sample_id = ""
    section = ""
    for _, line in reader:
        key, _, value = line.strip().partition(",")
        if key.startswith("<"):
            section = key
        if section == "<Sample_Attributes>" and key == "ID":
            sample_id = value.strip(", ")
        if section == "<Code_Summary>":
            reader.set_end_marker("</Code_Summary>")
            grid = read_delimited_grid(reader)
            sample_id = sample_id or derive_sample_name(reader.path)
            return replace(grid, header=[sample_id if name == "Count" else name for name in grid.header])
    raise InputError(
        f"{reader.path} starts like a NanoString RCC file, but has no <Code_Summary>. It may be truncated."
    )

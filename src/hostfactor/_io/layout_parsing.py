"""Parsing of a table by the layout that matches its header."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._data.gene_ids import match_genes
from hostfactor._data.sample_ids import derive_sample_name
from hostfactor._diagnostics import make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.column_names import KnownNames
from hostfactor._io.column_patterns import HeaderMatcher
from hostfactor._io.files import InputPath, select_layer
from hostfactor._io.layouts import LAYOUTS, Layout
from hostfactor._io.long_tables import pivot_long_table
from hostfactor._io.parsing import ColumnRoles, FormatScale, Grid, RawTable, parse_grid
from hostfactor._io.quantity_grid import make_quantity_choice_error


class _SampleColumns(NamedTuple):
    """The header indices of the columns from which one sample's values are computed."""

    name: str  # Blank if the file has one sample.
    summed: list[int]
    complement: int | None = None  # If it is given, the value is the sum's fraction of the sum plus this column.


class _Quantity(NamedTuple):
    """One of the matrices that a table contains."""

    name: str
    scale: FormatScale | None
    samples: list[_SampleColumns]
    is_default: bool  # Whether it may be read without being requested.


def parse_known_layout(grid: Grid, known: KnownNames, layer: str | None) -> RawTable | None:
    """Parse `grid` by the first layout that matches its header, or return None if there is none."""
    matcher = HeaderMatcher(grid.header)
    for layout in LAYOUTS:
        if not _has_required_columns(matcher, layout):
            continue
        quantities = _list_quantities(grid.path, layout, matcher)
        if quantities or not (layout.quantities or layout.fraction):
            return _parse_layout(grid, layout, matcher, quantities, known, layer)
        if layout.is_identified_without_quantity:
            raise InputError(
                f"{grid.path} is {layout.name}, but has none of the columns {format_items(layout.quantities)}. Export "
                "it with one of them, or reduce it to three columns named 'sample', 'feature' and 'value'."
            )
    return None


def _has_required_columns(matcher: HeaderMatcher, layout: Layout) -> bool:
    if len(matcher.header) > layout.max_columns or not all(map(matcher.find_columns, layout.required_columns)):
        return False
    sample_sets = [set(matcher.find_columns(pattern).values()) for pattern in layout.paired_columns]
    return not sample_sets or bool(set.intersection(*sample_sets))


def _parse_layout(
    grid: Grid,
    layout: Layout,
    matcher: HeaderMatcher,
    quantities: list[_Quantity],
    known: KnownNames,
    layer: str | None,
) -> RawTable:
    patterns = [layout.id_column, layout.sample_column, layout.channel_column, layout.view_column]
    text_indices = list(matcher.find_columns("|".join([*patterns, layout.annotation_columns, *layout.row_filters])))
    has_views = matcher.find_first_column(layout.view_column) is not None
    if quantities:
        is_layer_quantity = not has_views and not layout.has_nested_ranks
        quantity = _select_quantity(grid, quantities, known, layer if is_layer_quantity else None)
        table = _parse_quantity(grid, layout, quantity, known, text_indices)
        message = f"{grid.path} is {layout.name}, of which {quantity.name!r} was read."
        if other_names := [other.name for other in quantities if other.name != quantity.name]:
            message += f" --layer selects another: {format_items(other_names)}."
        diagnostic = make_info("layout_detected", message, layout=layout.name, quantity=quantity.name)
    else:
        text_names = {grid.header[index] for index in text_indices}
        table = parse_grid(grid, replace(known, metadata_columns=text_names.union(known.metadata_columns)))
        table = replace(table, scale=layout.scale)
        diagnostic = make_info("layout_detected", f"{grid.path} is {layout.name}.", layout=layout.name)

    text_matcher = HeaderMatcher(list(table.text_columns.columns))
    table = replace(
        table.add_diagnostic(diagnostic),
        genes_in="rows",
        id_column=text_matcher.find_first_column(layout.id_column),
        omits_undetected=layout.omits_undetected,
        pending_layer=layer if layout.has_nested_ranks or not quantities else None,
    )
    table = _apply_row_filters(table, layout, text_matcher)
    if has_views:
        view_names = table.text_columns.iloc[:, text_matcher.find_first_column(layout.view_column)]
        table = _select_view(table, view_names, layer)
    if layout.sample_column:
        sample_column = next(iter(text_matcher.find_columns(layout.sample_column)))
        if (channel_column := text_matcher.find_first_column(layout.channel_column)) is not None:
            table = _append_channels(table, sample_column, channel_column)
        table = pivot_long_table(table, list(text_matcher.find_columns(layout.id_column)), sample_column)
    if (set_column := text_matcher.find_first_column(layout.probe_set_column)) is not None:
        table = _split_probe_sets(table, table.text_columns.iloc[:, set_column])
    return _fill_undetected(table, known) if layout.omits_undetected else table


def _list_quantities(path: InputPath, layout: Layout, matcher: HeaderMatcher) -> list[_Quantity]:
    """List the layout's quantities that the header has, in order of precedence."""
    header = matcher.header
    if layout.part_suffix:
        matcher = HeaderMatcher([re.sub(layout.part_suffix, "", name) for name in header])
    scale_by_pattern = {**layout.quantities, **layout.other_quantities}
    matches = {pattern: matcher.find_columns(pattern) for pattern in [layout.ignored_columns, *scale_by_pattern]}
    # A column belongs to the most specific pattern: "S1 Unique Intensity" is not the intensity of "S1 Unique".
    best_matches: dict[int, tuple[str, str]] = {}
    for pattern, sample_by_column in matches.items():
        for index, sample in sample_by_column.items():
            if index not in best_matches or len(sample) < len(best_matches[index][1]):
                best_matches[index] = (pattern, sample)

    quantities = []
    if layout.fraction:
        numerator, complement = (matcher.find_columns(pattern) for pattern in layout.fraction)
        quantities.append(_Quantity("beta", "fractions", _pair_columns(path, numerator, complement), is_default=True))
    for pattern, scale in scale_by_pattern.items():
        samples = {index: best_matches[index][1] for index in matches[pattern] if best_matches[index][0] == pattern}
        non_totals = {index: name for index, name in samples.items() if not re.fullmatch(layout.total_pattern, name)}
        if samples:
            if layout.part_suffix and not layout.total_pattern:
                _check_part_suffixes(path, set(samples.values()))
            columns = _group_parts(dict(sorted((non_totals or samples).items())), header, matcher.header)
            name = pattern.partition("|")[0].removesuffix("{}").rpartition("{}")[2].strip()
            quantities.append(_Quantity(name, scale, columns, is_default=pattern in layout.quantities))
    return quantities


def _check_part_suffixes(path: InputPath, sample_names: set[str]) -> None:
    """Raise if "Intensity___1" and "Intensity S1___1" seem to have been renamed, so that they look like samples."""
    if "1" in sample_names and (parts := [name for name in sample_names if re.search(r"[\W_]1$", name)]):
        raise InputError(
            f"{path}: the apparent samples '1' and {min(parts)!r} may be MaxQuant's columns that end in ___1. Restore "
            "the original column names or, if they are samples, rename the sample '1'."
        )


def _pair_columns(path: InputPath, numerators: dict[int, str], complements: dict[int, str]) -> list[_SampleColumns]:
    complement_by_sample = {sample: index for index, sample in complements.items()}
    if unpaired := complement_by_sample.keys() ^ set(numerators.values()):
        raise InputError(f"{path}: the samples {format_items(sorted(unpaired))} have only one of their two signals.")
    return [_SampleColumns(name, [index], complement_by_sample[name]) for index, name in sorted(numerators.items())]


def _group_parts(sample_by_column: dict[int, str], header: list[str], whole_names: list[str]) -> list[_SampleColumns]:
    """Give each sample its own column or, if it has only the parts of one, all of those.

    `whole_names` is the header without the suffixes of parts.
    """
    samples = []
    parts_by_sample: dict[str, list[int]] = {}
    for index, name in sample_by_column.items():
        if header[index] == whole_names[index]:
            samples.append(_SampleColumns(name, [index]))
        else:
            parts_by_sample.setdefault(name, []).append(index)
    complete_names = {sample.name for sample in samples}
    return samples + [_SampleColumns(*item) for item in parts_by_sample.items() if item[0] not in complete_names]


def _select_quantity(grid: Grid, quantities: list[_Quantity], known: KnownNames, layer: str | None) -> _Quantity:
    """Select the requested quantity, or else those whose column names the sample metadata list, or else the default."""
    header = grid.header
    sample_ids = set(known.sample_ids)
    names = [quantity.name for quantity in quantities]
    if layer is not None:
        quantities = [quantities[names.index(select_layer(grid.path, names, layer))]]
    listed = [
        quantity
        for quantity in quantities
        if any(header[sample.summed[0]] in sample_ids and sample.complement is None for sample in quantity.samples)
    ]
    if listed:
        samples = [sample._replace(name=header[sample.summed[0]]) for quantity in listed for sample in quantity.samples]
        return listed[0]._replace(name=", ".join(quantity.name for quantity in listed), samples=samples)
    if layer is None and not quantities[0].is_default:
        raise make_quantity_choice_error(grid.path, names)
    return quantities[0]


def _parse_quantity(
    grid: Grid, layout: Layout, quantity: _Quantity, known: KnownNames, text_indices: list[int]
) -> RawTable:
    """Parse the columns of one quantity, and name them by their samples."""
    columns = {index for sample in quantity.samples for index in (*sample.summed, sample.complement)}
    value_indices = sorted(index for index in columns if index is not None)
    text_indices = sorted({*text_indices, *known.find_id_and_metadata_columns(grid.header)} - columns)
    if not text_indices:
        raise InputError(f"{grid.path} is {layout.name}, but has no column of ids.")
    table = parse_grid(grid, known, ColumnRoles(np.array(text_indices), np.array(value_indices)))
    values = table.values
    if [sample.summed for sample in quantity.samples] != [[index] for index in value_indices]:
        values = _combine_columns(values, value_indices, quantity.samples)
    sample_ids = [sample.name or derive_sample_name(grid.path) for sample in quantity.samples]
    return replace(table, values=values, column_names=sample_ids, scale=quantity.scale, text_rows={})


def _combine_columns(values: FloatArray, header_indices: list[int], samples: Sequence[_SampleColumns]) -> FloatArray:
    """Compute each sample's column from `values`, whose columns are those at `header_indices` of the header."""
    combined = np.empty((len(values), len(samples)), np.float32)
    for index, sample in enumerate(samples):
        parts = values[:, np.searchsorted(header_indices, sample.summed)]
        total = np.where(np.isnan(parts).all(axis=1), np.nan, np.nansum(parts, axis=1))
        if sample.complement is not None:
            # Background subtraction can make a signal negative. A probe without any signal is missing.
            signal = np.maximum(total, 0)
            complement = np.maximum(values[:, np.searchsorted(header_indices, sample.complement)], 0)
            with np.errstate(invalid="ignore"):
                total = signal / (signal + complement)
        combined[:, index] = total
    return combined


def _apply_row_filters(table: RawTable, layout: Layout, text_matcher: HeaderMatcher) -> RawTable:
    is_excluded = np.zeros(len(table.text_columns), dtype=bool)
    for pattern, row_filter in layout.row_filters.items():
        for index in text_matcher.find_columns(pattern):
            is_excluded |= row_filter(table.text_columns.iloc[:, index]).to_numpy()
    count = is_excluded.sum()
    if count == 0:
        return table
    message = f"{table.path}: {count:,} rows of controls, decoys, contaminants or low-confidence hits were excluded."
    return table.filter_rows(~is_excluded).add_diagnostic(make_info("control_rows_excluded", message, count=count))


def _fill_undetected(table: RawTable, known: KnownNames) -> RawTable:
    """Write 0 for the features that a tool omits because it did not detect them. `table.values` is modified.

    A feature that no sample of the file has is omitted altogether. If a model has it, it is appended, so that a
    sample's values do not depend on the other samples. A file with few of the model's features is left to be rejected.
    """
    table.values[np.isnan(table.values)] = 0
    text = table.text_columns
    id_column = table.id_column or 0
    model_genes = list(dict.fromkeys(known.genes))
    is_absent = match_genes(model_genes, text.iloc[:, id_column].unique().tolist()) < 0
    if not 0 < is_absent.sum() < len(model_genes) / 2:
        return table
    absent_rows = pd.DataFrame("", index=range(is_absent.sum()), columns=text.columns, dtype=object)
    absent_rows.isetitem(id_column, np.array(model_genes, dtype=object)[is_absent])
    message = (
        f"{table.path}: features of the model that it does not list are read as not detected: "
        f"{format_items(absent_rows.iloc[:, id_column])}."
    )
    values = np.pad(table.values, ((0, len(absent_rows)), (0, 0)))
    table = replace(table, values=values, text_columns=pd.concat([text, absent_rows]))
    return table.add_diagnostic(make_info("absent_features_undetected", message, count=len(absent_rows)))


def _select_view(table: RawTable, view_names: pd.Series, layer: str | None) -> RawTable:
    """Return the rows of a long table that belong to the view `layer`, or to its only view."""
    unique_names = view_names.unique().tolist()
    if not unique_names:
        return table
    if layer is None and len(unique_names) > 1:
        raise InputError(
            f"{table.path} has several views. Choose one of {format_items(unique_names, 20)} with --layer."
        )
    selected_view = select_layer(table.path, unique_names, layer)
    return table.filter_rows((view_names == selected_view).to_numpy())


def _append_channels(table: RawTable, sample_column: int, channel_column: int) -> RawTable:
    """Make each channel of a multiplexed run a sample, RUN_CHANNEL. A precursor without a label is in no channel."""
    has_channel = ~table.text_columns.iloc[:, channel_column].isin(["", "NA"]).to_numpy()
    if not has_channel.any():
        return table
    table = table.filter_rows(has_channel)
    text = table.text_columns.copy()
    text.isetitem(sample_column, text.iloc[:, sample_column] + "_" + text.iloc[:, channel_column])
    message = f"{table.path}: each channel of a run is a sample, such as {text.iloc[0, sample_column]!r}."
    return replace(table, text_columns=text).add_diagnostic(make_info("channels_split", message))


def _split_probe_sets(table: RawTable, probe_classes: pd.Series) -> RawTable:
    """Split each lane of a NanoString PlexSet into its samples, LANE_S1 to LANE_S8, by classes such as Endogenous1s."""
    set_numbers = probe_classes.str.extract(r"(\d)s$", expand=False).fillna("").to_numpy()
    unique_numbers = sorted(set(set_numbers) - {""})
    if not unique_numbers:
        return table
    genes = table.text_columns.iloc[:, table.id_column or 0].to_numpy()
    first_set = table.filter_rows(set_numbers == unique_numbers[0])
    expected_genes = genes[set_numbers == unique_numbers[0]]
    blocks = []
    for number in unique_numbers:
        rows = np.flatnonzero(set_numbers == number)
        if sorted(genes[rows]) != sorted(expected_genes):
            raise InputError(
                f"{table.path} is a PlexSet file whose sets {unique_numbers[0]} and {number} have different probes. "
                "The file may be truncated."
            )
        sorted_rows = rows[np.argsort(genes[rows], kind="stable")]
        blocks.append(table.values[sorted_rows[np.argsort(np.argsort(expected_genes, kind="stable"))]])
    suffixes = [f"_S{number}" for number in unique_numbers]
    message = (
        f"{table.path} is a PlexSet file, in which each lane has {len(suffixes)} samples, named LANE_S1 and so on."
    )
    return replace(
        first_set.add_diagnostic(make_info("probe_sets_split", message, count=len(suffixes))),
        values=np.stack(blocks, axis=2).reshape(len(expected_genes), -1),
        column_names=[name + suffix for name in table.column_names for suffix in suffixes],
        sample_suffixes=suffixes,
        text_rows={name: [cell for cell in cells for _ in suffixes] for name, cells in table.text_rows.items()},
    )

"""The pass over one view of new samples, which standardizes each sample and then tests the file for a shift.

In a model of several cohorts, each sample is first assigned to the training cohort under which it is most likely.
`scale_selection` makes the decisions for a sample, and `shift_detection` tests the file.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    get_namespace,
    is_device_array,
    take_along,
    to_device,
    to_host,
)
from hostfactor._data.values import (
    DenseOrSparse,
    compute_column_extrema,
    compute_range,
    get_stored_values,
    iter_row_batches,
    to_dense,
)
from hostfactor._data.view import MAX_ABS_VALUE, View, validate_finite
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._formatting import format_items
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.matching import MatchedView, match_view
from hostfactor._model.scale_selection import BatchScreening, CandidateTransform, SampleStandardizer
from hostfactor._model.shift_detection import ResidualStatistics, ShiftDetector
from hostfactor._preprocessing.standardization import LazyRows
from hostfactor._preprocessing.view_transform import ViewTransform
from hostfactor._settings import get_view_value

# A view after the first is held in memory for scoring only if its standardized values fit in this many bytes.
MAX_STANDARDIZED_BYTES = 2**27

# Maps a batch of standardized values, and its rows of any further arrays, to arrays that have one row per sample.
type BatchFunction = Callable[..., Sequence[np.ndarray]]


class Screening(NamedTuple):
    """The result of comparing new samples with the training data."""

    is_outlier: BoolArray
    shift_description: str  # Empty if the samples are not shifted.
    diagnostics: list[Diagnostic]

    @classmethod
    def make_empty(cls, n_samples: int) -> Screening:
        """Create the result for samples that are not screened."""
        return cls(np.zeros(n_samples, bool), "", [])


class _Partition(NamedTuple):
    """The samples that are read on the platform of one training cohort."""

    cohort: str  # Empty for a model without cohorts.
    rows: IndexArray
    matched: MatchedView  # Of all samples.
    standardizer: SampleStandardizer


class _Decision(NamedTuple):
    """How the samples at `rows` were read."""

    rows: IndexArray
    cohort: str
    candidate: CandidateTransform
    is_converted: bool
    has_other_scale: bool

    @property
    def has_unusable_scale(self) -> bool:
        if not self.candidate.transform.is_abundance:
            return self.has_other_scale
        return self.is_converted and bool(self.cohort)


def map_standardized_batches(
    model: FittedModel,
    matched: MatchedView,
    scale: str | Mapping[str, str] | None,
    function: BatchFunction,
    row_arrays: Sequence[np.ndarray],
) -> tuple[list[np.ndarray], Screening]:
    """Standardize and screen a view in batches, so that it is never in memory, and apply `function` to each batch.

    `scale` declares the scale of the values. If it is None, they have the model's scale, and are not screened. The
    samples that lack the view are NaN. Returns the results of `function` for all samples, and the screening.
    """
    if scale is None or not _can_be_shifted(matched):
        return map_unscreened_batches(matched, function, row_arrays), Screening.make_empty(matched.view.n_samples)
    is_present = matched.view.present_mask
    is_outlier = np.zeros(len(is_present), bool)

    # The tested genes do not depend on the columns of the file, so that an absent gene equals a missing value.
    name = matched.transform.name
    is_measured = matched.transform.measured_mask | bool(model.cohorts)
    detector = ShiftDetector(model, model.view_names.index(name), is_measured)
    partitions = _partition_samples(model, detector, matched, get_view_value("scale", scale, name))

    outputs = []
    batch_statistics = []
    screened_rows = []
    decisions = []
    for partition in partitions:
        reader = _BatchReader.from_view(partition.matched, partition.standardizer)
        view = partition.matched.view.take_rows(partition.rows)
        arrays = row_arrays if len(partitions) == 1 else [array[partition.rows] for array in row_arrays]
        results = _run_pass(view, reader, function, arrays)
        outputs += [output for output, _ in results]
        batches = [batch for _, batch in results if batch is not None]
        batch_statistics += [batch.statistics for batch in batches]
        screened_rows.append(partition.rows[is_present[partition.rows]])
        decisions += _list_decisions(partition, screened_rows[-1], batches)

    statistics = ResidualStatistics.from_batches(batch_statistics)
    is_outlier[np.concatenate(screened_rows)] = statistics.is_outlier
    description = _describe_shift(detector, statistics, decisions, matched.view)
    diagnostics = [] if description else _diagnose_decisions(decisions, matched.view)
    arrays = _concatenate_outputs(outputs)
    if len(partitions) > 1:
        order = np.argsort(np.concatenate([partition.rows for partition in partitions]))
        arrays = [array[order] for array in arrays]
    return arrays, Screening(is_outlier, description, diagnostics)


def _can_be_shifted(matched: MatchedView) -> bool:
    return bool(matched.view.present_mask.any()) and matched.transform.is_platform_dependent


def map_unscreened_batches(
    matched: MatchedView, function: BatchFunction, row_arrays: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Apply `function` to each batch of a view that is standardized with its transform alone."""
    results = _run_pass(matched.view, _BatchReader.from_view(matched, None), function, row_arrays)
    return _concatenate_outputs([output for output, _ in results])


def standardize_and_screen(
    model: FittedModel, matched: MatchedView, scale: str | Mapping[str, str] | None
) -> tuple[FloatArray, Screening]:
    """Return all standardized values of a view, and its screening."""
    (values,), screening = map_standardized_batches(model, matched, scale, keep_values, [])
    return values, screening


def standardize_lazily(
    model: FittedModel, matched: MatchedView, scale: str | Mapping[str, str] | None
) -> tuple[Any, Screening]:
    """Screen a view, and return its standardized values as a row array for `map_standardized_batches`.

    Values that would exceed `MAX_STANDARDIZED_BYTES` are not kept, but computed again for each chunk.
    """
    if 8 * matched.view.n_samples * len(matched.transform.selected_indices) <= MAX_STANDARDIZED_BYTES:
        return standardize_and_screen(model, matched, scale)
    values = LazyRows(partial(_standardize_rows, model, matched, scale), np.arange(matched.view.n_samples))
    if scale is None or not _can_be_shifted(matched):
        return values, Screening.make_empty(matched.view.n_samples)
    _, screening = map_standardized_batches(model, matched, scale, _discard_values, [])
    return values, screening


def _standardize_rows(
    model: FittedModel, matched: MatchedView, scale: str | Mapping[str, str] | None, rows: IndexArray
) -> FloatArray:
    """Standardize the samples `rows` in this process. Each gets the values that it gets in the whole view."""
    view, raw_view = (replace(source.take_rows(rows), client=None) for source in (matched.view, matched.raw_view))
    values, _ = standardize_and_screen(model, matched._replace(view=view, raw_view=raw_view), scale)
    return values


def _discard_values(values: FloatArray) -> tuple[()]:
    return ()


def keep_values(values: FloatArray) -> tuple[FloatArray]:
    """Return the standardized values as the only result of a `BatchFunction`."""
    return (to_host(values),)


def merge_screenings(screenings: dict[str, Screening]) -> Screening:
    """Merge the screenings of the views, whose names are prefixed to the messages if there are several."""
    shift_descriptions = []
    diagnostics = []
    for view_name, screening in screenings.items():
        prefix = f"View {view_name!r}: " if len(screenings) > 1 else ""
        if screening.shift_description:
            shift_descriptions.append(prefix + screening.shift_description)
        diagnostics += [diagnostic.add_prefix(prefix) for diagnostic in screening.diagnostics]
    is_outlier = np.any([screening.is_outlier for screening in screenings.values()], axis=0)
    return Screening(is_outlier, " ".join(shift_descriptions), diagnostics)


def _partition_samples(
    model: FittedModel, detector: ShiftDetector, matched: MatchedView, scale: str
) -> list[_Partition]:
    """Assign each sample to a training platform, and return the platforms that have samples."""
    all_rows = np.arange(matched.view.n_samples)
    partitions = []
    for cohort, platform in _match_platforms(model, matched, scale).items():
        standardizer = SampleStandardizer.from_model(model, detector, platform, scale)
        partitions.append(_Partition(cohort=cohort, rows=all_rows, matched=platform, standardizer=standardizer))
    if len(partitions) == 1:
        return partitions

    rows = np.flatnonzero(matched.view.present_mask)
    assignments = np.zeros(len(all_rows), np.intp)
    costs, is_misfit = np.transpose([_compute_costs(partition, rows) for partition in partitions])
    # A platform that fits a sample precedes every platform that does not.
    assignments[rows] = np.lexsort((costs, is_misfit), axis=1)[:, 0]
    return [
        partitions[index]._replace(rows=np.flatnonzero(assignments == index))
        for index in np.unique(assignments).tolist()
    ]


def _match_platforms(model: FittedModel, matched: MatchedView, scale: str) -> dict[str, MatchedView]:
    """Match the view to each training cohort that the declared `scale` allows, or to the model's only platform."""
    transforms = model.get_cohort_transforms(matched.transform.name) or {"": matched.transform}
    scales = {cohort: "ct" if transform.is_ct else transform.scale for cohort, transform in transforms.items()}
    platforms = {}
    for cohort, transform in transforms.items():
        if scale in scales.values() and scale != scales[cohort]:
            continue
        view = matched.raw_view
        if transform.is_ct and scale not in ("auto", "ct"):
            transform = replace(transform, conversion=None, detection_limits=None)
        elif transform.conversion is not None and not transform.is_ct and len(set(scales.values())) > 1:
            view = view.map_values(partial(_mask_non_proportions, transform.conversion.total))
        platforms[cohort] = matched if transform is matched.transform else match_view(transform, view)
    return platforms


def _mask_non_proportions(total: float, values: DenseOrSparse) -> FloatArray:
    """Replace by NaN the samples that cannot be parts of `total`, which may belong to another training cohort."""
    values = to_dense(values)
    return np.where(np.any((values < 0) | (values > total), axis=1, keepdims=True), np.nan, values)


def _compute_costs(partition: _Partition, rows: IndexArray) -> FloatArray:
    """Apply the partition's `SampleStandardizer.compute_costs` to the samples at `rows`."""
    chunks = partition.matched.view.take_rows(rows).to_chunks()
    reader = _BatchReader.from_view(partition.matched, partition.standardizer)
    return np.concatenate(list(chain.from_iterable(chunks.map(reader.compute_costs))))


@dataclass(frozen=True)
class _BatchReader:
    """The standardization of one view's batches. It holds no data, so that it can be sent to a cluster's workers."""

    transform: ViewTransform
    columns: IndexArray
    genes: Sequence[str] | None
    standardizer: SampleStandardizer | None  # None applies `transform` without screening.

    @classmethod
    def from_view(cls, matched: MatchedView, standardizer: SampleStandardizer | None) -> _BatchReader:
        return cls(
            transform=matched.transform, columns=matched.columns, genes=matched.view.genes, standardizer=standardizer
        )

    def validate(self, batch: DenseOrSparse) -> None:
        """Raise an `InputError` for values that are infinite or nearly so."""
        if is_device_array(batch):
            xp = get_namespace(batch)
            if not xp.any(xp.abs(batch) > MAX_ABS_VALUE):
                return
            batch = to_host(batch)
        lower, upper = compute_range(get_stored_values(batch))
        if max(-lower, upper) > MAX_ABS_VALUE and self.transform.rank_transform is None:
            _, gene_maxima = compute_column_extrema(abs(batch))
            validate_finite(gene_maxima, self.genes)

    def compute_costs(self, chunk: DenseOrSparse) -> list[FloatArray]:
        """Apply `SampleStandardizer.compute_costs` to each batch of `chunk`."""
        assert self.standardizer is not None
        costs = []
        for _, batch in iter_row_batches(chunk, np.float64):
            self.validate(batch)
            costs.append(self.standardizer.compute_costs(batch))
        return costs

    def standardize(self, batch: DenseOrSparse, is_present: BoolArray) -> tuple[FloatArray, BatchScreening | None]:
        """Return the standardized values, with NaN for the samples that lack the view, and the others' screening."""
        if not is_present.any():
            return to_device(np.full((len(is_present), len(self.transform.selected_indices)), np.nan), like=batch), None
        if not is_present.all():
            present_batch = take_along(batch, is_present) if is_device_array(batch) else batch[is_present]
            values, screened = self.standardize(present_batch, is_present[is_present])
            values = take_along(values, np.maximum(np.cumsum(is_present) - 1, 0))
            return get_namespace(values).where(to_device(is_present[:, None], like=values), values, np.nan), screened
        self.validate(batch)
        if self.standardizer is None:
            return self.transform.transform(batch, self.columns), None
        return self.standardizer.standardize(batch)


def _run_pass(
    view: View, reader: _BatchReader, function: BatchFunction, row_arrays: Sequence[np.ndarray]
) -> list[tuple[Sequence[np.ndarray], BatchScreening | None]]:
    """Return the result of `function` and the screening of each batch of `view`."""
    chunks = view.to_chunks(on_device=True).map(
        partial(_process_chunk, reader, function), view.present_mask, *row_arrays
    )
    return list(chain.from_iterable(chunks))


def _process_chunk(
    reader: _BatchReader, function: BatchFunction, chunk: DenseOrSparse, is_present: BoolArray, *row_arrays: Any
) -> list[tuple[Sequence[np.ndarray], BatchScreening | None]]:
    arrays = [np.asarray(array) for array in row_arrays]
    results = []
    for rows, batch in iter_row_batches(chunk, np.float64):
        values, screened = reader.standardize(batch, is_present[rows])
        results.append((function(values, *(array[rows] for array in arrays)), screened))
        del values  # Free the batch before the next one is allocated.
    return results


def _concatenate_outputs(outputs: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(arrays) for arrays in zip(*outputs, strict=True)]


def _list_decisions(partition: _Partition, rows: IndexArray, batches: list[BatchScreening]) -> list[_Decision]:
    """Group the samples at `rows` by how they were read, from the screenings of their `batches`."""
    if not batches:
        return []
    keys = np.hstack(
        [[batch.candidate_indices, batch.is_converted, batch.statistics.has_other_scale] for batch in batches]
    )
    unique_keys, codes = np.unique(keys.T, axis=0, return_inverse=True)
    return [
        _Decision(
            rows=rows[codes == code],
            cohort=partition.cohort,
            candidate=partition.standardizer.candidates[candidate_index],
            is_converted=bool(is_converted),
            has_other_scale=bool(has_other_scale),
        )
        for code, (candidate_index, is_converted, has_other_scale) in enumerate(unique_keys.tolist())
    ]


def _merge_rows(decisions: list[_Decision]) -> IndexArray:
    return np.sort(np.concatenate([decision.rows for decision in decisions]))


def _describe_shift(
    detector: ShiftDetector, statistics: ResidualStatistics, decisions: list[_Decision], view: View
) -> str:
    """Describe the shift of a file from the training data, or return "" if it has none.

    Another kind of scale is a shift, however well it fits, if the model has several cohorts, one of which may fit by
    chance, or if it cannot be converted, as for ranks, which saturate.
    """
    shift = detector.estimate_shift(statistics)
    if shift.is_significant:
        description = (
            f"These data are shifted from the training data gene by gene, by about {shift.size:.1f} standard "
            "deviations, as data from another platform or laboratory are."
        )
    elif any(decision.has_unusable_scale for decision in decisions):
        rows = _merge_rows([decision for decision in decisions if decision.has_unusable_scale])
        description = (
            "These data are shifted from the training data, as data from another platform are: the values of "
            f"{format_items(view.get_sample_ids(rows), 3)} have a kind of scale that the training data did not have."
        )
    else:
        return ""

    converted = [decision for decision in decisions if decision.candidate.changes_scale]
    if not converted:
        return description
    sample_ids = format_items(view.get_sample_ids(_merge_rows(converted)), 3)
    subject = "They look" if len(converted) == len(decisions) else f"Samples {sample_ids} look"
    first = min(converted, key=lambda decision: decision.rows[0])
    scale = first.candidate.describe_scale(view.take_rows(first.rows[:1]).load_values())
    training_scale = first.candidate.describe_training_scale()
    return f"{description} {subject} like {scale}, but the model was trained on {training_scale}."


def _diagnose_decisions(decisions: list[_Decision], view: View) -> list[Diagnostic]:
    """Report the conversions, level corrections and training cohorts that were selected for the rows of `view`."""
    decisions_by_correction = defaultdict(list)
    cohort_counts: dict[str, int] = defaultdict(int)
    for decision in decisions:
        candidate = decision.candidate
        if decision.cohort:
            cohort_counts[decision.cohort] += len(decision.rows)
        if candidate.conversion is not None:
            description = f"read as {candidate.conversion.name}, and converted"
            decisions_by_correction["scale_converted", description].append(decision)
        elif candidate.corrects_level:
            description = "offset from the training data equally in all genes, and were recentered"
            decisions_by_correction["level_corrected", description].append(decision)

    diagnostics = []
    for (code, description), corrections in decisions_by_correction.items():
        rows = _merge_rows(corrections)
        sample_ids = format_items(view.get_sample_ids(rows), 3)
        message = f"{len(rows):,} of {view.present_mask.sum():,} samples are {description}: {sample_ids}."
        diagnostics.append(make_info(code, message, n_samples=len(rows)))
    if cohort_counts:
        ranked_counts = sorted(cohort_counts.items(), key=lambda item: -item[1])
        counts = ", ".join(f"{count:,} as {cohort!r}" for cohort, count in ranked_counts)
        message = (
            f"Each sample is read on the scale of the most similar training cohort: {counts}. A few genes cannot tell "
            "similar cohorts apart, so declare a known cohort with --training-cohort, or select_cohort in Python."
        )
        diagnostics.append(make_info("training_cohorts_assigned", message, counts=dict(cohort_counts)))
    return diagnostics

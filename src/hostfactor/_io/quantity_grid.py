"""Detection of sample names that form a grid of samples by quantities, such as "S1 Area", "S1 Height", "S2 Area".

The names of paired samples, such as P1_pre and P1_post, form a grid too. A grid is therefore one of quantities only if
the sample metadata, the words in the names or the values say so.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, IndexArray
from hostfactor._data.name_matching import split_words
from hostfactor._data.sample_ids import get_tcga_patient, match_samples
from hostfactor._errors import InputError
from hostfactor._formatting import format_items

# The name of the quantity whose columns are named by the sample alone, as S1 is beside S1_sd.
_BARE_QUANTITY_NAME = "value"
# A quantity's name has at most this many words.
_MAX_QUANTITY_WORDS = 6
# Only this many of the grids that cover the most names are tested.
_MAX_TESTED_GRIDS = 12
# A longer list, such as the barcodes of single cells, is first screened on this many names.
_MAX_SCREENED_NAMES = 200
# A list that may be one of genes is tested on this many names.
_MAX_INSPECTED_NAMES = 2000
_SEPARATOR_PATTERN = re.compile(r"[\s._:|-]+|(?<=[a-z\d])(?=[A-Z][a-z]|\()")
# These words never name a condition, so one of them identifies a grid of quantities.
_MEASURE_WORD_PATTERN = re.compile(
    r"intensit(y|ies)|signals?|areas?|heights?|counts?|reads|ratios?|abundances?|quantity|scores?|tpm|fpkm|rpkm|cpm"
    r"|lfq|maxlfq|ibaq|npx|psms?|spectral|mz|fwhm|retention|coverage|stde?v|stderr|pval(ue)?|prob(ability)?"
)
# The others may, as in P1_norm beside P1_tumor, so they must be in most of the quantities' names.
_QUANTITY_WORD_PATTERN = re.compile(
    rf"{_MEASURE_WORD_PATTERN.pattern}|amount|conc(entration)?|expr(ession)?|rpm|d*c[tq]|rq|spectra|peptides?|cov|depth"
    r"|(un)?meth(ylated)?|u|m|(un)?spliced|beta|ref|alt|vaf|light|heavy|red|green|cy[35]|foreground|background|raw"
    r"|norm(ali[sz]ed)?|scaled|corrected|imputed|log(2|10)?|unique|total|razor|percent|pct|mean|median|avg|sd|sem?|cv"
    r"|error|val(ue)?|quality|flag|forward|reverse|fwd|rev"
)

# Given the rows of a reference quantity, this returns the mask of the rows whose values are unlike theirs.
type OutlierDetector = Callable[[BoolArray], BoolArray]


class QuantityGrid(NamedTuple):
    """Names that are each split into a sample and a quantity."""

    sample_by_index: dict[str, dict[int, str]]  # By quantity, the sample of each name's index.

    @property
    def indices(self) -> set[int]:
        return {index for samples in self.sample_by_index.values() for index in samples}

    @property
    def sample_ids(self) -> list[str]:
        return list(dict.fromkeys(name for samples in self.sample_by_index.values() for name in samples.values()))


class _Candidate(NamedTuple):
    """Affixes that occur together on each of several stems."""

    affixes: tuple[str, ...]
    stems: list[str]
    is_suffix: bool


def make_quantity_choice_error(path: object, quantity_names: Collection[str]) -> InputError:
    return InputError(
        f"{path} has several quantities for each sample: {format_items(quantity_names, 20)}. Choose one with --layer "
        "NAME, or with --layer VIEW=NAME for a --view. If they are separate samples, list their full names in "
        "--samples."
    )


def detect_quantity_grid(
    names: Sequence[str], known_ids: Sequence[str], layer: str | None, detect_outliers: OutlierDetector | None = None
) -> QuantityGrid | None:
    """Return the grid of `names`, or None if they are the names of samples.

    A grid has one quantity only if the `known_ids` lack an affix that the names share, as S1 lacks that of "S1 Area".
    A requested `layer` that names an affix confirms a grid.
    """
    is_listed = match_samples(names, known_ids) >= 0
    if (layer is None and is_listed.mean() > 1 / 2) or get_tcga_patient(names[0]):
        return None
    if len(names) > _MAX_SCREENED_NAMES:
        # Sorting by the start or by the end of the names brings each sample's columns together.
        subsets = [sorted(names, key=key)[:_MAX_SCREENED_NAMES] for key in (str, lambda name: name[::-1])]
        if not any(detect_quantity_grid(subset, known_ids, layer) for subset in subsets):
            return None
    grids = [(candidate, _assign_names(names, candidate)) for candidate in _list_candidates(names)]
    grids.sort(key=lambda pair: _rank_grid(*pair))
    for candidate, grid in grids:
        is_requested = len(grid.sample_by_index) > 1 and (layer or "").lower() in map(str.lower, grid.sample_by_index)
        if is_requested or (not is_listed.any() and _has_listed_stems(names, grid, candidate, known_ids)):
            return grid
    for candidate, grid in grids:
        quantity_names = list(grid.sample_by_index)
        if len(quantity_names) < 2:
            continue
        listed_quantity_count = sum(is_listed[list(samples)].any() for samples in grid.sample_by_index.values())
        # Numbers count replicates, time points or doses.
        has_numbered_affix = any(affix.isdecimal() for affix in candidate.affixes)
        if len(grid.indices) <= len(names) / 2 or listed_quantity_count > 1 or has_numbered_affix:
            continue
        # In "S1 Unique Intensity", a part of the quantity would otherwise stay in the sample's name.
        if _has_quantity_words(candidate.affixes) and detect_quantity_grid(grid.sample_ids, (), None) is None:
            return grid
        has_replicates = len(candidate.stems) > len(quantity_names)
        if detect_outliers and has_replicates and _has_dissimilar_values(grid, len(names), detect_outliers):
            return grid
    return None


def match_affixed_samples(sample_ids: Sequence[str], names: Sequence[str]) -> IndexArray:
    """Return the index of a name that consists of each sample id and an affix, as "S1 Area" does, or -1."""
    index_by_stem = {
        stem: index
        for index, name in enumerate(names[:_MAX_INSPECTED_NAMES])
        for is_suffix in (True, False)
        for stem, _ in _split_name(name, is_suffix=is_suffix)
    }
    return np.array([index_by_stem.get(sample_id, -1) for sample_id in sample_ids], dtype=np.intp)


def are_quantity_names(names: Sequence[str]) -> bool:
    """Return whether `names` are several quantities without any sample's name, such as "Area" and "Height"."""
    word_lists = map(split_words, names)
    has_only_quantity_words = all(words and all(map(_QUANTITY_WORD_PATTERN.fullmatch, words)) for words in word_lists)
    return len(names) > 1 and has_only_quantity_words


def _list_candidates(names: Sequence[str]) -> list[_Candidate]:
    """List the sets of affixes that stems share, ranked by coverage, then by few affixes and short stems."""
    candidates = []
    for is_suffix in (True, False):
        affixes_by_stem: dict[str, list[str]] = defaultdict(list)
        for name in names:
            for stem, affix in _split_name(name, is_suffix=is_suffix):
                affixes_by_stem[stem].append(affix)
        stems_by_affixes = defaultdict(list)
        for stem, affixes in affixes_by_stem.items():
            stems_by_affixes[tuple(sorted(affixes))].append(stem)
        stems_by_affixes.pop(("",), None)
        candidates += [_Candidate(affixes, stems, is_suffix) for affixes, stems in stems_by_affixes.items()]
    candidates.sort(key=lambda item: (-len(item.affixes) * len(item.stems), len(item.affixes), len(item.stems[0])))
    return candidates[:_MAX_TESTED_GRIDS]


def _rank_grid(candidate: _Candidate, grid: QuantityGrid) -> tuple[bool, int, int, bool]:
    """Return a sort key. Of grids with equal coverage, the best has the samples P1_pre or P1_T0, and not P1."""
    has_digits = any(character.isdigit() for affix in candidate.affixes for character in affix)
    return len(candidate.affixes) == 1, -len(grid.indices), len(candidate.affixes), has_digits


def _split_name(name: str, *, is_suffix: bool) -> list[tuple[str, str]]:
    """List the splits of `name` at separators into a stem and an affix, from the longest affix to the empty one."""
    separators = [match for match in _SEPARATOR_PATTERN.finditer(name) if match.start() > 0 and match.end() < len(name)]
    if is_suffix:
        splits = [(name[: match.start()], name[match.end() :]) for match in separators[-_MAX_QUANTITY_WORDS:]]
    else:
        splits = [(name[match.end() :], name[: match.start()]) for match in separators[:_MAX_QUANTITY_WORDS]][::-1]
    return [*splits, (name, "")]


def _assign_names(names: Sequence[str], candidate: _Candidate) -> QuantityGrid:
    """Assign each name to its longest affix, so that a sample that lacks some quantities is included."""
    affixes = set(candidate.affixes)
    stems = set(candidate.stems)
    sample_by_index: dict[str, dict[int, str]] = defaultdict(dict)
    for index, name in enumerate(names):
        for stem, affix in _split_name(name, is_suffix=candidate.is_suffix):
            if affix in affixes and (affix or stem in stems):
                quantity = affix[1:-1] if re.fullmatch(r"\([^(]+\)", affix) else affix
                sample_by_index[quantity or _BARE_QUANTITY_NAME][index] = stem
                break
    return QuantityGrid(dict(sample_by_index))


def _has_listed_stems(
    names: Sequence[str], grid: QuantityGrid, candidate: _Candidate, known_ids: Sequence[str]
) -> bool:
    """Return whether the stems are known samples, and the grid includes every name that extends a known sample."""
    if not known_ids or np.mean(match_samples(candidate.stems, known_ids) >= 0) < 1 / 2:
        return False
    other_names = [names[index] for index in set(range(len(names))) - grid.indices]
    other_stems = {stem for name in other_names for stem, _ in _split_name(name, is_suffix=candidate.is_suffix)}
    return other_stems.isdisjoint(known_ids)


def _has_quantity_words(affixes: Sequence[str]) -> bool:
    """Return whether the affixes differ from each other by the names of quantities. P1_pre_count does not."""
    word_sets = [set(split_words(affix)) for affix in affixes]
    common_words = set.intersection(*word_sets)
    distinct_word_sets = [words - common_words for words in word_sets if words != common_words]
    if any(_MEASURE_WORD_PATTERN.fullmatch(word) for words in distinct_word_sets for word in words):
        return True
    count = sum(any(map(_QUANTITY_WORD_PATTERN.fullmatch, words)) for words in distinct_word_sets)
    return count > len(distinct_word_sets) / 2


def _has_dissimilar_values(grid: QuantityGrid, name_count: int, detect_outliers: OutlierDetector) -> bool:
    """Return whether all values of some quantity are unlike those of the first, which no two conditions are."""
    first_indices, *other_indices = (list(samples) for samples in grid.sample_by_index.values())
    is_outlier = detect_outliers(np.isin(np.arange(name_count), first_indices))
    return any(is_outlier[indices].all() for indices in other_indices)

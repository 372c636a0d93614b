"""Normalization and matching of names and class labels, shared by the Python API and the command line."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta
from itertools import pairwise

import numpy as np
import pandas as pd

from hostfactor._arrays import IndexArray
from hostfactor._data.sample_cells import copy_locations
from hostfactor._errors import InputError
from hostfactor._formatting import format_items

type Normalizer = Callable[[str], str]

# Compared case-sensitively, because "None" (no treatment), "null" (a genotype) and "Na" (sodium) are real classes.
# SPSS saves a missing value as the spreadsheet error #NULL!.
MISSING_LABELS = frozenset(["", "NA", "na", "N/A", "n/a", "N/a", "NaN", "nan", "NAN", "NULL", "#N/A", "#NULL!", "<NA>"])
# qPCR software writes these for a well without amplification, whose Ct is beyond the last cycle.
UNDETECTED_CT_REGEX = r"(?i)^(undetermined|undet\.?|no ?c[tq])$"
# The placeholders that TCGA, the GDC, cBioPortal, NCBI's BioSample and statistics programs write for a missing value.
_PLACEHOLDER_PATTERN = re.compile(
    r"\[?(not[ _](available|applicable|evaluated|reported|collected|provided|allowed to collect)|unknown)\]?"
    r"|\[(discrepancy|pending|completed|redacted|missing)\]|missing(:.*)?|restricted access|n\.a\.|'--|---?|[.?]",
    re.IGNORECASE,
)
# In genotypes such as Aa, AaBb and Wt/wt, letter case identifies the allele.
_GENOTYPE_PATTERN = re.compile(r"(([a-z])\2)+|(\w+)/\3", re.IGNORECASE)
# Trailing punctuation, and hyphens or underscores between letters.
_IGNORED_PUNCTUATION_PATTERN = re.compile(r"(?<=\w)[.,;:]+$|(?<=[^\W\d])[-_](?=[^\W\d])")
# A space between digits is significant: "P1 1" is not "P11".
_IGNORED_SPACE_PATTERN = re.compile(r"(?<!\d) | (?!\d)")
_TYPES_WITHOUT_NAN = frozenset([str, int, bool, type(None)])
_TWO_LETTER_CODE_PATTERN = re.compile("[A-Z]{2}")


def normalize_name(name: str) -> str:
    """Return `name` in Unicode normal form NFKC, case-folded, and without whitespace except between digits."""
    words = unicodedata.normalize("NFKC", name).casefold().split()
    return words[0] if len(words) == 1 else _IGNORED_SPACE_PATTERN.sub("", " ".join(words))


def split_words(text: str) -> list[str]:
    """Split `text` into lowercase words, at punctuation and at camel case boundaries."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)
    return re.findall(r"[^\W_]+", separated.casefold())


def format_cell(value: object) -> str:
    """Format a name or label as a text file would store it, with an empty string for a missing value."""
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, timedelta):
        return f"{value / timedelta(days=1):.10g} days"
    text = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    if not isinstance(value, float):
        return text
    if text == "nan":
        return ""
    # Excel stores integers as floats, and so does pandas in a column with missing values. The id 7157 is not "7157.0".
    return text.removesuffix(".0")


def find_duplicates(names: Sequence[str]) -> list[str]:
    """Return the names that occur more than once, sorted."""
    if len(set(names)) == len(names):
        return []
    duplicates = (name for name, next_name in pairwise(sorted(names)) if name == next_name)
    return list(dict.fromkeys(duplicates))


def match_names(
    queries: Sequence[str], candidates: Sequence[str], normalizer_pairs: Iterable[tuple[Normalizer, Normalizer]]
) -> IndexArray:
    """Return the index in `candidates` of each query, or -1 for a query without a match.

    Exact matches come first. Each pair of normalizers is then applied to the unmatched names, the first to the queries
    and the second to the candidates. Two names match if their normalized form is equal, and unique on both sides.
    """
    queries = list(queries)
    candidates = list(candidates)
    if queries == candidates:
        return np.arange(len(queries), dtype=np.intp)
    unmatched_candidates = {name: index for index, name in enumerate(candidates)}
    matches = {name: unmatched_candidates.pop(name) for name in queries if name in unmatched_candidates}
    for normalize_query, normalize_candidate in normalizer_pairs:
        unmatched_queries = set(queries).difference(matches)
        if not unmatched_queries or not unmatched_candidates:
            break
        candidate_by_key = _index_by_unique_key(unmatched_candidates, normalize_candidate)
        for key, query in _index_by_unique_key(unmatched_queries, normalize_query).items():
            candidate = candidate_by_key.get(key)
            if query is not None and candidate is not None:
                matches[query] = unmatched_candidates.pop(candidate)
    return np.array([matches.get(name, -1) for name in queries], dtype=np.intp)


def _index_by_unique_key(names: Iterable[str], normalize: Normalizer) -> dict[str, str | None]:
    """Map each normalized form to its name, or to None if several names have that form."""
    name_by_key: dict[str, str | None] = {}
    for name in names:
        key = normalize(name)
        name_by_key[key] = None if key in name_by_key else name
    return name_by_key


def normalize_labels(values: Iterable[object], known_levels: Collection[object] = ()) -> list[object]:
    """Replace missing labels by None, and give one spelling to labels that differ in case, spacing or punctuation.

    The most frequent spelling is used, with ties broken by sort order. Values that are not strings are unchanged.
    For new samples, `known_levels` are the levels of training, which decide whether a label such as "--" is missing.
    """
    cells = list(values)
    cell_types = set(map(type, cells))
    if not cell_types <= _TYPES_WITHOUT_NAN:
        cells = list(map(_replace_nan, cells))
    if not any(issubclass(cell_type, str) for cell_type in cell_types):
        return copy_locations(values, cells)
    # Each distinct string is processed once, because a column may have a million samples.
    raw_counts = Counter(cell for cell in cells if isinstance(cell, str))
    label_by_cell = {cell: " ".join(cell.split()) for cell in raw_counts}
    counts: Counter[str] = Counter()
    for cell, count in raw_counts.items():
        counts[label_by_cell[cell]] += count
    class_counts = {
        label: count for label, count in counts.items() if label in known_levels or not is_missing_label(label)
    }
    if not known_levels:
        # Beside labels such as "+" or "+-", the label "--" is a class and not a placeholder.
        if "--" in counts and any(set(label) in ({"+"}, {"+", "-"}) for label in counts):
            class_counts["--"] = counts["--"]
        # So is "---" beside the states of three markers, such as "+--".
        if "---" in counts and any(re.fullmatch(r"[-+]{3}", label) for label in class_counts):
            class_counts["---"] = counts["---"]
        _check_ambiguous_na(class_counts, counts["NA"])

    spelling_by_key: dict[str, str] = {}
    canonical_labels = {}
    for label in sorted(class_counts, key=lambda label: (-class_counts[label], label)):
        canonical_labels[label] = spelling_by_key.setdefault(get_label_key(label), label)
    replacements = {cell: canonical_labels.get(label) for cell, label in label_by_cell.items()}
    return copy_locations(values, [replacements[cell] if isinstance(cell, str) else cell for cell in cells])


def is_missing_label(label: str) -> bool:
    """Return whether `label` is a marker or placeholder for a missing value."""
    return label in MISSING_LABELS or bool(_PLACEHOLDER_PATTERN.fullmatch(label))


def get_label_key(label: str) -> str:
    """Return the key that is equal for all spellings of one class label."""
    if _GENOTYPE_PATTERN.fullmatch(label):
        return label
    return normalize_name(_IGNORED_PUNCTUATION_PATTERN.sub("", label))


def _check_ambiguous_na(class_counts: dict[str, int], na_count: int) -> None:
    """Raise if all classes are two-letter codes and "NA" is frequent enough to be one of them."""
    if not class_counts or not all(map(_TWO_LETTER_CODE_PATTERN.fullmatch, class_counts)):
        return
    if na_count >= max(2, min(class_counts.values())):
        raise InputError(
            f"The label 'NA' is ambiguous: it may be a class like {format_items(sorted(class_counts), 3)}, or a "
            "missing value. Rename the class, or leave missing values blank."
        )


def _replace_nan(value: object) -> object:
    """Convert NaN, NaT and pandas.NA to None."""
    try:
        return None if value != value else value  # Only NaN and NaT are unequal to themselves.
    except TypeError:  # The comparison of pandas.NA has no truth value.
        return None

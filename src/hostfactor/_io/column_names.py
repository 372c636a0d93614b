"""Classification of columns as ids, annotations or statistics by their names."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hostfactor._arrays import BoolArray
from hostfactor._data.name_matching import normalize_name

_PUNCTUATION_PATTERN = re.compile(r"[^\w\n]|_")
_ASCII_PUNCTUATION = bytes(code for code in range(128) if _PUNCTUATION_PATTERN.match(chr(code)))

# These expressions match whole names, in the form that `simplify_column_name` returns.
_GENE_ID = (
    r"(ensembl|entrez|hgnc|ncbi)?(gene|probe|probeset|transcript|feature)s?(id|name|symbol)?s?"
    r"|(ensembl|entrez|hgnc|refseq|target|tracking)id|ensembl|entrez|(hgnc|hugo|mgi)?symbol|idref"
)
_SAMPLE_ID = r"(sample|patient|subject|donor|specimen|participant)s?(id|name|no|number)?s?|barcode"
_GENERIC_ID = r"|id|name|index|rownames?|unnamed0|indexlevel0"
_ID = f"{_GENE_ID}|{_SAMPLE_ID}|{_GENERIC_ID}"
# The columns that distinguish the modified sites of one protein, in the order in which they are joined to an id.
SITE_COLUMN_REGEXES = (
    r"aminoacid|residue|(ptm)?siteaa",
    r"(phospho|ptm|mod(ification)?)?site(location|position)?|positions?(with)?inproteins?|proteinposition|position",
)
_GENE_ANNOTATION = (
    r"(gene|transcript|exon|effective)?(length|start|end|width)(bp|position)?|chr|chrom|chromosome(name)?|seqnames"
    r"|strand|description|gccontent|(gene)?(bio)?type|taxid|total|sum|mean|average|basemean|aveexpr"
    r"|logcpm|coverage|(molweight|mw)kda|sequencelength|n(proteotypic)?sequences"
    rf"|mz|retentiontime|localizationprob(ability)?|{'|'.join(SITE_COLUMN_REGEXES)}"
)
_SAMPLE_ANNOTATION = (
    r"labels?|class|outcome|target|response|status|group|condition|phenotype|diagnosis|disease|treatment"
    r"|age|sex|gender|bmi|batch|cohort|stage|grade|timepoint|rin|lib(rary)?size"
)
# These are never genes, but may be samples, so they apply only to the axis of the genes.
_TIME_UNIT = "(days?|weeks?|months?|years?)"
_CLINICAL_VARIABLE = (
    rf"age(at\w+|(in)?{_TIME_UNIT})|(body)?weight(k?g|lbs?)?|height(c?m)?|dose|severity"
    r"|time|event|censor(ed)?|death|dead|died|relapse|recurrence|responder|vitalstatus"
    rf"|(os|pfs|pfi|dfs|dss|efs|rfs)(time|event|status|{_TIME_UNIT})"
    rf"|(overall)?(survival|followup)(time|event|status|{_TIME_UNIT})?"
    r"|(plate|well|lane|injection|replicate|visit)(id|no|number)?|(run|rack|box|tube|vial|slide|chip)(id|no|number)"
    r"|(run|injection|acquisition)?order|(well|plate|vial)(position|row|col|column)|dilution(factor)?"
    r"|(sample|injection)(volume|amount)|qc(flag|status|warning)"
    rf"|{_TIME_UNIT}|(time|{_TIME_UNIT})(ill|(to|since|from|after|post|of|in|on)\w+)"
)
_ANNOTATION = f"{_GENE_ANNOTATION}|{_SAMPLE_ANNOTATION}"

# From this many names on, Arrow's faster matching outweighs its slower compilation of a pattern.
_MIN_VECTORIZED_NAMES = 2000
# A column contains the sample ids if more than this fraction of its cells are distinct ids of the sample metadata.
_MIN_KNOWN_ID_FRACTION = 0.7

# Only their letter case distinguishes these from annotations: rin in flies and plants, and deaD or DeaD in bacteria.
_ANNOTATION_LIKE_SYMBOL_PATTERN = re.compile("[Rr]in|[A-Za-z][a-z]{2}[A-Z]")

# These words identify a statistic of the genes anywhere in a name, as in "S1.Detection Pval" or "padj_treated".
_STATISTIC_PATTERN = re.compile(
    r"(?<![^\W_])(([pq]|adj[\W_]?p)[\W_]?val(ue)?s?|p[\W_]?adj(ust(ed)?)?|fdr(?![\W_]?\d)|log(2|10)?[\W_]?fc"
    r"|(log2?[\W_]?)?fold[\W_]?change|lfcse|basemean|detection|peptides|psms|bead[\W_]stderr?|nbeads)(?![^\W_])",
    re.IGNORECASE,
)
# A much faster pattern that excludes most names before `_STATISTIC_PATTERN` is tried.
_STATISTIC_PREFILTER_PATTERN = re.compile("val|adj|fdr|fc|fold|basemean|detection|peptides|psms|bead")
# These may also be gene or sample names, so they count as statistics only after another statistic.
_TEST_STATISTIC_NAMES = frozenset(["t", "B", "F", "LR", "stat", "z"])


def simplify_column_name(name: str) -> str:
    """Return the letters and digits of `name`, in lower case."""
    return _PUNCTUATION_PATTERN.sub("", name.lower())


def simplify_column_names(names: Sequence[str]) -> list[str]:
    """Apply `simplify_column_name` to all names in one call, which is faster for a header of 60,000 genes."""
    joined_names = "\n".join(names)
    if joined_names.count("\n") >= len(names):
        joined_names = "\n".join(name.replace("\n", "") for name in names)
    if joined_names.isascii():  # Bytes are translated ten times as fast as a pattern is substituted.
        return joined_names.encode().lower().translate(None, _ASCII_PUNCTUATION).decode().split("\n")
    return simplify_column_name(joined_names).split("\n")


def is_gene_id_name(name: str) -> bool:
    return bool(re.fullmatch(_GENE_ID, simplify_column_name(name)))


def is_sample_id_name(name: str) -> bool:
    return bool(re.fullmatch(_SAMPLE_ID, simplify_column_name(name)))


def is_id_name(name: str) -> bool:
    """Return whether `name` denotes a column of ids of any kind. A blank name does."""
    return bool(re.fullmatch(_ID, simplify_column_name(name)))


def is_annotation_name(name: str) -> bool:
    """Return whether `name` denotes an annotation of genes or samples, or a statistic."""
    return bool(re.fullmatch(_ANNOTATION, simplify_column_name(name)) or _STATISTIC_PATTERN.search(name))


def is_statistic_name(name: str) -> bool:
    """Return whether `name` denotes a statistic of the genes, such as a p-value or a number of peptides."""
    return name in _TEST_STATISTIC_NAMES or bool(_STATISTIC_PATTERN.search(name))


def is_row_number_column(column: pd.Series) -> bool:
    """Return whether `column` is a default index from R or pandas: unique integers that ascend or include 0."""
    if not is_unnamed_integer_column(column):
        return False
    numbers = [int(cell) for cell in column]
    return len(set(numbers)) == len(numbers) and (0 in numbers or numbers == sorted(numbers))


def is_unnamed_integer_column(column: pd.Series) -> bool:
    """Return whether `column` contains only integers, and has no name or a placeholder name."""
    return simplify_column_name(column.name) in ("", "x", "index", "unnamed0") and all(map(str.isdecimal, column))


@dataclass(frozen=True)
class KnownNames:
    """Names that are known before a table is read. They take precedence over classification by pattern."""

    genes: Sequence[str] = ()  # The genes of a saved model, or the probes of a platform.
    sample_ids: Sequence[str] = ()  # The candidate ids in the sample metadata.
    metadata_columns: Collection[str] = ()  # The outcomes and other requested columns that no metadata file has.

    def intersect_ids(self, names: Sequence[str]) -> set[str]:
        """Return the `names` that are known genes or sample ids."""
        candidates = set(names) - {""}
        return candidates.intersection(self.genes) | candidates.intersection(self.sample_ids)

    def find_metadata_among_genes(self, genes: Sequence[str]) -> list[int]:
        """Return the indices of the apparent `genes` that are requested, or named as sample metadata."""
        indices = self._find_matching_names(f"{_SAMPLE_ID}|{_SAMPLE_ANNOTATION}|{_CLINICAL_VARIABLE}", genes)
        return sorted({*indices, *self._find_requested_names(genes)})

    def find_possible_id_rows(self, row_names: Sequence[str]) -> list[int]:
        """Return the indices of the rows that are requested by their exact name, or named as ids of the samples."""
        requested_indices = [index for index, name in enumerate(row_names) if name in self.metadata_columns]
        return sorted({*self._find_matching_names(_SAMPLE_ID, row_names), *requested_indices})

    def is_sample_metadata_name(self, name: str) -> bool:
        """Return whether a column beside the genes is named as an id or an annotation, or is requested."""
        return bool(self._find_matching_names(f"{_ID}|{_ANNOTATION}", [name]) or self._find_requested_names([name]))

    def find_annotation_columns(self, header: Sequence[str]) -> list[int]:
        """Return the indices of the columns that are named as ids, annotations or statistics, even if numeric."""
        annotations = self._find_matching_names(f"{_ID}|{_ANNOTATION}", header)
        statistics = {
            index
            for index, simplified_name in enumerate(simplify_column_names(header))
            if _STATISTIC_PREFILTER_PATTERN.search(simplified_name) and _STATISTIC_PATTERN.search(header[index])
        }
        if statistics:
            first_statistic = min(statistics)
            successors = {index + 1 for index in (*annotations, *statistics) if index >= first_statistic}
            successors.discard(len(header))
            statistics |= {index for index in successors if header[index] in _TEST_STATISTIC_NAMES}
            known_ids = self.intersect_ids([header[index] for index in statistics])
            annotations += [index for index in statistics if header[index] not in known_ids]
        return _include_id_column(annotations + self._find_requested_names(header), header)

    def find_id_and_metadata_columns(self, header: Sequence[str]) -> list[int]:
        """Return the indices of the text columns to read from a table whose layout identifies the value columns."""
        indices = self._find_matching_names(f"{_ID}|{_SAMPLE_ANNOTATION}", header)
        return _include_id_column(indices + self._find_requested_names(header), header)

    def mark_sample_id_columns(self, header: Sequence[str], preview: np.ndarray, is_text: BoolArray) -> BoolArray:
        """Add to `is_text` a later column that has the sample ids, even if numeric, and the columns before it.

        `preview` has the first rows and columns as text. Columns before the ids are measurements if they outnumber the
        numeric ones after them, or are known genes.
        """
        if len(set(self.sample_ids).intersection(header)) > 1:  # The samples are in columns.
            return is_text
        known_ids = set(map(str.lower, self.sample_ids))
        preview = np.vectorize(str.lower, otypes=[object])(preview)
        is_id = [len(known_ids.intersection(cells)) > _MIN_KNOWN_ID_FRACTION * len(cells) for cells in preview.T]
        # Counts match the ids 1, 2, 3 by chance, but then in most columns.
        has_chance_matches = np.mean([cell in known_ids for cell in preview.flat]) > 1 / 2
        id_columns = [
            index
            for index, cells in enumerate(preview.T)
            if (is_id[index] and (is_text[index] or not has_chance_matches))
            or (is_sample_id_name(header[index]) and len(set(cells)) == len(cells))
        ]
        if not id_columns:
            return is_text
        id_column = min(id_columns, key=lambda index: not is_text[index])
        is_marked = is_text.copy()
        is_marked[id_column] = True
        if np.sum(~is_marked[:id_column]) < np.sum(~is_marked[id_column:]):
            known_genes = self.intersect_ids(header[:id_column])
            is_marked[:id_column] |= np.array([name not in known_genes for name in header[:id_column]], bool)
        return is_marked

    def _find_matching_names(self, pattern: str, names: Sequence[str]) -> list[int]:
        """Return the indices of the names whose simplified form matches `pattern`, except for known ids."""
        simplified_names = simplify_column_names(names)
        if len(names) < _MIN_VECTORIZED_NAMES:
            is_match = list(map(bool, map(re.compile(pattern).fullmatch, simplified_names)))
        else:
            is_match = pc.match_substring_regex(pa.array(simplified_names), f"^({pattern})$")
        indices = np.flatnonzero(is_match).tolist()
        matches = [names[index] for index in indices]
        excluded_names = self.intersect_ids(matches).union(filter(_ANNOTATION_LIKE_SYMBOL_PATTERN.fullmatch, matches))
        return [index for index in indices if names[index] not in excluded_names]

    def _find_requested_names(self, names: Sequence[str]) -> list[int]:
        """Return the indices of `metadata_columns` in `names`, except for known ids.

        Case and whitespace are ignored only without an exact match, so the outcome `kras` leaves the gene `KRAS`.
        """
        requested_names = set(self.metadata_columns)
        matches = requested_names.intersection(names)
        if inexact_keys := set(map(normalize_name, requested_names - matches)):
            matches.update(name for name in names if normalize_name(name) in inexact_keys)
        matches -= self.intersect_ids(list(matches))
        return [index for index, name in enumerate(names) if name in matches] if matches else []


def _include_id_column(indices: list[int], header: Sequence[str]) -> list[int]:
    """Add the first column to `indices` as the id column, unless one of them is named as ids."""
    if any(header[index] and is_id_name(header[index]) for index in indices):
        return sorted(set(indices))
    return sorted({0, *indices})

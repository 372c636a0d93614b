"""Matching of sample ids that R, Excel, pipelines or data portals have rewritten."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from hostfactor._arrays import IndexArray
from hostfactor._data.name_matching import Normalizer, match_names, normalize_name

# The suffixes of the per-sample output files of quantification tools, with gene level before transcript level.
PER_SAMPLE_FILE_SUFFIXES = (
    "quant.genes.sf",
    "quant.sf",
    "abundance.tsv",
    "genes.results",
    "isoforms.results",
    "ReadsPerGene.out.tab",
    "rna_seq.augmented_star_gene_counts.tsv",
    "star_gene_counts.tsv",
    "htseq.counts",
    "mirnaseq.mirnas.quantification.txt",
    "mirbase21.mirnas.quantification.txt",
    "mirnas.quantification.txt",
    "methylation_array.sesame.level3betas.txt",
    "sesame.level3betas.txt",
    "RPPA_data.tsv",
    ".RCC",
)
_TCGA_PATIENT_BARCODE_LENGTH = 12
# The lengths of the TCGA barcode of an aliquot, an analyte, a vial, a sample and a patient.
_TCGA_BARCODE_LENGTHS = (28, 20, 16, 15, _TCGA_PATIENT_BARCODE_LENGTH)
# The lengths of the barcodes of a portion, a vial and a sample, which the aliquots for different assays share.
_TCGA_SHARED_LENGTHS = (19, 16, 15)
# The two digits after the patient are the sample type: 10 to 19 is normal tissue, and 20 to 29 a control.
_TCGA_NORMAL_TYPE_PATTERN = re.compile(r"-[12]\d")
# Normalized ids are cached, because the same samples are matched against each column of the sample metadata.
_CACHE_SIZE = 4096

_INTEGER_PATTERN = re.compile(r"x?0*(\d+)(\.0)?")
_COMPRESSION_SUFFIX_PATTERN = re.compile(r"\.(gz|bz2|xz|zst)$", re.IGNORECASE)
_FILE_SUFFIX_PATTERN = re.compile(
    rf"[._-]?({'|'.join(map(re.escape, PER_SAMPLE_FILE_SUFFIXES))})$"
    r"|([._]?aligned\.(sortedbycoord\.)?out|[._]sorted)?\.(bam|sam|cram|cel|raw|d|dia|mzml|wiff)$"
    r"|([._-](htseq|featurecounts|(gene_?)?counts?))*\.(txt|tsv|csv|tab|sf|xlsx?|counts?|htseq)$",
    re.IGNORECASE,
)
_DIRECTORY_SUFFIX_PATTERN = re.compile(r"[._-](quant|salmon|kallisto)$")
_INNER_SEPARATOR_PATTERN = re.compile(r"(?<=[^\W_])[\s._:-](?=[^\W_])")
_GEO_ACCESSION_PATTERN = re.compile(r"gsm\d+(?=[_.-])")
_TCGA_BARCODE_PATTERN = re.compile(r"tcga([-._][a-z0-9]{2})([-._][a-z0-9]{4})([-._][a-z0-9]+)*")


def match_samples(queries: Sequence[str], candidates: Sequence[str]) -> IndexArray:
    """Return the index of each query in `candidates`, which has no exact duplicates, or -1.

    Exact matches come first. Where it is unambiguous, an id then matches a form with other whitespace or letter case,
    its column name in R, its form without leading zeros, a file name, a form with other separators, a longer or
    shorter TCGA barcode, or that of another aliquot of the same sample. The barcode of a patient
    stands for their tumor, so it does not match that of their normal tissue.
    """
    # Lossy normalizers apply to one side at a time: R converts both "A+" and "A-" to "A.", but they must not match.
    normalizer_pairs: list[tuple[Normalizer, Normalizer]] = [
        (normalize_name, normalize_name),
        (_make_r_name, normalize_name),
        (normalize_name, _make_r_name),
        (_normalize_integer, _normalize_integer),
    ]
    for normalize in (_strip_directories, _strip_file_suffixes, _extract_geo_accession):
        normalizer_pairs += [(normalize, normalize_name), (normalize_name, normalize)]
    normalizer_pairs.append((_unify_separators, _unify_separators))
    indices = match_names(queries, candidates, normalizer_pairs)
    if np.any(indices < 0) and any(map(normalize_tcga_barcode, candidates[:100])):
        unmatched = np.flatnonzero(indices < 0).tolist()
        indices[unmatched] = _match_tcga_barcodes([queries[index] for index in unmatched], candidates)
        _match_tcga_aliquots(queries, candidates, indices)
    return indices


def strip_compression_suffix(name: str) -> str:
    """Return a file name without its .gz, .bz2, .xz or .zst suffix."""
    return _COMPRESSION_SUFFIX_PATTERN.sub("", name)


def derive_sample_name(path: object) -> str:
    """Derive a sample name from a file name, or from its directory if a tool gives all samples one file name."""
    absolute_path = Path(str(path)).absolute()
    return strip_file_suffix(absolute_path.name) or _DIRECTORY_SUFFIX_PATTERN.sub("", absolute_path.parent.name)


def strip_file_suffix(name: str) -> str:
    """Return a file name without the ending that a tool or an instrument adds to the sample's name."""
    return _FILE_SUFFIX_PATTERN.sub("", strip_compression_suffix(name), count=1)


@lru_cache(_CACHE_SIZE)
def normalize_tcga_barcode(name: str) -> str:
    """Return a TCGA barcode in upper case with hyphens, or an empty string if `name` is not a barcode."""
    if not _TCGA_BARCODE_PATTERN.fullmatch(normalize_name(name)):
        return ""
    return re.sub("[._]", "-", name.strip().upper())


def get_tcga_patient(name: str) -> str:
    """Return the barcode of the patient, or an empty string if `name` is not a TCGA barcode."""
    return normalize_tcga_barcode(name)[:_TCGA_PATIENT_BARCODE_LENGTH]


def is_tcga_normal(name: str) -> bool:
    """Return whether `name` is the TCGA barcode of normal tissue or of a control."""
    return bool(_TCGA_NORMAL_TYPE_PATTERN.match(normalize_tcga_barcode(name), _TCGA_PATIENT_BARCODE_LENGTH))


def _match_tcga_barcodes(queries: Sequence[str], candidates: Sequence[str]) -> list[int]:
    """Match barcodes by prefix, since each starts with those of its patient and sample. Matches may be many-to-one."""
    index_by_barcode = {}
    indices_by_prefix = defaultdict(list)
    for index, barcode in enumerate(map(normalize_tcga_barcode, candidates)):
        index_by_barcode[barcode] = index
        for length in _TCGA_BARCODE_LENGTHS:
            if length < len(barcode):
                indices_by_prefix[barcode[:length]].append(index)
    index_by_barcode.pop("", None)

    indices = []
    for barcode in map(normalize_tcga_barcode, queries):
        # The most specific barcode is preferred: a longer one, and then the longest prefix.
        matches = [index_by_barcode[barcode]] if barcode in index_by_barcode else []
        if len(indices_by_prefix[barcode]) == 1:
            matches += indices_by_prefix[barcode]
        prefixes = [barcode[:length] for length in _TCGA_BARCODE_LENGTHS]
        matches += [index_by_barcode[prefix] for prefix in prefixes if prefix in index_by_barcode]
        same_tissue = (index for index in matches if is_tcga_normal(candidates[index]) == is_tcga_normal(barcode))
        indices.append(next(same_tissue, -1))
    return indices


def _match_tcga_aliquots(queries: Sequence[str], candidates: Sequence[str], indices: IndexArray) -> None:
    """Pair the barcodes that are still unmatched in `indices` one to one, by their longest common level."""
    for length in _TCGA_SHARED_LENGTHS:
        unused_by_prefix = defaultdict(list)
        for index in sorted(set(range(len(candidates))).difference(indices), key=candidates.__getitem__):
            unused_by_prefix[normalize_tcga_barcode(candidates[index])[:length]].append(index)
        for row in sorted(np.flatnonzero(indices < 0).tolist(), key=queries.__getitem__):
            prefix = normalize_tcga_barcode(queries[row])[:length]
            if len(prefix) == length and unused_by_prefix[prefix]:
                indices[row] = unused_by_prefix[prefix].pop(0)


@lru_cache(_CACHE_SIZE)
def _make_r_name(name: str) -> str:
    """Return the normalized result of R's `make.names`."""
    name = name.strip()
    prefix = "" if re.match(r"[^\W\d_]|\.(?!\d)", name) else "X"
    return normalize_name(prefix + re.sub(r"[^\w.]", ".", name))


def _normalize_integer(name: str) -> str:
    match = _INTEGER_PATTERN.fullmatch(normalize_name(name))
    return match[1] if match else name


@lru_cache(_CACHE_SIZE)
def _strip_directories(name: str) -> str:
    """Return the last component of a name that is clearly a path. A name such as "KO/1" is not one."""
    name = normalize_name(name)
    is_absolute = re.match("([a-z]:)?/", name)
    if "\\" in name or is_absolute or _FILE_SUFFIX_PATTERN.search(strip_compression_suffix(name)):
        return re.split(r"[/\\]", name)[-1]
    return name


@lru_cache(_CACHE_SIZE)
def _strip_file_suffixes(name: str) -> str:
    return strip_file_suffix(_strip_directories(name))


@lru_cache(_CACHE_SIZE)
def _unify_separators(name: str) -> str:
    return normalize_name(_INNER_SEPARATOR_PATTERN.sub("_", name))


@lru_cache(_CACHE_SIZE)
def _extract_geo_accession(name: str) -> str:
    """Return the accession with which GEO prefixes the names of a sample's files, or else the normalized name."""
    name = normalize_name(name)
    match = _GEO_ACCESSION_PATTERN.match(name)
    return match[0] if match else name

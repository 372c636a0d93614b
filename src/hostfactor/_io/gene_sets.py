"""Readers for gene sets: GMT files, and an ontology in OBO 1.2 or 1.4 with its gene annotations in GAF 2."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.files import find_single_file
from hostfactor._io.text import MAX_QUOTED_LENGTH, Line, LineReader, strip_cells

# Ontology terms with more genes, such as "metabolic process", are too general to describe a network.
MAX_GENES_PER_TERM = 500
_MIN_GAF_COLUMNS = 15
_OBO_TAGS = ("id", "name", "alt_id", "is_a", "relationship", "is_obsolete", "replaced_by")
# The value of an OBO tag extends up to a comment or a {name=value} modifier.
_OBO_VALUE_PATTERN = re.compile(r"(?:\\.|[^\\!{]|\{(?![^}]*=))*")
_EMPTY_DESCRIPTION_PATTERN = re.compile(r".?|na|n/a|none|null|https?://.*", re.IGNORECASE)
_ACCESSION_PATTERN = re.compile(r"[A-Z][-A-Z_]*[-:]\d+")  # For example GO:0051607 or R-HSA-164843.


@dataclass(frozen=True)
class GeneSets:
    """A collection of gene sets, as parallel lists of ids, names and member genes."""

    source: str
    terms: list[str]
    names: list[str]
    members: list[list[str]]


class _GeneSet(NamedTuple):
    term: str
    name: str
    members: list[str]


@dataclass
class _OntologyTerm:
    name: str = ""
    parents: list[str] = field(default_factory=list)  # By the relations is_a and part_of.


def read_gene_sets(paths: Sequence[Path]) -> list[GeneSets]:
    """Read one collection per GMT file, and one from all OBO and GAF files. Formats are detected from the content."""
    files: dict[str, dict[Path, list[Line]]] = {"gmt": {}, "obo": {}, "gaf": {}}
    for path in paths:
        lines = LineReader(find_single_file(path)).read_lines()
        if not lines:
            raise InputError(f"{path} is empty, so it contains no gene sets.")
        files[_detect_gene_set_format(lines)][path] = lines
    collections = [_parse_gmt(path, lines) for path, lines in files["gmt"].items()]
    ontology_paths = [*files["obo"], *files["gaf"]]
    if files["obo"] and files["gaf"]:
        source = " + ".join(path.name for path in ontology_paths)
        collections.append(_build_collection(source, _propagate_annotations(files["obo"], files["gaf"])))
    elif ontology_paths:
        raise InputError(
            f"{format_items(ontology_paths)}: an ontology (OBO) and its annotations (GAF) are needed together. "
            "Pass both."
        )
    return collections


def _detect_gene_set_format(lines: list[Line]) -> Literal["gmt", "obo", "gaf"]:
    first_record = next((line for _, line in lines if not line.startswith("!")), "")
    if first_record.startswith("format-version:") or any(line.strip() == "[Term]" for _, line in lines[:200]):
        return "obo"
    cells = first_record.split("\t")
    has_taxon = len(cells) >= _MIN_GAF_COLUMNS and cells[12].startswith("taxon:")
    _, first_line = lines[0]
    return "gaf" if has_taxon or re.match(r"!\s*gaf-version", first_line) else "gmt"


def _build_collection(source: str, gene_sets: Collection[_GeneSet]) -> GeneSets:
    return GeneSets(
        source=source,
        terms=[gene_set.term for gene_set in gene_sets],
        names=[gene_set.name for gene_set in gene_sets],
        members=[gene_set.members for gene_set in gene_sets],
    )


def read_gmt_members(path: Path) -> dict[str, list[str]]:
    """Read the genes of each set of a GMT file by the first cell of its line, whatever its description."""
    records = _parse_gmt_lines(path, LineReader(find_single_file(path)).read_lines())
    return {term: gene_set.members for term, gene_set in _index_by_term(path, records).items()}


def _parse_gmt(path: Path, lines: list[Line]) -> GeneSets:
    records = _parse_gmt_lines(path, lines)
    set_counts = Counter(description for _, description in {record[:2] for record in records.values()})
    # A description of all sets identifies none of them. Nor does a shared accession, such as PMID:26907218.
    shared_descriptions = {
        description
        for description, count in set_counts.items()
        if count > 1 and (len(set_counts) == 1 or _ACCESSION_PATTERN.fullmatch(description))
    }
    for line_number, (term, description, members) in records.items():
        if description in shared_descriptions or _EMPTY_DESCRIPTION_PATTERN.fullmatch(description):
            records[line_number] = _GeneSet(term=term, name=term, members=members)
        elif _ACCESSION_PATTERN.fullmatch(description) and not _ACCESSION_PATTERN.fullmatch(term):
            records[line_number] = _GeneSet(term=description, name=term, members=members)
    return _build_collection(path.name, _index_by_term(path, records).values())


def _parse_gmt_lines(path: Path, lines: list[Line]) -> dict[int, _GeneSet]:
    return {number: _parse_gmt_line(path, number, line) for number, line in lines if not line.startswith("#")}


def _index_by_term(path: Path, gene_set_by_line: dict[int, _GeneSet]) -> dict[str, _GeneSet]:
    """Return the sets by id. Raise if an id is repeated with other genes, or if no set has a gene."""
    gene_sets: dict[str, _GeneSet] = {}
    for line_number, gene_set in gene_set_by_line.items():
        if gene_set.term in gene_sets and set(gene_sets[gene_set.term].members) != set(gene_set.members):
            raise InputError(
                f"{path}, line {line_number}: the set {gene_set.term!r} is listed again, with other genes. Rename one."
            )
        gene_sets[gene_set.term] = gene_set
    if not any(gene_set.members for gene_set in gene_sets.values()):
        raise InputError(f"{path} lists no genes. In a GMT file they follow each set's name and description.")
    return gene_sets


def _parse_gmt_line(path: Path, line_number: int, line: str) -> _GeneSet:
    """Parse the tab-separated id, description and genes of one set."""
    cells = strip_cells(line.split("\t"))
    if '"' in line:  # A spreadsheet quotes a cell that contains a comma.
        cells = strip_cells(cell.removeprefix('"').removesuffix('"') for cell in cells)
    if len(cells) < 2 or not cells[0]:
        raise InputError(
            f"{path}, line {line_number}: a GMT line has a set's name, a description and its genes, separated by "
            f"tabs, but this is {line[:MAX_QUOTED_LENGTH]!r}."
        )
    term, description, *genes = cells
    return _GeneSet(term=term, name=description, members=list(filter(None, genes)))


def _propagate_annotations(obo_files: dict[Path, list[Line]], gaf_files: dict[Path, list[Line]]) -> list[_GeneSet]:
    """Return the gene set of each term, in which a gene also belongs to all ancestors of its terms (true path rule)."""
    terms, replacements = _parse_obo_files(obo_files.values())
    direct_annotations = _parse_gaf_files(gaf_files)
    genes_by_term: dict[str, set[str]] = defaultdict(set)
    for term_id, genes in direct_annotations.items():
        _add_to_ancestors(replacements.get(term_id, term_id), genes, terms, genes_by_term)
    gene_sets = [
        _GeneSet(term_id, terms[term_id].name or term_id, sorted(genes_by_term[term_id]))
        for term_id in sorted(genes_by_term)
        if len(genes_by_term[term_id]) <= MAX_GENES_PER_TERM
    ]
    if not gene_sets:
        raise InputError(
            f"{format_items(gaf_files)} annotates no term of {format_items(obo_files)} with 1 to {MAX_GENES_PER_TERM} "
            f"genes. The annotations are to {format_items(direct_annotations, 3) or 'nothing'}, and the ontology has "
            f"{format_items(terms, 3) or 'no terms'}."
        )
    return gene_sets


def _parse_obo_files(files: Iterable[list[Line]]) -> tuple[dict[str, _OntologyTerm], dict[str, str]]:
    """Return the terms that are not obsolete by id, and the current id of each alternative or replaced id."""
    terms: dict[str, _OntologyTerm] = {}
    replacements: dict[str, str] = {}
    for lines in files:
        is_term_stanza = False
        term_id = ""
        for _, line in lines:
            tag, _, raw_value = line.strip().partition(":")
            if tag.startswith("["):
                is_term_stanza = tag == "[Term]"
                term_id = ""
            if not is_term_stanza or tag not in _OBO_TAGS:
                continue
            value = re.sub(r"\\(.)", r"\1", _OBO_VALUE_PATTERN.findall(raw_value)[0]).strip()
            if tag == "id":
                term_id = value
                term = terms.setdefault(term_id, _OntologyTerm())
            elif not term_id or not value:
                continue
            elif tag == "name":
                term.name = value
            elif tag == "alt_id":
                replacements[value] = term_id
            elif tag == "replaced_by":
                replacements[term_id] = value
            elif tag == "is_obsolete" and value == "true":
                terms.pop(term_id, None)
            elif tag == "is_a" or (tag == "relationship" and value.split()[0] == "part_of"):
                term.parents.append(value.split()[-1])
    return terms, replacements


def _parse_gaf_files(files: dict[Path, list[Line]]) -> dict[str, set[str]]:
    """Return the symbols that are annotated directly to each term, without negated annotations."""
    genes_by_term: dict[str, set[str]] = defaultdict(set)
    for path, lines in files.items():
        for line_number, line in lines:
            if line.startswith("!"):
                continue
            cells = line.split("\t")
            if len(cells) < _MIN_GAF_COLUMNS:
                raise InputError(
                    f"{path}, line {line_number}: a GAF line has at least {_MIN_GAF_COLUMNS} columns, but "
                    f"{line[:MAX_QUOTED_LENGTH]!r} has {len(cells)}."
                )
            symbol, qualifiers, term_id = strip_cells(cells[2:5])
            if symbol and "NOT" not in qualifiers.upper().split("|"):
                genes_by_term[term_id].add(symbol)
    return genes_by_term


def _add_to_ancestors(
    term_id: str, genes: set[str], terms: dict[str, _OntologyTerm], genes_by_term: dict[str, set[str]]
) -> None:
    """Add `genes` to the set of a term and to those of its ancestors, by depth-first search.

    The search stops at a term that has the genes or is already too large, as the same then holds for its ancestors.
    """
    stack = [(term_id, genes)]
    while stack:
        current_id, current_genes = stack.pop()
        if current_id not in terms or len(genes_by_term[current_id]) > MAX_GENES_PER_TERM:
            continue
        if new_genes := current_genes - genes_by_term[current_id]:
            genes_by_term[current_id] |= new_genes
            stack += [(parent_id, new_genes) for parent_id in terms[current_id].parents]

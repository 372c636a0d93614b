"""Read published signatures: from text such as NAME=GENE,-GENE, from GMT files, and from tables of weights."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from hostfactor._data.name_matching import MISSING_LABELS, find_duplicates, split_words
from hostfactor._data.numbers import parse_number
from hostfactor._data.signatures import MINUS_SIGNS, Signature
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.formats import read_table
from hostfactor._io.gene_sets import read_gmt_members
from hostfactor._io.parsing import format_frame

# The accepted names of each column of a table, in order of precedence, without case or punctuation.
COLUMN_NAMES = {
    "gene": ("gene", "symbol", "genesymbol", "genename", "genes", "feature", "target", "geneid", "probe", "id"),
    "weight": ("weight", "weights", "coefficient", "coefficients", "coef", "beta", "estimate"),
    "direction": ("direction", "sign", "regulation"),
    "signature": ("signature", "signaturename", "set", "geneset", "task"),
    "class": ("highscoremeans", "class"),
}
DIRECTION_SIGNS = {
    **dict.fromkeys(("up", "upregulated", "+", "+1", "1", "1.0", "positive", "risk"), 1.0),
    **dict.fromkeys(("down", "dn", "downregulated", "-", "-1", "-1.0", "negative", "protective"), -1.0),
}
# The two halves of a signature in a GMT file, as in MSigDB's NAME_UP and NAME_DN.
_DIRECTED_SET_PATTERN = re.compile(r"(?P<name>.+?)[\s_.-]+(?:(?P<up>up)|dn|down)", re.IGNORECASE)


def read_signatures(source: Any) -> list[Signature]:
    """Convert the argument `signatures`, or the values of --signature.

    `source` is a path, text of the form NAME=GENE,-GENE, a list of those, a DataFrame that is laid out as a table
    file, or a mapping from names to lists of signed genes or to weights by gene.
    """
    if source is None:
        return []
    if isinstance(source, pd.DataFrame):
        frame = source.reset_index(drop=source.index.inferred_type == "integer")
        signatures = _parse_table(format_frame(frame), "signatures", "signature")
    elif isinstance(source, Mapping):
        signatures = [_convert_definition(str(name), definition) for name, definition in source.items()]
    else:
        items = source if isinstance(source, list | tuple) else [source]
        signatures = [signature for item in items for signature in _read_item(item)]
    duplicate_names = find_duplicates([signature.name for signature in signatures])
    if duplicate_names:
        raise InputError(f"Several signatures are named {format_items(duplicate_names)}. Rename one.")
    return signatures


def _convert_definition(name: str, definition: Any) -> Signature:
    """Convert comma-separated genes, a collection of genes, or weights by gene."""
    if isinstance(definition, str):
        return Signature.from_signed_genes(name, re.split(r"[,;]", definition))
    if isinstance(definition, Mapping | pd.Series):
        return Signature.from_weights(name, definition)
    if not isinstance(definition, Iterable):
        raise InputError(
            f"Signature {name!r} must be a list of genes, such as ['GBP5', '-KLF2'], or a dict of weights by gene; got "
            f"{definition!r}. For one weighted signature, pass {{'NAME': {{'GENE': weight}}}}."
        )
    return Signature.from_signed_genes(name, definition)


def _read_item(item: Any) -> list[Signature]:
    """Read a file or, if there is none of that name, text of the form NAME=GENE,-GENE."""
    if not isinstance(item, str | os.PathLike):
        raise InputError(f"signatures must be a dict by name, a path or a list of paths; got {type(item).__name__}.")
    path = Path(item).expanduser()
    if path.exists():
        if ".gmt" in [suffix.lower() for suffix in path.suffixes]:
            return _read_gmt(path)
        return _parse_table(read_table(path), str(path), path.name.partition(".")[0])
    name, _, genes = (part.strip() for part in str(item).partition("="))
    if not name or not genes:
        raise InputError(f"The signature {str(item)!r} is neither a file nor of the form NAME=GENE,-GENE.")
    return [_convert_definition(name, genes)]


def _read_gmt(path: Path) -> list[Signature]:
    """Combine each pair of sets NAME_UP and NAME_DN. The genes of any other set are up, unless they have a sign."""
    genes_by_name: dict[str, list[str]] = defaultdict(list)
    for term, members in read_gmt_members(path).items():
        match = _DIRECTED_SET_PATTERN.fullmatch(term)
        sign = "-" if match and not match["up"] else ""
        genes_by_name[match["name"] if match else term] += [sign + gene for gene in members]
    return [Signature.from_signed_genes(name, genes) for name, genes in genes_by_name.items() if genes]


def _parse_table(frame: pd.DataFrame, source_name: str, default_name: str) -> list[Signature]:
    """Parse a table of text with a row per gene, and optional columns of weights, directions and signature names."""
    table = _select_columns(frame, source_name)
    # The intercept of a regression changes no ranking.
    table = table[~table["gene"].str.fullmatch(r"\(?intercept\)?|", case=False)]
    if table.empty:
        raise InputError(f"{source_name} lists no genes.")
    names = table["signature"].mask(table["signature"] == "").ffill().fillna(default_name)
    try:
        return [_parse_rows(str(name), rows) for name, rows in table.groupby(names, sort=False)]
    except InputError as error:
        raise InputError(f"{source_name}: {error}") from error


def _select_columns(frame: pd.DataFrame, source_name: str) -> pd.DataFrame:
    """Select the columns of `COLUMN_NAMES`. An absent column, or a cell that marks a missing value, is blank."""
    columns = {"".join(split_words(str(name))): cells for name, cells in frame.items()}
    selected = {}
    for role, names in COLUMN_NAMES.items():
        selected[role] = next((columns[name] for name in names if name in columns), None)
    if selected["gene"] is None:
        # R writes row names under an empty column name.
        selected["gene"] = columns.get("", columns.get("index"))
    has_effects = selected["weight"] is not None or selected["direction"] is not None
    if selected["gene"] is None or (frame.shape[1] > 1 and not has_effects):
        raise InputError(
            f"{source_name} has the columns {format_items(frame.columns, 10)}. A table of signatures needs a column "
            "'gene', with 'weight' or 'direction', and 'signature' if there are several. Name a GMT file NAME.gmt."
        )
    table = pd.DataFrame(selected).fillna("")
    return table.mask(table.isin(list(MISSING_LABELS)), "")


def _parse_rows(name: str, rows: pd.DataFrame) -> Signature:
    """Parse the rows of one signature. Its weights take precedence over its directions."""
    signs = _parse_cells(rows, "direction", lambda text: DIRECTION_SIGNS.get(text.lower()))
    weights = _parse_cells(rows, "weight", _parse_weight)
    is_weighted = bool(weights.notna().any())
    if is_weighted and weights.min() >= 0:
        # The weights may be only magnitudes.
        weights *= signs.fillna(1)
    elif signs.notna().any() and not is_weighted:
        weights = signs
    elif not is_weighted:
        return replace(Signature.from_signed_genes(name, rows["gene"]), high_class=rows["class"].iloc[0] or None)
    is_given = weights.notna()
    pairs = zip(rows["gene"][is_given], weights[is_given], strict=True)
    return replace(
        Signature.from_pairs(name, pairs, is_weighted=is_weighted),
        high_class=rows["class"].iloc[0] or None,
        unscored_genes=tuple(rows["gene"][~is_given]),
    )


def _parse_cells(rows: pd.DataFrame, role: str, parse: Callable[[str], float | None]) -> pd.Series:
    """Convert the column `role` to numbers, with NaN for a blank cell."""
    values = rows[role].map(lambda text: parse(re.sub("|".join(MINUS_SIGNS), "-", text))).astype(float)
    invalid_rows = rows[values.isna() & (rows[role] != "")]
    if len(invalid_rows):
        row = invalid_rows.iloc[0]
        expected = "a number" if role == "weight" else "up or down, or 1 or -1"
        raise InputError(f"the {role} of {row['gene']!r} is {row[role]!r}, but must be {expected}.")
    return values


def _parse_weight(text: str) -> float | None:
    """Parse a coefficient. It has no digit groups, so a comma is a decimal mark."""
    return parse_number(text.replace(",", "."))

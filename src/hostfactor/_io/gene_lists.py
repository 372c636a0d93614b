"""Read a plain list of genes."""

import re
from pathlib import Path

from hostfactor._errors import InputError
from hostfactor._io.text import LineReader

# The human gene IDS and the mouse gene Ids are not headers.
_HEADER_PATTERN = re.compile(r"genes?|(genes?[ _.]?)?(symbols?|names?|id)|genes?[ _.]?ids|(?-i:ids|IDs)", re.IGNORECASE)


def read_gene_list(path: Path) -> list[str]:
    """Read genes from the lines of a text file, with or without a header, or from the cells of its only line.

    In a file of several lines, only the first column is read.
    """
    rows = [re.split(r"[\t,;]", line) for _, line in LineReader(path).read_lines() if not line.startswith("#")]
    cells = rows[0] if len(rows) == 1 else [row[0] for row in rows]
    genes = [cell.strip().strip('"') for cell in cells]
    if genes and _HEADER_PATTERN.fullmatch(genes[0]):
        del genes[0]
    genes = list(filter(None, genes))
    if not genes:
        raise InputError(f"{path} lists no genes. Write one gene on each line.")
    return genes

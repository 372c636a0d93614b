"""Limits on what a file may expand to or declare, which are checked before the memory is allocated.

Most are proportional to the size of the file on disk, so that a large file is read and a small one cannot be expensive.
"""

import zipfile
from pathlib import Path
from typing import NamedTuple

from hostfactor._errors import InputError

# A row of a table with a million cells or methylation probes in columns has up to 50 million characters.
MAX_LINE_LENGTH = 2**26
MAX_COLUMN_COUNT = 2_000_000
# A protein group or a taxonomic lineage has a name of up to several thousand characters.
MAX_COLUMN_NAME_LENGTH = 20_000
MAX_LEADING_COMMENT_COUNT = 100_000


class SizeLimit(NamedTuple):
    """A limit of `minimum`, or of `per_stored_byte` for each byte of the file on disk if that is more."""

    minimum: int
    per_stored_byte: int

    def compute_maximum(self, path: Path | zipfile.Path) -> int:
        return max(self.minimum, self.per_stored_byte * get_stored_size(path))

    def is_exceeded(self, path: Path | zipfile.Path, amount: int) -> bool:
        return amount > self.minimum and amount > self.compute_maximum(path)


# Expression tables compress by a factor of 3 to 10, and single-cell counts that are written in full by up to 100.
EXPANDED_BYTES = SizeLimit(minimum=2**28, per_stored_byte=200)
# Arrays have no row names between their zeros, and so compress better. Zeros alone reach a factor of 1,000 with gzip.
ARRAY_BYTES = SizeLimit(minimum=2**28, per_stored_byte=1000)
# Lines, ids, and the cells of workbooks and annotation tables each become a Python object of about 100 bytes.
OBJECT_COUNT = SizeLimit(minimum=4_000_000, per_stored_byte=10)


def get_stored_size(path: Path | zipfile.Path) -> int:
    """Return the number of bytes that a file, an archive member or a directory occupies on disk."""
    if isinstance(path, zipfile.Path):
        return path.root.getinfo(path.at).compress_size
    if path.is_dir():
        return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return path.stat().st_size


def check_expanded_size(path: Path | zipfile.Path, byte_count: int) -> None:
    """Raise if the decompressed content of `path`, of at least `byte_count` bytes, exceeds `EXPANDED_BYTES`."""
    if EXPANDED_BYTES.is_exceeded(path, byte_count):
        raise InputError(
            f"{path} expands to more than {_format_limit(path, EXPANDED_BYTES, 'bytes')}. If it is not damaged, "
            "decompress it first."
        )


def check_array_size(path: Path | zipfile.Path, description: str, byte_count: int) -> None:
    """Raise if the array that `description` names exceeds `ARRAY_BYTES`."""
    if ARRAY_BYTES.is_exceeded(path, byte_count):
        raise InputError(
            f"{path}: {description} would take {byte_count:,} bytes, which exceeds "
            f"{_format_limit(path, ARRAY_BYTES, 'bytes')}. If it is not damaged, save it as a sparse matrix or without "
            "compression."
        )


def check_object_count(path: Path | zipfile.Path, count: int, noun: str, remedy: str = "It may be damaged.") -> None:
    """Raise if `count` exceeds `OBJECT_COUNT`. `noun` is the plural of what is counted, such as "lines"."""
    if OBJECT_COUNT.is_exceeded(path, count):
        raise InputError(
            f"{path} has at least {count:,} {noun}, which exceeds {_format_limit(path, OBJECT_COUNT, noun)}. {remedy}"
        )


def check_line_count(path: Path | zipfile.Path, line_count: int) -> None:
    check_object_count(path, line_count, "lines", "If it is not damaged, decompress it first.")


def _format_limit(path: Path | zipfile.Path, limit: SizeLimit, unit: str) -> str:
    return f"the limit of {limit.compute_maximum(path):,} {unit} for a file of {get_stored_size(path):,} bytes"

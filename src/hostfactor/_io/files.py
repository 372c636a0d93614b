"""Access to input files, directories and archives, with all failures reported as `InputError`."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from xopen import xopen

from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.limits import check_expanded_size, check_line_count

type InputPath = Path | zipfile.Path

_SIGNATURE_BYTES = 512
_SCAN_BLOCK_BYTES = 2**22
# Most tables expand by less than this factor, and so are decompressed only once.
_MAX_UNMEASURED_EXPANSION = 20
# A zip archive with one of these members is an Excel or OpenDocument workbook.
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}
_HIDDEN_FILE_PREFIXES = (".", "~$", "__MACOSX")


@contextmanager
def translate_read_errors(path: InputPath, format_name: str) -> Iterator[None]:
    """Convert exceptions to `InputError`. Parsing libraries raise exceptions of any type for a damaged file."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file.") from error
    except PermissionError as error:
        raise InputError(f"{path}: permission to read the file was denied.") from error
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as {format_name}; it may be damaged or truncated ({error})."
        ) from error


def measure_expanded_size(path: InputPath) -> int:
    """Return the size of the decompressed content, without storing it. Raise as soon as it exceeds a limit."""
    byte_count = 0
    line_count = 0
    with path.open("rb") as file, xopen(file, "rb", threads=0) as stream:
        while block := stream.read(_SCAN_BLOCK_BYTES):
            byte_count += len(block)
            line_count += block.count(b"\n")
            check_expanded_size(path, byte_count)
            check_line_count(path, line_count)
    return byte_count


class LimitedStream:
    """The decompressed content of `file`, whose whole size is checked once its expansion ratio is unusually high.

    Decompression is much faster than parsing, so an oversized file is rejected before most of it is parsed.
    """

    def __init__(self, path: InputPath, file: IO[bytes], stream: IO[bytes]) -> None:
        self._path = path
        self._file = file
        self._stream = stream
        self._byte_count = 0
        self._is_measured = False

    def read(self, size: int) -> bytes:
        block = self._stream.read(size)
        self._byte_count += len(block)
        if not self._is_measured and self._byte_count > _MAX_UNMEASURED_EXPANSION * self._file.tell():
            measure_expanded_size(self._path)
            self._is_measured = True
        return block


@contextmanager
def open_decompressed(path: InputPath) -> Iterator[LimitedStream]:
    """Open a file as a binary stream, and decompress it if its content is compressed."""
    with path.open("rb") as file, xopen(file, "rb", threads=0) as stream:
        yield LimitedStream(path, file, stream)


def read_decompressed(path: InputPath) -> bytearray:
    """Return the whole decompressed content of a file."""
    content = bytearray()
    with open_decompressed(path) as stream:
        while block := stream.read(_SCAN_BLOCK_BYTES):
            content += block
    return content


def read_signature(path: InputPath) -> bytes:
    """Return the first bytes of the decompressed content, which identify a binary format."""
    with translate_read_errors(path, "a file"):
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a directory or a pipe, not a file.")
        with open_decompressed(path) as stream:
            return stream.read(_SIGNATURE_BYTES)


def is_zarr_store(path: InputPath) -> bool:
    """Return whether `path` is the root directory of a Zarr store of version 2 or 3."""
    return path.is_dir() and any((path / name).exists() for name in ("zarr.json", ".zgroup"))


def list_contained_files(path: Path) -> list[InputPath] | None:
    """List the files in a directory or zip archive recursively, without hidden ones. Return None for other paths."""
    with translate_read_errors(path, "a directory or a zip archive"):
        if path.is_dir():
            return None if is_zarr_store(path) else list(_walk_directory(path))
        is_archive = path.suffix.lower() == ".zip" or (path.is_file() and zipfile.is_zipfile(path))
        if not is_archive:
            return None
        archive = zipfile.ZipFile(path)
        if _WORKBOOK_MEMBERS.intersection(archive.namelist()):
            return None
        check_expanded_size(path, sum(member.file_size for member in archive.infolist()))
        # zipfile.Path.iterdir would scan all members for each directory.
        member_parts = sorted({tuple(name.split("/")) for name in archive.namelist() if not name.endswith("/")})
        root = zipfile.Path(archive)
        return [
            root / "/".join(parts)
            for parts in member_parts
            if not any(part.startswith(_HIDDEN_FILE_PREFIXES) for part in parts)
        ]


def find_single_file(path: Path) -> InputPath:
    """Return `path`, or the only file in it if it is a directory or a zip archive."""
    files = list_contained_files(path)
    if files is None:
        return path
    if len(files) != 1:
        raise InputError(
            f"{path} is a directory or an archive with {format_items(files) or 'no files'}. Pass one table."
        )
    return files[0]


def _walk_directory(directory: Path) -> Iterator[Path]:
    for entry in sorted(directory.iterdir(), key=str):
        if entry.name.startswith(_HIDDEN_FILE_PREFIXES):
            continue
        if entry.is_dir():
            yield from _walk_directory(entry)
        else:
            yield entry


def select_layer(path: InputPath, layer_names: Sequence[str], requested: str | None) -> str:
    """Return the name of the matrix or quantity to read: the `requested` one, or by default the first."""
    if requested is None:
        return layer_names[0] if layer_names else ""
    if requested in layer_names:
        return requested
    for name in layer_names:
        if name.lower() == requested.lower():
            return name
    if not layer_names:
        raise InputError(f"{path} has no layer {requested!r}. It has no layers.")
    raise InputError(f"{path} has no layer {requested!r}. Choose one of {format_items(layer_names, 20)} with --layer.")


def check_no_layer(path: InputPath, requested: str | None) -> None:
    """Raise if a layer is requested from a file that has only one matrix."""
    select_layer(path, [], requested)

"""Result files: TSV tables, and output directories that are updated transactionally under a file lock.

An output directory may also contain the user's files. A manifest lists the files that hostfactor wrote, with their
checksums, so that any other file, or one that the user has since modified, is never overwritten or removed.
"""

import csv
import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain, groupby
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
from xopen import xopen

from hostfactor._atomic_files import check_regular_file, translate_write_errors, write_atomically
from hostfactor._data.sample_ids import strip_compression_suffix
from hostfactor._errors import InputError
from hostfactor._formatting import format_items

# Text that a spreadsheet would evaluate as a formula. Labels that consist only of signs, such as -/-, are excluded.
FORMULA_PATTERN = re.compile(r"\s*(=.|[-+@].*\w)", re.DOTALL)
SIGNED_NUMBER_PATTERN = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# Most text cells repeat a few values, such as the names of networks, so their formatted text is cached.
_MAX_CACHED_CELLS = 2**16
# Floats are converted in batches of this many values, so that a large table is not copied whole.
_FLOAT_BATCH_VALUES = 2**20

MANIFEST_NAME = ".hostfactor.json"
LOCK_NAME = ".hostfactor.lock"
_STAGING_PREFIX = ".partial-"
# Predictions have a separate manifest, because a new fit in the same directory must not remove them.
_PREDICTION_MANIFEST_NAME = ".hostfactor-predict.json"
_PREDICTION_LOCK_NAME = ".hostfactor-predict.lock"
_PREDICTION_STAGING_PREFIX = ".scoring-"

type ManifestEntry = tuple[str, str]  # A file name and its SHA-256 checksum.


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """Write `frame` as TSV, or as CSV if `path` ends in .csv. A further suffix such as .gz compresses it.

    The index is omitted, floats have 6 significant digits, and missing values are blank.
    """
    # DataFrame.to_csv and csv.writer process floats one at a time, which takes several times as long.
    separator = "," if strip_compression_suffix(path.name).lower().endswith(".csv") else "\t"
    format_text = lru_cache(_MAX_CACHED_CELLS, typed=True)(partial(_format_text_cell, separator))
    is_float = [dtype.kind == "f" for dtype in frame.dtypes]
    fragments: list[Iterable[str]] = []
    for is_float_group, columns in groupby(range(frame.shape[1]), key=is_float.__getitem__):
        if is_float_group:
            fragments.append(_format_float_rows(frame.iloc[:, list(columns)], separator))
        else:
            fragments += [map(format_text, frame.iloc[:, column].tolist()) for column in columns]
    rows = chain([map(format_text, frame.columns)], zip(*fragments, strict=True))
    with _open_text_atomically(path) as stream:
        stream.writelines(f"{separator.join(row)}\n" for row in rows)


def write_rows(path: Path, rows: Iterable[Iterable[str]], separator: str = "\t") -> None:
    """Write rows of formatted cells atomically, as delimited UTF-8 text."""
    with _open_text_atomically(path) as stream:
        csv.writer(stream, delimiter=separator, lineterminator="\n").writerows(rows)


@contextmanager
def _open_text_atomically(path: Path) -> Iterator[TextIO]:
    with (
        write_atomically(path) as temporary_path,
        xopen(temporary_path, "wt", threads=0, encoding="utf-8", newline="") as stream,
    ):
        yield stream


def _format_float_rows(frame: pd.DataFrame, separator: str) -> Iterator[str]:
    template = separator.join(["%.6g"] * frame.shape[1])
    batch_rows = _FLOAT_BATCH_VALUES // frame.shape[1] + 1
    for start in range(0, len(frame), batch_rows):
        batch = frame.iloc[start : start + batch_rows].to_numpy(dtype=np.float64, na_value=np.nan)
        for row in batch + 0.0:  # Adding zero converts -0 to 0.
            line = template % tuple(row.tolist())
            yield line.replace("nan", "")


def _format_text_cell(separator: str, value: object) -> str:
    """Escape `value`, and quote it as in RFC 4180 if it contains `separator`, a quote or a newline."""
    text = escape_cell(value)
    if separator in text or '"' in text or "\n" in text:
        return '"' + text.replace('"', '""') + '"'
    return text


def escape_cell(value: object) -> str:
    """Format a value as a cell, with an apostrophe before text that would allow formula injection."""
    if pd.isna(value):
        return ""
    text = f"{value:.6g}" if isinstance(value, float | np.floating) else str(value).replace("\r", "\n")
    if FORMULA_PATTERN.match(text) and not SIGNED_NUMBER_PATTERN.fullmatch(text):
        return f"'{text}"
    return text


def unescape_cell(text: str) -> str:
    """Remove the apostrophe that `escape_cell` added, if any."""
    if text.startswith("'") and escape_cell(text[1:]) == text:
        return text[1:]
    return text


@contextmanager
def lock_output_directory(path: Path, names: Collection[str] = ()) -> Iterator[None]:
    """Lock `path` against other runs. Raise if it is not writable, or if a user's file has one of `names`."""
    with _lock_directory(path, LOCK_NAME, _STAGING_PREFIX, blocking=False):
        with translate_write_errors(path):
            _check_name_conflicts(path, names, _find_managed_files(path))
        yield


@contextmanager
def stage_output_directory(path: Path, *, keep: Collection[str] = ()) -> Iterator[Path]:
    """Yield a staging directory, whose files replace the previous results in `path` if no exception is raised.

    Previous results that are not written again are removed, except for those named in `keep`.
    """
    with lock_output_directory(path), _create_staging_directory(path, _STAGING_PREFIX) as staging_directory:
        yield staging_directory
        with translate_write_errors(path):
            managed_files = _find_managed_files(path)
            _check_name_conflicts(path, [file.name for file in staging_directory.iterdir()], managed_files)
            stale_names = managed_files.keys() - set(keep)
            _commit_files(staging_directory, path / MANIFEST_NAME, list(managed_files.items()), stale_names)


def check_output_file(path: Path) -> None:
    """Raise unless `path` is absent, empty, or an unmodified file that `stage_output_file` wrote."""
    with translate_write_errors(path):
        check_regular_file(path)
        target = path.resolve()
        if not target.exists() or target.stat().st_size == 0:
            return
        if (target.name, _compute_checksum(target)) not in _read_manifest(target.parent / _PREDICTION_MANIFEST_NAME):
            raise InputError(
                f"{path} exists, and is not an unmodified prediction file from hostfactor. Choose another name, or "
                "remove the file."
            )


@contextmanager
def stage_output_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a prediction file, which replaces `path` if no exception is raised."""
    target = path.resolve()  # A symbolic link is kept, and its target is replaced.
    directory = target.parent
    manifest_path = directory / _PREDICTION_MANIFEST_NAME
    with (
        _lock_directory(directory, _PREDICTION_LOCK_NAME, _PREDICTION_STAGING_PREFIX, blocking=True),
        _create_staging_directory(directory, _PREDICTION_STAGING_PREFIX) as staging_directory,
    ):
        yield staging_directory / target.name
        check_output_file(path)
        with translate_write_errors(path):
            entries = [entry for entry in _read_manifest(manifest_path) if (directory / entry[0]).exists()]
            _commit_files(staging_directory, manifest_path, entries, stale_names=())


@contextmanager
def _lock_directory(path: Path, lock_name: str, staging_prefix: str, *, blocking: bool) -> Iterator[None]:
    """Create and lock `path`, and remove the staging directories of killed runs, whose locks the OS has released."""
    from filelock import FileLock, Timeout  # Slow to import.

    with translate_write_errors(path):
        created_directories = _create_writable_directory(path)
        lock = FileLock(path.resolve() / lock_name, is_singleton=True)
        try:
            lock.acquire(blocking=blocking)
        except Timeout:
            raise InputError(f"Another run is writing to {path}. Wait for it, or choose another directory.") from None
    try:
        if lock.lock_counter == 1:
            for stale_directory in filter(Path.is_dir, path.glob(f"{staging_prefix}*")):
                shutil.rmtree(stale_directory, ignore_errors=True)
        yield
    finally:
        with suppress(OSError):
            # A failed run must not leave an empty directory behind.
            if created_directories and [file.name for file in path.iterdir()] == [lock_name]:
                (path / lock_name).unlink()
                for directory in created_directories:
                    directory.rmdir()
        lock.release()


def _create_writable_directory(path: Path) -> list[Path]:
    """Create `path`, test that it is writable, and return the directories that were created, innermost first."""
    directories = [path, *path.absolute().parents]
    existing_ancestor = next(directory for directory in directories if directory.exists())
    if not existing_ancestor.is_dir():
        raise InputError(
            f"{existing_ancestor} is a file, so results cannot be written to {path}. Choose another directory."
        )
    missing_directories = [directory for directory in directories if not directory.exists()]
    path.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path).close()
    return missing_directories


@contextmanager
def _create_staging_directory(path: Path, prefix: str) -> Iterator[Path]:
    with translate_write_errors(path), tempfile.TemporaryDirectory(prefix=prefix, dir=path) as staging_directory:
        yield Path(staging_directory)


def _commit_files(
    staging_directory: Path, manifest_path: Path, previous_entries: list[ManifestEntry], stale_names: Collection[str]
) -> None:
    """Move the staged files to the directory of `manifest_path`, remove the stale ones, and update the manifest."""
    directory = manifest_path.parent
    checksums = {file.name: _compute_checksum(file) for file in staging_directory.iterdir()}
    # The manifest lists both versions while the files move, so that a run killed here does not block the next one.
    _write_manifest(manifest_path, [*previous_entries, *checksums.items()], staging_directory)
    for name in checksums:
        (staging_directory / name).replace(directory / name)
    for name in set(stale_names) - checksums.keys():
        (directory / name).unlink()
    superseded_names = {*stale_names, *checksums}
    kept_entries = [(name, checksum) for name, checksum in previous_entries if name not in superseded_names]
    _write_manifest(manifest_path, [*kept_entries, *checksums.items()], staging_directory)


def _check_name_conflicts(path: Path, names: Collection[str], managed_names: Collection[str]) -> None:
    """Raise if writing one of `names` in `path` would overwrite a user's file."""
    unmanaged_paths = [path / name for name in names if name not in managed_names]
    if conflicts := sorted(file.name for file in unmanaged_paths if file.exists() or file.is_symlink()):
        raise InputError(
            f"{path} already contains {format_items(conflicts)}, which hostfactor did not write or which was modified "
            "since. Move the conflicting files, or choose another directory."
        )


def _write_manifest(manifest_path: Path, entries: list[ManifestEntry], staging_directory: Path) -> None:
    temporary_path = staging_directory / manifest_path.name
    temporary_path.write_text(json.dumps({"files": sorted(entries)}), encoding="utf-8")
    temporary_path.replace(manifest_path)


def _read_manifest(manifest_path: Path) -> set[ManifestEntry]:
    """Return the entries of a manifest. If it is missing or invalid, every file is treated as the user's."""
    try:
        return {(name, checksum) for name, checksum in json.loads(manifest_path.read_bytes())["files"]}
    except FileNotFoundError, ValueError, KeyError, TypeError:
        return set()


def _find_managed_files(path: Path) -> dict[str, str]:
    """Return the checksums of the files in `path` that are unmodified since hostfactor wrote them, by file name."""
    entries = _read_manifest(path / MANIFEST_NAME)
    names = {name for name, _ in entries}
    files = [file for file in path.iterdir() if file.name in names and file.is_file()]
    return dict(entries.intersection((file.name, _compute_checksum(file)) for file in files))


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()

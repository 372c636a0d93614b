"""Atomic replacement of a file, so that a failure never leaves a partial file."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hostfactor._errors import InputError


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError, such as a full disk or a missing permission, to an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot write to this path ({error.strerror or error}).") from error


def check_regular_file(path: Path) -> None:
    """Raise if `path` exists and is not a regular file."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a directory or a device. Specify the name of an output file.")


@contextmanager
def write_atomically(path: Path | str) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, which replaces `path` if no exception is raised."""
    path = Path(path)
    with translate_write_errors(path):
        check_regular_file(path)
        target = path.resolve()  # A symbolic link is kept, and its target is replaced.
        target.parent.mkdir(parents=True, exist_ok=True)
        # The suffix is kept, because writers such as numpy.savez depend on it.
        temporary_path = target.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
        try:
            yield temporary_path
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)

"""Atomic replacement of a file."""

import pytest

from hostfactor._atomic_files import write_atomically
from hostfactor._errors import InputError


def test_file_is_replaced_only_on_success(tmp_path):
    path = tmp_path / "model.npz"
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    (tmp_path / "default_mode").touch()
    assert path.stat().st_mode == (tmp_path / "default_mode").stat().st_mode


def test_directory_is_not_replaced(tmp_path):
    with pytest.raises(InputError, match="is a directory"), write_atomically(tmp_path):
        pass

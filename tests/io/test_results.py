"""Result tables, and transactional updates of output directories."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from hostfactor._errors import InputError
from hostfactor._io.results import (
    MANIFEST_NAME,
    lock_output_directory,
    stage_output_directory,
    stage_output_file,
    write_table,
)


def write_results(directory, contents, keep=()):
    with stage_output_directory(directory, keep=keep) as staging_directory:
        for name, text in contents.items():
            (staging_directory / name).write_text(text)


def write_prediction(path, text):
    with stage_output_file(path) as temporary_path:
        temporary_path.write_text(text)


def check_directory(directory, names):
    with lock_output_directory(directory, names):
        pass


def read_contents(directory):
    return {file.name: file.read_text() for file in directory.iterdir() if not file.name.startswith(".hostfactor")}


def test_rerun_removes_only_unmodified_stale_results(tmp_path):
    write_results(tmp_path, {"a": "1", "stale": "1", "kept": "1", "edited": "1"})
    (tmp_path / "notes").write_text("user")
    (tmp_path / "edited").write_text("user")
    write_results(tmp_path, {"a": "2"}, keep=["kept"])
    assert read_contents(tmp_path) == {"a": "2", "kept": "1", "notes": "user", "edited": "user"}
    write_results(tmp_path, {"a": "3"})
    assert "kept" not in read_contents(tmp_path)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_failed_run_changes_nothing(tmp_path, error):
    write_results(tmp_path / "old", {"a": "1"})
    for name in ("old", "new"):
        with pytest.raises(error), stage_output_directory(tmp_path / name) as staging_directory:
            (staging_directory / "a").write_text("2")
            raise error
    assert read_contents(tmp_path / "old") == {"a": "1"}
    assert not (tmp_path / "new").exists()


def test_conflicting_user_file_raises(tmp_path):
    (tmp_path / "b").write_text("user")
    with pytest.raises(InputError, match="'b', which hostfactor did not write"):
        check_directory(tmp_path, ["a", "b"])
    with pytest.raises(InputError, match="'b'"):
        write_results(tmp_path, {"a": "1", "b": "1"})
    assert read_contents(tmp_path) == {"b": "user"}


def test_invalid_manifest_is_treated_as_empty(tmp_path):
    write_results(tmp_path, {"a": "1"})
    (tmp_path / MANIFEST_NAME).write_text("[1")
    write_results(tmp_path, {"b": "1"})
    assert read_contents(tmp_path) == {"a": "1", "b": "1"}


def test_locking_leaves_no_directory_and_raises_for_a_file(tmp_path):
    check_directory(tmp_path / "parent" / "out", ["a"])
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "parent").touch()
    with pytest.raises(InputError, match="is a file"):
        check_directory(tmp_path / "parent" / "out", ["a"])


def test_concurrent_run_raises_until_the_first_is_killed_and_then_removes_its_staging_directory(tmp_path):
    script = (
        "import sys, pathlib\n"
        "from hostfactor._io.results import stage_output_directory\n"
        "with stage_output_directory(pathlib.Path(sys.argv[1])) as staging_directory:\n"
        "    (staging_directory / 'a').write_text('partial')\n"
        "    print(flush=True)\n"
        "    input()"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first_run:
        first_run.stdout.readline()
        with pytest.raises(InputError, match="Another run is writing"):
            write_results(tmp_path, {"a": "2"})
        assert len(list(tmp_path.glob(".partial-*/a"))) == 1
        first_run.kill()
    write_results(tmp_path, {"a": "2"})
    assert read_contents(tmp_path) == {"a": "2"}


def test_prediction_replaces_only_an_unmodified_prediction_or_an_empty_file(tmp_path):
    (tmp_path / "p").touch()
    for name, text in (("p", "1"), ("edited", "1"), ("p", "2")):
        write_prediction(tmp_path / name, text)
    for name in ("metadata", "edited"):
        (tmp_path / name).write_text("user")
        with pytest.raises(InputError, match="not an unmodified prediction"):
            write_prediction(tmp_path / name, "3")
    write_results(tmp_path, {"a": "1"})
    assert read_contents(tmp_path) == {"p": "2", "metadata": "user", "edited": "user", "a": "1"}


def test_number_formatting(tmp_path):
    frame = pd.DataFrame({"gene": ["nanog", None], "a": [-1.23456789, np.nan], "b": [1e-9, -0.0], "n": [1234567, -2]})
    write_table(tmp_path / "t.tsv", frame)
    assert (tmp_path / "t.tsv").read_text() == "gene\ta\tb\tn\nnanog\t-1.23457\t1e-09\t1234567\n\t\t0\t-2\n"


@pytest.mark.parametrize(("name", "separator"), [("t.tsv", "\t"), ("t.CSV", ",")])
def test_formulas_are_escaped_and_other_text_is_unchanged(tmp_path, name, separator):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"]
    plain_texts = ["HLA-A", "-1.5", "-", "+/-", "a,b", "a\tb", 'say "x"', "two\nlines", "guéri"]
    write_table(tmp_path / name, pd.DataFrame({"=id": formulas + plain_texts, "x": 1.0}))
    parsed = pd.read_csv(tmp_path / name, sep=separator, dtype=str)
    assert parsed["'=id"].tolist() == ["'" + cell for cell in formulas] + plain_texts


def test_table_without_rows_has_a_header(tmp_path):
    write_table(tmp_path / "t.csv", pd.DataFrame({"gene": [], "x": []}))
    assert (tmp_path / "t.csv").read_text() == "gene,x\n"


@pytest.mark.parametrize(("name", "separator"), [("a.tsv.gz", "\t"), ("a.CSV.gz", ","), ("a.csv", ","), ("a", "\t")])
def test_table_has_the_separator_and_compression_that_its_name_denotes(tmp_path, name, separator):
    frame = pd.DataFrame({"a,\tb": ['say "x"', "two\nlines", "a,\tb"], "x": [0.5, None, -1e-7], "n": [1, 2, 3]})
    write_table(tmp_path / name, frame)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / name, sep=separator), frame)

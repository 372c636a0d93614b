"""Property tests: tables that pandas writes are read back exactly, and arbitrary text raises only InputError."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hostfactor._errors import InputError
from hostfactor._io.reader import read_dataset
from tests.support.reading import assert_view_equal, get_genes, get_values


def make_name_strategy(prefix):
    names = st.text("abXY019 -_.,;'\"éµ", max_size=5).map(lambda text: f"{prefix}{text}z")
    return st.lists(names, min_size=1, max_size=6, unique=True)


@st.composite
def draw_frame(draw):
    sample_ids = draw(make_name_strategy("s"))
    genes = draw(make_name_strategy("g"))
    numbers = st.floats(allow_infinity=False, allow_nan=False, width=32) | st.integers(0, 9999) | st.just(np.nan)
    values = draw(arrays(np.float32, (len(sample_ids), len(genes)), elements=numbers))
    return pd.DataFrame(values, index=pd.Index(sample_ids, name="sample"), columns=pd.Index(genes, name="gene"))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("round_trips")


def assert_round_trip(path, frame):
    dataset = read_dataset(path, known_genes=list(frame.columns))
    assert_view_equal(dataset, sample_ids=list(frame.index), genes=list(frame.columns), values=frame.to_numpy())


@pytest.mark.slow
@settings(max_examples=100)
@given(
    frame=draw_frame(),
    transpose=st.booleans(),
    separators=st.sampled_from(["\t.", ",.", ";,", " ."]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_terminator=st.sampled_from(["\n", "\r\n"]),
    name=st.sampled_from(["t.txt", "t.txt.gz"]),
)
def test_delimited_text(directory, frame, transpose, separators, quoting, encoding, line_terminator, name):
    separator, decimal = separators
    if separator == " ":
        quoting = csv.QUOTE_ALL  # R quotes too. Unquoted names with commas would be ambiguous.
    table = frame.T if transpose else frame
    text = table.to_csv(sep=separator, decimal=decimal, quoting=quoting, lineterminator=line_terminator, na_rep="NA")
    content = text.encode(encoding)
    (directory / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert_round_trip(directory / name, frame)


@pytest.mark.parametrize(("name", "writer"), [("t.parquet", "to_parquet"), ("t.xlsx", "to_excel")])
@given(frame=draw_frame(), transpose=st.booleans())
def test_binary_formats(directory, name, writer, frame, transpose):
    if writer == "to_excel":
        pytest.importorskip("python_calamine")
    getattr(frame.T if transpose else frame, writer)(directory / name)
    assert_round_trip(directory / name, frame)


@settings(max_examples=150)
@given(
    prefix=st.sampled_from(["", "gene,a,b\nA,1,2\n", "#1.2\n1\t1\n", "!Series_x\n!series_matrix_table_begin\n"]),
    tokens=st.lists(st.sampled_from([*'\n\n\t,,; "#ab12.', "gene", "NA", "inf"]), max_size=20),
    is_metadata=st.booleans(),
)
def test_arbitrary_text_is_read_or_raises_input_error(directory, prefix, tokens, is_metadata):
    path = directory / "arbitrary.txt"
    path.write_text(prefix + "".join(tokens))
    valid_path = directory / "valid.csv"
    valid_path.write_text("gene,a,b\nA,1,2\n")
    try:
        dataset = read_dataset(valid_path, path) if is_metadata else read_dataset(path)
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert get_values(dataset).shape == (len(dataset.views[0].sample_ids), len(get_genes(dataset)))

"""R files, which R wrote with r_objects/make.R."""

from pathlib import Path

import numpy as np
import pytest

from hostfactor._errors import InputError
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from hostfactor._outcomes import parse_survival_target
from tests.support.reading import assert_view_equal, get_genes, get_values

pytest.importorskip("rdata")
FIXTURES_DIRECTORY = Path(__file__).with_name("r_objects")
COUNTS = np.array([[1, 2, 3], [4, np.nan, 6]])


@pytest.mark.parametrize(
    "name",
    [
        *("matrix.rds", "transposed.rds", "ascii.rds", "data_frame.rds", "tibble.rds", "list.rds", "workspace.RData"),
        *("sparse.rds", "sparse_triplets.rds", "sparse_rows.rds", "dense_s4.rds"),
    ],
)
def test_table_with_metadata_from_r(name):
    dataset = read_dataset(FIXTURES_DIRECTORY / name, FIXTURES_DIRECTORY / "sheet.rds")
    assert dataset.get_sample_ids() == ["s1", "s2"]
    assert get_genes(dataset) == ["g1", "g2", "g3"]
    assert parse_column(dataset, "age") == ["30", None]
    values = get_values(dataset)
    np.testing.assert_array_equal(values.toarray() if name.startswith("sparse") else values, COUNTS)


@pytest.mark.parametrize("name", ["se.rds", "ranged.rds", "eset.rds"])
def test_bioconductor_object_contains_metadata_and_symbols(name):
    dataset = read_dataset(FIXTURES_DIRECTORY / name)
    assert_view_equal(dataset, sample_ids=["s1", "s2"], values=COUNTS)
    assert parse_column(dataset, "status") == ["well", "sick"]
    assert parse_column(dataset, "age") == ["30", None]
    assert dataset.source.gene_annotations["symbol"].to_dict() == {"g1": "TP53", "g2": "IL6", "g3": "MX1"}


def test_dates_durations_and_surv_columns_keep_their_meaning():
    dataset = read_dataset(FIXTURES_DIRECTORY / "matrix.rds", FIXTURES_DIRECTORY / "clinical.rds")
    assert parse_column(dataset, "visit") == ["2020-02-10", None]
    assert parse_column(dataset, "drawn") == ["2020-02-10 08:30:00", None]
    assert parse_column(dataset, "interval") == ["40 days", None]
    assert parse_column(dataset, "scaled") == ["-1", "1"]
    survival = parse_survival_target(["t", "e"], *(parse_column(dataset, f"os.{name}") for name in ("time", "status")))
    assert survival.values == [(5.5, 1), (7, 0)]
    with pytest.raises(InputError, match=r"'2020-02-10' for sample 's1'.*A date is not a number"):
        parse_survival_target(["visit", "e"], parse_column(dataset, "visit"), [0, 1])


def test_layer_selects_an_assay():
    assert_view_equal(read_dataset(FIXTURES_DIRECTORY / "se.rds", layer="doubled"), values=2 * COUNTS)


@pytest.mark.parametrize(("name", "message"), [("seurat.rds", "contains 'Seurat'"), ("unnamed.rds", "lacks the names")])
def test_unsupported_object_raises_with_export_instructions(name, message):
    with pytest.raises(InputError, match=f"{message}.*saveRDS"):
        read_dataset(FIXTURES_DIRECTORY / name)

"""The join of TCGA's samples to the rows of their patients."""

import numpy as np
import pandas as pd
import pytest

from hostfactor._data.sample_ids import match_samples
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from tests.support.command_line import read_tsv, run_command

PATIENT_ROWS = "bcr_patient_barcode,stage,age\nTCGA-A1-0001,I,50\nTCGA-A1-0002,II,60\n"


@pytest.fixture
def read_samples(write_file):
    """Return a function that reads samples, which are given by the end of their barcodes, with the outcome `stage`."""

    def read_files(suffixes, metadata):
        header = ",".join(f"TCGA-A1-{suffix}" for suffix in suffixes)
        path = write_file(f"gene,{header}\nA{',1' * len(suffixes)}\n")
        return read_dataset(path, write_file(metadata, "metadata.csv"), outcome_names=["Stage"])

    return read_files


@pytest.mark.parametrize("normal_suffix", ["0001-11", "0001-11A", "0001.10a", "0001-14A-11R-A901-07", "0001-20A"])
def test_normal_tissue_gets_the_covariates_of_its_patient_but_not_the_outcome(read_samples, normal_suffix):
    dataset = read_samples(["0001-01A", normal_suffix, "0002-06A", "0002-03B"], PATIENT_ROWS)
    assert parse_column(dataset, "stage") == ["I", None, "II", "II"]
    assert parse_column(dataset, "age") == ["50", "50", "60", "60"]
    assert parse_column(dataset, "patient") == ["TCGA-A1-0001"] * 2 + ["TCGA-A1-0002"] * 2


def test_study_of_only_normal_tissue_gets_the_outcomes_of_its_patients(read_samples):
    assert parse_column(read_samples(["0001-11A", "0002-10A"], PATIENT_ROWS), "stage") == ["I", "II"]


@pytest.mark.parametrize("barcode", ["TCGA-A1-0001-11", "TCGA-A1-0001-11A", "TCGA-A1-0001-11A-11R"])
def test_row_of_the_sample_takes_precedence_over_that_of_its_patient(read_samples, barcode):
    dataset = read_samples(["0001-01A", "0001-11A", "0002-01A"], f"{PATIENT_ROWS}{barcode},normal,50\n")
    assert parse_column(dataset, "stage") == ["I", "normal", "II"]


def test_samples_with_their_own_rows_are_grouped_by_patient(read_samples):
    dataset = read_samples(["0001-01A", "0001-11A"], "id,stage\nTCGA-A1-0001-01,I\nTCGA-A1-0001-11,normal\n")
    assert parse_column(dataset, "patient") == ["TCGA-A1-0001"] * 2
    dataset = read_samples(["0001-01A", "0001-11A", "0002-11A"], "PATIENT_ID,SAMPLE_ID,stage\nP1,TCGA-A1-0001-01,I\n")
    assert parse_column(dataset, "PATIENT_ID") == ["P1", "P1", "TCGA-A1-0002"]


def test_view_of_patients_is_not_joined_to_normal_tissue():
    assert match_samples(["TCGA-A1-0001-11A", "TCGA-A1-0001-01A"], ["TCGA-A1-0001"]).tolist() == [-1, 0]
    assert match_samples(["TCGA-A1-0001"], ["TCGA-A1-0001-11A"]).tolist() == [-1]


@pytest.mark.slow
def test_normal_tissue_is_not_evaluated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients = [f"TCGA-A1-{index:04}" for index in range(24)]
    tumors = [f"{patient}-01A" for patient in patients]
    normals = [f"{patient}-11A" for patient in patients[:8]]
    rng = np.random.default_rng(0)
    values = rng.normal(8, 2, (40, 1)) + rng.normal(0, 0.4, (40, 32))
    values[:10, :24:2] += 2
    genes = pd.Index([f"G{index}" for index in range(40)], name="gene")
    pd.DataFrame(values, index=genes, columns=tumors + normals).to_csv("expression.csv")
    pd.DataFrame({"barcode": patients, "grade": ["high", "low"] * 12}).to_csv("clinical.csv", index=False)
    run_command("cv expression.csv --samples clinical.csv --outcome grade --folds 3 --jobs 1 --out model")
    predictions = read_tsv("model/predictions.tsv")
    assert predictions["true(grade)"].dropna().index.tolist() == tumors
    assert predictions.loc[normals, "fold"].tolist() == predictions.loc[tumors[:8], "fold"].tolist()

"""Joining of sample metadata by id, and parsing of its columns."""

import pytest

from hostfactor._errors import InputError
from hostfactor._io.merging import concatenate_cohorts
from hostfactor._io.metadata import get_column_names, parse_column
from hostfactor._io.reader import read_dataset
from tests.support.reading import get_diagnostic_codes, get_diagnostic_message


@pytest.fixture
def read_with_metadata(write_file):
    def read_files(metadata, sample_ids="s1,s2,s3"):
        return read_dataset(write_file(f"gene,{sample_ids}\nA,1,2,3\nB,4,5,6\n"), write_file(metadata, "metadata.csv"))

    return read_files


@pytest.mark.parametrize(
    "metadata",
    [
        "sample,y\ns3,c\ns1,a\ns2,b\n",
        "y\tage\tGEO\nc\t1\ts3\na\t2\ts1\nb\t3\ts2\n",
        '"y"\n"s3" "c"\n"s1" "a"\n"s2" "b"\n',
        "Our patients\n\nsample, Y \ns3,c\ns1, a\ns2,b\ns2,b\n",
        "Who,,What\nsample,age,y\ns3,1,c\ns1,2,a\ns2,3,b\n",
        "sample,y,note\ns3,c\ns1,a,moved; twice\ns2,b\n",
        "sample,y,kind,\ns3,c,patient,\ns1,a,control,\ns2,b,control,\n",
        "#Tube\tArm\n#STRING\tSTRING\n#1\t1\nTUBE\tY\ns3\tc\ns1\ta\ns2\tb\n",
        "Our patients, second batch\nsample,y\ns3,c\ns1,a\ns2,b\n",
        "Study A, second batch\ntube,y\ns3,c\ns1,a\ns2,b\n",
        "Sample, arm, and more\nsample,y\ns3,c\ns1,a\ns2,b\n",
        "tube,y,kind\ns3,c,patient\ns1,a,patient\ns2,b,control\n",
        "sample,y,drug\ns3,c,x\ns1,a,x\ns1,'--,z\ns2,b,x\ns2,B,z\n",
        "file,y\nD:\\runs\\s3.raw,c\nD:\\runs\\s1.raw,a\nD:\\runs\\s2.raw,b\n",
        "sample,y,u,v,w\ns3,c,,,\ns1,a,,,\ns2,b,,,\n",
    ],
)
def test_samples_are_joined_by_id(read_with_metadata, metadata):
    assert parse_column(read_with_metadata(metadata), "y") == ["a", "b", "c"]


def test_inexact_and_unmatched_ids_are_reported(read_with_metadata):
    dataset = read_with_metadata("id,y\n7,a\n1-b,b\nlost,c\n", sample_ids="X1.b,X007,new")
    assert dataset.get_sample_ids() == ["X1.b", "X007", "new"]
    assert parse_column(dataset, "y") == ["b", "a", None]
    expected_excerpts = {
        "inexact_sample_ids": "'X007 = 7'",
        "samples_without_metadata": "'new'",
        "metadata_rows_without_sample": "'lost'",
    }
    assert get_diagnostic_codes(dataset) == list(expected_excerpts)
    for code, excerpt in expected_excerpts.items():
        assert excerpt in get_diagnostic_message(dataset, code)


def test_row_numbers_are_not_numeric_ids(read_with_metadata):
    dataset = read_with_metadata(",mouse,y\n1,3,c\n2,1,a\n3,4,d\n", sample_ids="1,2,3")
    assert parse_column(dataset, "y") == ["a", None, "c"]


def test_row_numbers_of_sorted_metadata_are_not_ids(read_with_metadata):
    dataset = read_with_metadata(",mouse,y\n2,0,a\n0,1,b\n1,2,c\n", sample_ids="0,1,2")
    assert parse_column(dataset, "y") == ["a", "b", "c"]


def test_patient_row_matches_all_their_samples_unless_samples_are_listed(read_with_metadata):
    sample_ids = "TCGA-A1-0001-01A-11R,TCGA.A1.0001.11A.11R,TCGA-A1-0002-01A-11R"
    dataset = read_with_metadata("barcode,y\nTCGA-A1-0002,b\nTCGA-A1-0001,a\n", sample_ids)
    assert parse_column(dataset, "y") == ["a", "a", "b"]
    assert parse_column(dataset, "patient") == ["TCGA-A1-0001", "TCGA-A1-0001", "TCGA-A1-0002"]
    metadata = "PATIENT_ID,SAMPLE_ID,y\nTCGA-A1-0001,TCGA-A1-0001-01,a\nTCGA-A1-0002,TCGA-A1-0002-01,b\n"
    assert parse_column(read_with_metadata(metadata, sample_ids), "y") == ["a", None, "b"]


def test_labels_are_normalized(read_with_metadata):
    dataset = read_with_metadata("sample;y;dose;drug\ns1;Sick;1,5;None\ns2;sick ;2;NA\ns3;sick;;x,y\n")
    assert get_column_names(dataset) == ["sample", "y", "dose", "drug"]
    assert parse_column(dataset, "y") == ["sick"] * 3
    assert parse_column(dataset, "dose") == ["1,5", "2", None]
    assert parse_column(dataset, "drug") == ["None", None, "x,y"]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ("sample,label\np1,a\np2,b\n", "The samples are 's1'.* has 'p1', 'p2'"),
        ("sample,label\ns1,a\ns2,b\ns1,b\n", "lines 2, 4: the sample 's1'"),
        ("tumour,normal,label\ns1,s2,a\ns2,s1,b\n", "both contain sample ids"),
        ("sample,lable\ns1,a\n", "Did you mean 'lable'"),
        ("sample,Label,LABEL\ns1,a,b\n", "several columns"),
        ("sample,label\ns1,a\ns2,#REF!\n", r"'#REF!' for sample 's2' \(line 3\)"),
        ("sample,label\n", "no rows"),
        ("sample,label\ns1,EU\ns2,NA\ns3,NA\n", "'NA' is ambiguous: it may be a class like 'EU'"),
    ],
)
def test_invalid_metadata_raises(read_with_metadata, metadata, message):
    with pytest.raises(InputError, match=rf"metadata\.csv.*{message}"):
        parse_column(read_with_metadata(metadata), "label")


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_columns_that_differ_in_case_stay_separate_in_several_cohorts(read_with_metadata, order):
    cohorts = {
        "a": read_with_metadata("sample,Status,status\ns1,ill,alive\ns2,ill,alive\ns3,ill,alive\n"),
        "b": read_with_metadata("sample,status\ns4,dead\ns5,dead\ns6,dead\n", "s4,s5,s6"),
    }
    dataset = concatenate_cohorts({name: cohorts[name] for name in order})
    row = dataset.get_sample_ids().index("s1")
    assert (parse_column(dataset, "Status")[row], parse_column(dataset, "status")[row]) == ("ill", "alive")

"""The exports of qPCR instruments and of Olink's software, and column names that declare a scale."""

import csv
import io

import numpy as np
import pytest

from hostfactor._errors import InputError
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from tests.support.reading import assert_view_equal, get_diagnostic_message

SETTINGS = "* Block Type = 96-Well Block\n* Chemistry = TAQMAN\n\n"
SETUP = "Well,Sample Name,Target Name,Task\n1,s1,A,UNKNOWN\n2,s1,A,UNKNOWN\n"
CURVES = "Well,Cycle,Target Name,Rn,Delta Rn\n" + "".join(f"1,{cycle},A,0.5,0.1\n" for cycle in range(120))
RESULTS = (
    "Well,Sample Name,Target Name,Task,Cт,Cт Mean,Cт SD\n"
    "1,s1,A,UNKNOWN,20.250,20.5,0.3\n2,s1,A,UNKNOWN,20.750,20.5,0.3\n"
    "3,s1,B,UNKNOWN,Undetermined\n4,s1,B,UNKNOWN,Undetermined\n5,s2,A,UNKNOWN,22.000,22\n6,s2,B,UNKNOWN,30.000,30\n"
    "7,s2,B,UNKNOWN,Undetermined,30\n8,,A,NTC,Undetermined\n9\n\nAnalysis Type,Singleplex\nEndogenous Control,B\n"
)
SECTIONS = f"{SETTINGS}[Sample Setup]\n{SETUP}\n[Amplification Data]\n{CURVES}\n[Results]\n{RESULTS}\n[Melt]\n{CURVES}"
OLINK = """Study 1,Olink NPX Signature 1.5
NPX data
Panel,Inflammation,Inflammation,Inflammation,Inflammation,Inflammation,Inflammation
Assay,IL8,VEGFA,Inc Ctrl 1,Plate ID,QC Warning,QC Deviation from median
Uniprot ID,P10145,P15692,-,,,Inc Ctrl
OlinkID,OID00471,OID00472,,,,

s1,5.125,10.5,9,plate1,Pass,0.1
s2,-0.25,No Data,9,plate2,Warning,0.2
CONTROL_SAMPLE_AS,9,9,9,plate1,Pass,0.1

LOD,1.1,1.2
Missing Data freq.,0%,50%
Normalization,IPC,IPC
"""


def convert_to_workbook(text_by_worksheet):
    pytest.importorskip("python_calamine")
    workbook = pytest.importorskip("openpyxl").Workbook()
    for name, text in text_by_worksheet.items():
        worksheet = workbook.create_sheet(name)
        for row in csv.reader(io.StringIO(text)):
            worksheet.append([float(cell) if cell.replace(".", "").lstrip("-").isdigit() else cell for cell in row])
    stream = io.BytesIO()
    workbook.save(stream)
    return stream.getvalue()


@pytest.mark.parametrize(
    "make_content",
    [
        lambda: SECTIONS,
        lambda: SECTIONS.replace(",", "\t").replace("\n", "\r\n"),
        lambda: SECTIONS.replace(",", "\t").replace(".", ","),
        lambda: convert_to_workbook({"Amplification Data": CURVES, "Results": "Block Type,96\n" * 40 + "\n" + RESULTS}),
    ],
    ids=["commas", "tabs", "decimal commas", "Excel"],
)
def test_results_section_is_averaged_over_the_wells_that_amplified(write_file, make_content):
    dataset = read_dataset(write_file(make_content()))
    assert_view_equal(dataset, sample_ids=["s1", "s2"], genes=["A", "B"], values=[[20.5, 40], [22, 30]])
    assert dataset.views[0].scale == "ct"


def test_blank_cq_of_bio_rad_is_not_detected(write_file):
    rows = "A01,A,Unkn,s1,NaN\nA02,B,Unkn,s1,20\nA03,B,Unkn,s2,21\n"
    dataset = read_dataset(write_file("Well,Target,Content,Sample,Cq\n" + rows))
    assert_view_equal(dataset, values=[[40, 20], [np.nan, 21]])


def test_wells_of_different_conditions_are_not_averaged(write_file):
    with pytest.raises(InputError, match="the wells of 'p1: A' differ in 'Day'"):
        read_dataset(write_file("Sample,Day,Target,Ct\np1,0,A,20\np1,7,A,25\n"))


def test_wide_table_of_cts_may_have_replicates_and_controls(write_file):
    rows = "s1,A1,20,15\ns1,A2,21,Undetermined\nNTC,A3,38,39\ns2,A4,22,16\n"
    dataset = read_dataset(write_file("Sample,Well,IFIT1,ACTB\n" + rows))
    assert_view_equal(dataset, sample_ids=["s1", "s2"], values=[[20.5, 15], [22, 16]])


@pytest.mark.parametrize(
    "table",
    [
        "Sample,Ct_A,Ct_B\nWater1,20,15\nDrug1,22,16\nWater2,38,39\nNTC,38,39\n",
        "Sample,Target,Ct\nWater1,A,20\nDrug1,A,22\nWater2,A,38\nNTC,A,38\nWater1,B,15\n",
    ],
    ids=["wide", "long"],
)
def test_water_is_a_sample_only_if_the_metadata_list_it(write_file, tmp_path, table):
    metadata_path = tmp_path / "metadata.csv"
    metadata_path.write_text("sample,group\nWater1,vehicle\nDrug1,drug\nNTC,\n")
    assert read_dataset(write_file(table), metadata_path).get_sample_ids() == ["Water1", "Drug1"]


def test_discordant_replicates_are_reported(write_file):
    dataset = read_dataset(write_file("Sample,Target,Ct\ns1,A,20\ns1,A,25\ns1,B,20\ns1,B,20.5\n"))
    assert get_diagnostic_message(dataset, "discordant_replicate_wells").count("'s1: ") == 1


@pytest.mark.parametrize(
    ("name", "scale"),
    [
        *((name, "ct") for name in ("Ct", "Cq", "dCt", "ΔCt", "∆Ct", "Delta Ct", "ΔΔCt", "ddCq", "ΔCT")),
        *((name, "log") for name in ("-ΔΔCt", "−ΔCt", "-dCt", "neg_dCt", "40-Ct")),
        *((name, "linear") for name in ("2^-ΔΔCt", "2^(-ddCt)")),
    ],
)
@pytest.mark.parametrize(
    "template",
    [
        "sample,gene,{0}\ns1,A,1\ns1,B,2\ns2,A,3\ns2,B,4\n",
        "sample,A ({0}),B ({0})\ns1,1,2\ns2,3,4\n",
        "gene,s1 {0},s2 {0}\nA,1,3\nB,2,4\n",
    ],
    ids=["long", "genes", "samples"],
)
def test_column_name_declares_the_scale_and_direction(write_file, template, name, scale):
    dataset = read_dataset(write_file(template.format(name)))
    assert_view_equal(dataset, values=[[1, 2], [3, 4]])
    assert dataset.views[0].scale == scale


@pytest.mark.parametrize("header", ["gene,CT_1,CT_2", "gene,Ct_1,Ct_2", "sample,DCT,CTSD", "gene,s1_Ct,s2"])
def test_names_that_resemble_ct_declare_nothing(write_file, header):
    assert read_dataset(write_file(f"{header}\nA,1,3\nB,2,4\n")).views[0].scale is None


def test_layer_selects_a_difference_of_cts(write_file):
    path = write_file("Sample,Target,ΔΔCt,-ΔΔCt,Ct\ns1,A,1,-1,20\n")
    assert_view_equal(read_dataset(path), values=[[20]])
    dataset = read_dataset(path, layer="-ΔΔCt")
    assert_view_equal(dataset, values=[[-1]])
    assert dataset.views[0].scale == "log"


@pytest.mark.parametrize(
    "make_content",
    [lambda: OLINK, lambda: OLINK.replace(",", ";").replace(".", ","), lambda: convert_to_workbook({"NPX": OLINK})],
    ids=["commas", "decimal commas", "Excel"],
)
def test_olink_wide_export(write_file, make_content):
    dataset = read_dataset(write_file(make_content()))
    assert_view_equal(dataset, sample_ids=["s1", "s2"], genes=["IL8", "VEGFA"], values=[[5.125, 10.5], [-0.25, np.nan]])
    assert dataset.views[0].scale == "log"
    assert parse_column(dataset, "Plate ID") == ["plate1", "plate2"]


@pytest.mark.parametrize(("value_name", "class_name"), [("CP", "target"), ("count", "assay")])
def test_wide_table_with_the_column_names_of_a_long_one_is_rejected(write_file, value_name, class_name):
    path = write_file(f"sample,ALB,{value_name},{class_name}\ns1,1,2,a\ns2,3,4,b\ns3,5,6,b\n")
    with pytest.raises(InputError, match=f"only one row per sample.*rename the column '{class_name}'"):
        read_dataset(path)


def test_text_row_of_a_plexset_table_applies_to_each_sample_of_a_lane(write_file):
    path = write_file("CodeClass,Name,L1,L2\nsite,,a,b\nEndogenous1s,A,1,2\nEndogenous2s,A,3,4\n")
    assert parse_column(read_dataset(path), "site") == ["a", "a", "b", "b"]

"""Every measurement is read, whatever its name and the other samples in its file, and no metadata become genes."""

import numpy as np
import pandas as pd
import pytest

from hostfactor._errors import InputError
from hostfactor._io.merging import concatenate_cohorts
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from tests.support.command_line import read_tsv, run_command
from tests.support.reading import assert_view_equal, get_genes, get_values

PANELS = {
    "mouse": ["Tnf", "Ifng", *(f"Cxcl{index}" for index in range(40)), "Actb", "Gapdh"],
    "metabolites": ["Glucose", "Lactate", *(f"X-{11000 + index}" for index in range(40)), "uric acid", "creatinine"],
    "fly": ["rin", "dpp", *(f"CG{index}" for index in range(40)), "timeless", "white"],
    "bacteria": ["rpoB", "deaD", *(f"yab{index}" for index in range(40)), "DeaD", "lacZ"],
    "proteins": ["Albumin", "Natriuretic peptides B", "B", *(f"P{index}" for index in range(40)), "Fc receptor"],
}


def make_table(genes, n_samples=6):
    """Return log values with samples in rows."""
    rng = np.random.default_rng(0)
    values = rng.normal(8, 2, len(genes)) + rng.normal(0, 0.3, (n_samples, len(genes)))
    sample_ids = pd.Index([f"s{index}" for index in range(n_samples)], name="sample")
    return pd.DataFrame(values.round(2), index=sample_ids, columns=pd.Index(genes, name="gene"))


@pytest.fixture(params=["rows", "columns"])
def write_table(request, write_file):
    """Return a function that writes a table of samples x genes in either orientation."""
    return lambda table: write_file((table.T if request.param == "rows" else table).to_csv())


@pytest.mark.parametrize("panel", PANELS)
def test_no_gene_is_excluded_for_the_form_of_its_name(write_table, panel):
    table = make_table(PANELS[panel])
    assert_view_equal(read_dataset(write_table(table)), genes=PANELS[panel], values=table)


@pytest.mark.parametrize("name", ["label", "RIN", "Weight", "days_ill", "OS.time", "days_to_death", "Age (years)"])
@pytest.mark.parametrize("position", [0, 20, 44])
def test_clinical_variable_is_not_a_gene(write_table, name, position):
    table = make_table(PANELS["mouse"])
    table.insert(position, name, range(6))
    dataset = read_dataset(write_table(table))
    assert get_genes(dataset) == PANELS["mouse"]
    assert list(map(float, parse_column(dataset, name))) == list(range(6))


@pytest.mark.parametrize(("column_name", "requested_name"), [("tnf", "tnf"), ("Tnf %", "Tnf %"), ("Titer", "titer")])
def test_requested_column_does_not_displace_a_gene_with_a_similar_name(write_table, column_name, requested_name):
    table = make_table(PANELS["mouse"]).assign(**{column_name: range(6)})
    dataset = read_dataset(write_table(table), requested_columns=[requested_name])
    assert get_genes(dataset) == PANELS["mouse"]
    assert list(map(float, parse_column(dataset, requested_name))) == list(range(6))


def test_gene_keeps_its_row_if_the_format_has_metadata_of_its_name(write_file):
    path = write_file("#1.3\n2\t2\t0\t1\nid\ta\tb\nTP53\tmutant\twild\nTP53\t5\t6\nIL6\t1\t2\n")
    dataset = read_dataset(path, requested_columns=["TP53"])
    assert get_genes(dataset) == ["TP53", "IL6"]
    assert parse_column(dataset, "TP53") == ["mutant", "wild"]


def test_measurement_that_the_metadata_repeat_stays_unless_it_is_requested(write_file, write_table):
    table = make_table(["IL6", "KRAS_mut", "CRP", "shrinkage"])
    path = write_table(table)
    metadata_path = write_file(table.drop(columns="IL6").to_csv(), "metadata.csv")
    assert get_genes(read_dataset(path, metadata_path)) == ["IL6", "KRAS_mut", "CRP"]
    assert get_genes(read_dataset(path, metadata_path, requested_columns=["CRP"])) == ["IL6", "KRAS_mut"]
    assert get_genes(read_dataset(path, metadata_path, known_genes=list(table))) == list(table)


@pytest.mark.parametrize("name", ["LPS_30_min", "SD_rat1", "total_RNA", "Max", "relapse", "week_post_3"])
def test_no_sample_is_excluded_for_a_word_in_its_name(write_file, name):
    table = make_table(PANELS["mouse"]).rename(index={"s5": name})
    assert read_dataset(write_file(table.T.to_csv())).get_sample_ids() == list(table.index)


def test_summary_columns_are_not_samples(write_file):
    table = make_table(PANELS["mouse"]).T
    path = write_file(table.assign(mean_ctrl=table.mean(axis=1), max_ctrl=table.max(axis=1)).to_csv())
    for has_independent_samples in (False, True):
        assert read_dataset(path, has_independent_samples=has_independent_samples).get_sample_ids() == list(table)


@pytest.mark.slow
def test_outlying_sample_is_predicted_alone_and_among_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = make_table(PANELS["mouse"], n_samples=20)
    status = pd.Series(["case", "control"] * 10, index=table.index, name="status")
    table.loc[status == "case", table.columns[:10]] += 2
    table.to_csv("train.csv")
    status.to_csv("metadata.csv")
    run_command("fit train.csv --samples metadata.csv --outcome status --out model")
    new_table = table.T.assign(biopsy=table.iloc[0, ::-1].to_numpy())
    new_table.to_csv("new.csv")
    run_command("predict model new.csv --out predictions.tsv")
    assert read_tsv("predictions.tsv").index.tolist() == list(new_table)


@pytest.mark.parametrize("label", ["Undetermined", "UNDETERMINED", "Undet.", "No Ct", "No Cq"])
def test_undetermined_ct_is_the_last_cycle(write_table, label):
    table = (make_table(["A", "B", "C"]) + 20).astype(object)
    expected = table.copy()
    for cells in [(slice(None), "B"), (slice("s0", "s3"), "C")]:
        table.loc[cells] = label
        expected.loc[cells] = 40
    dataset = read_dataset(write_table(table))
    assert_view_equal(dataset, genes=["A", "B", "C"], values=expected)
    assert dataset.views[0].scale == "ct"


def test_undetermined_ct_in_other_formats(write_file, tmp_path):
    write_file("A\tUndetermined\nB\t20\n", "s1.txt")
    write_file("A\t30\nB\t21\n", "s2.txt")
    datasets = [read_dataset(tmp_path), read_dataset(write_file("gene;s1;s2\nA;Undet.;30,0\nB;20;21\n"))]
    frame = pd.DataFrame({"sample": ["s1", "s2"], "A": ["Undetermined", "30"], "B": [20, 21]})
    datasets.append(read_dataset(write_file(frame.to_parquet())))
    for dataset in datasets:
        assert_view_equal(dataset, values=[[40, 20], [30, 21]])
        assert dataset.views[0].scale == "ct"


@pytest.mark.parametrize(
    ("content", "expected_scale"),
    [
        ("Sample Name,Target Name,CT\ns1,A,20\ns2,A,21\n", "ct"),
        ("sample,gene,Cq\ns1,A,20\ns2,A,21\n", "ct"),
        ("sample,IL6_Ct,TNF Ct\ns1,20,21\n", "ct"),
        ("gene,CT_1,CT_2\nA,20,21\n", None),
        ("gene,Ct_1,Ct_2\nA,20,21\n", None),
    ],
)
def test_column_names_declare_cts(write_file, content, expected_scale):
    dataset = read_dataset(write_file(content))
    assert dataset.views[0].scale == expected_scale
    assert concatenate_cohorts({"a": dataset, "b": dataset}).views[0].scale == expected_scale


def test_undetermined_among_other_quantities_raises(write_file):
    with pytest.raises(InputError, match="its values are not Cts"):
        read_dataset(write_file("gene,s1,s2\nA,Undetermined,3000\nB,500,800\n"))


@pytest.mark.parametrize("label", ["ND", "n.d.", "<LOD", "BLOQ", "not detected"])
def test_mostly_undetected_marker_is_not_an_annotation(write_table, label):
    table = make_table(["A", "B"]).astype(object)
    table.loc["s0":"s4", "B"] = label
    with pytest.raises(InputError, match="If it means not detected, write 0"):
        read_dataset(write_table(table))


@pytest.mark.parametrize(
    ("alone", "together"),
    [
        ("Protein.Group,s1\nA,5\nB,6\n", "Protein.Group,s1,s2\nA,5,1\nB,6,2\nC,,3\n"),
        (
            "Run,Protein.Group,PG.MaxLFQ\ns1,A,5\ns1,B,6\n",
            "Run,Protein.Group,PG.MaxLFQ\ns1,A,5\ns1,B,6\ns2,A,1\ns2,C,3\n",
        ),
    ],
    ids=["matrix", "report"],
)
def test_protein_that_diann_omits_is_undetected_alone_and_among_others(write_file, alone, together):
    for content in (alone, together):
        dataset = read_dataset(write_file(content), known_genes=["A", "B", "C"])
        assert get_genes(dataset) == ["A", "B", "C"]
        assert get_values(dataset)[0].tolist() == [5, 6, 0]
    assert get_genes(read_dataset(write_file(alone), known_genes=["A", "X", "Y"])) == ["A", "B"]

"""Small files with synthetic values, in the layouts of pipelines and data portals."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import hostfactor
from hostfactor._errors import InputError
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from hostfactor.cli._inputs import read_cohorts
from hostfactor.cli._options import ColumnOptions, FileOptions
from hostfactor.cli._roles import assign_roles, list_model_columns
from hostfactor.cli.app import app
from tests.support.reading import assert_view_equal, get_diagnostic_message, get_genes, get_values

CASES_DIRECTORY = Path(__file__).with_name("cases")
REQUIRED_MODULES = {".rds": "rdata", ".RData": "rdata", ".h5": "h5py"}


@pytest.fixture
def run_case(tmp_path, monkeypatch):
    """Return a function that runs a command in the directory of a case. OUT stands for a temporary directory."""

    def run_command(case, command, expected_exit_code=0):
        monkeypatch.chdir(CASES_DIRECTORY / case)
        arguments = [argument.replace("OUT", str(tmp_path)) for argument in command.split()]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == expected_exit_code, result.output
        return result

    return run_command


@pytest.mark.parametrize(
    ("file", "n_genes", "first_gene", "first_value"),
    [
        ("cbioportal-clinical-header/data_mrna.txt", 40, "IFIT1", 8.45),
        ("gdc-clinical-repeated-rows/expression.tsv", 40, "IFIT1", 8.45),
        ("illumina-avg-signal/non-normalized.txt", 40, "ILMN_9000000", 349.7),
        ("illumina-geo-pval/non-normalized.txt", 40, "ILMN_9000000", 349.7),
        ("lfq-zero-is-missing/lfq.tsv", 40, "IFIT1", 34970630),
        ("maxquant-protein-groups/proteinGroups.txt", 38, "Q90000", 34970630),
        ("mofa-long/long.tsv", 40, "IFIT1", 8.45),
        ("nanostring-controls/ncounter.csv", 40, "IFIT1", 350),
        ("nfcore-gene-name/salmon.merged.gene_counts.tsv", 40, "ENSG00000900000", 350),
        ("olink-long/npx.csv", 30, "IFIT1", 0.45),
        ("piped-gene-ids/counts.tsv", 40, "IFIT1|3000", 350),
        ("rds-matrix/counts.rds", 40, "IFIT1", 350),
        ("rds-matrix/counts.RData", 40, "IFIT1", 350),
        ("salmon-quant-folder/quants", 40, "IFIT1", 350),
        ("second-id-column/expression.tsv", 40, "IFIT1", 8.45),
        ("tcga-barcode-to-patient/counts.tsv", 40, "IFIT1", 350),
        ("tenx-mtx/matrix.mtx", 40, "IFIT1", 350),
        ("tenx-mtx/feature_bc_matrix.h5", 40, "IFIT1", 350),
        ("tenx-mtx", 40, "IFIT1", 350),
    ],
)
def test_values_and_labels(file, n_genes, first_gene, first_value):
    path = CASES_DIRECTORY / file
    if path.suffix in REQUIRED_MODULES:
        pytest.importorskip(REQUIRED_MODULES[path.suffix])
    for metadata_path in (None, *path.parent.glob("*sample*.t*")):
        dataset = read_dataset(path, metadata_path)
        assert get_values(dataset).shape == (12, n_genes)
        assert get_genes(dataset)[0] == first_gene
        assert get_values(dataset)[0, 0] == np.float32(first_value)
        if metadata_path is not None:
            assert parse_column(dataset, "status") == ["ctrl", "case"] * 6


@pytest.mark.parametrize("file", ["lfq-zero-is-missing/lfq.tsv", "maxquant-protein-groups/proteinGroups.txt"])
def test_zero_intensity_stays_zero(file):
    (view,) = read_dataset(CASES_DIRECTORY / file).views
    assert view.values[1, 0] == 0
    assert not np.isnan(view.values).any()
    assert view.scale == "linear"


def test_placeholders_are_missing_in_categorical_and_numeric_columns():
    directory = CASES_DIRECTORY / "not-available-label"
    dataset = read_dataset(directory / "expression.tsv", directory / "samples.tsv", requested_columns=["status"])
    assert parse_column(dataset, "status") == ["ctrl", "case"] * 4 + ["ctrl", None, None, None]
    months = parse_column(dataset, "months")
    assert months[0] == "3.5"
    assert months.count(None) == 3
    message = get_diagnostic_message(dataset, "missing_value_placeholders")
    assert "3 samples have no 'status', as '[Not Available]'" in message


def test_count_with_excel_date_format_raises():
    pytest.importorskip("python_calamine")
    with pytest.raises(InputError, match=r"line 2, column 'S01'.*Clear the cell's date format"):
        read_dataset(CASES_DIRECTORY / "excel-date-formatted-count/counts.xlsx")


@pytest.mark.parametrize(
    ("case", "file", "sample_id"),
    [
        ("gdc-star-counts-one-sample", "one.star_gene_counts.tsv", "one"),
        ("htseq-one-sample", "new.htseq.txt", "new"),
        ("nanostring-rcc", "new.RCC", "N01"),
    ],
)
def test_single_sample_file_is_read_and_predicted(run_case, tmp_path, case, file, sample_id):
    values = get_values(read_dataset(CASES_DIRECTORY / case / file))
    assert values.shape == (1, 40)
    assert values[0, 0] == 1305
    assert "1 sample(s)" in run_case(case, f"fit {file} --out OUT/model", expected_exit_code=2).stderr
    run_case(case, "fit train.tsv --samples samples.tsv --outcome status --out OUT/model")
    assert "absent" not in run_case(case, f"predict OUT/model {file} --out OUT/p.tsv").stderr
    predictions = pd.read_csv(tmp_path / "p.tsv", sep="\t")
    assert predictions.iloc[:, :2].to_numpy().tolist() == [[sample_id, "case"]]


@pytest.mark.parametrize(
    ("case", "arguments", "network_name"),
    [
        ("lfq-zero-is-missing", "lfq.tsv", "type I interferon response"),
        ("nfcore-gene-name", "salmon.merged.gene_counts.tsv", "type I interferon response"),
        ("piped-gene-ids", "counts.tsv", "type I interferon response"),
        ("second-id-column", "expression.tsv --gene-sets sets.gmt", "antiviral"),
    ],
)
def test_symbols_from_the_expression_file_annotate_the_network(run_case, tmp_path, case, arguments, network_name):
    result = run_case(case, f"fit {arguments} --samples samples.tsv --outcome status --out OUT")
    assert "40 of the 40 modeled genes are in the gene sets" in result.stderr
    assert f"network 1: {network_name}" in result.stdout
    assert "IFIT2" in (tmp_path / "networks.gmt").read_text().split()


def test_estimated_counts_that_differ_only_in_depth_have_no_factor(run_case, tmp_path):
    arguments = "salmon.merged.gene_counts.tsv --samples samples.tsv --outcome status"
    run_case("salmon-counts-similar-depth", f"fit {arguments} --out OUT")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["scale"] == "counts"
    assert summary["n_factors"] == 0


def test_command_line_accepts_per_sample_files(run_case, tmp_path):
    sample_ids = [f"S{number:02}" for number in range(1, 7)]
    files = " ".join(f"quants/{sample_id}/quant.sf" for sample_id in sample_ids)
    run_case("salmon-quant-folder", f"fit {files} --samples samples.tsv --outcome status --out OUT")
    assert pd.read_csv(tmp_path / "scores.tsv", sep="\t")["sample"].tolist() == sample_ids


def read_case_table(file, **options):
    return pd.read_csv(CASES_DIRECTORY / file, sep="," if file.endswith(".csv") else "\t", index_col=0, **options)


def read_training_dataset(case, file, metadata_file, views=(), **roles):
    """Read a case as `fit` does, and return its dataset with all messages."""
    directory = CASES_DIRECTORY / case
    file_options = FileOptions(samples=[directory / metadata_file], view=[view.format(directory) for view in views])
    column_options = ColumnOptions(**roles)
    (dataset,) = read_cohorts([directory / file], file_options, list_model_columns(column_options)).values()
    dataset, diagnostics = assign_roles(dataset, column_options)
    return dataset, " ".join(diagnostic.message for diagnostic in [*dataset.source.diagnostics, *diagnostics])


def test_methylation_signals_are_one_beta_value_per_sample():
    signals = read_case_table("methylation-signal-pairs/signals.tsv")
    unmethylated, methylated = (signals.filter(like=name).to_numpy().T for name in ("Signal_A", "Signal_B"))
    dataset, _ = read_training_dataset("methylation-signal-pairs", "signals.tsv", "samples.tsv")
    assert dataset.get_sample_ids() == [f"S{number:02}" for number in range(1, 13)]
    np.testing.assert_allclose(get_values(dataset), methylated / (methylated + unmethylated), rtol=1e-6)


def test_mzmine_peak_areas_match_the_file_names():
    table = read_case_table("mzmine-quant/quant.csv").filter(like="Peak area")
    dataset, _ = read_training_dataset("mzmine-quant", "quant.csv", "metadata.tsv", outcome=["status"])
    assert_view_equal(dataset, genes=list(map(str, table.index)), values=table.to_numpy().T)
    assert dataset.views[0].scale == "linear"
    assert dataset.outcomes[0].observed_mask.sum() == 12


def test_plexset_files_have_eight_samples_each(write_file):
    rows = [f"lane{lane}.RCC,S{number},{lane}{number}\n" for number in range(1, 9) for lane in range(1, 5)]
    metadata_path = write_file("IDFILE,plexset_id,code\n" + "".join(rows))
    dataset = read_dataset(CASES_DIRECTORY / "nanostring-plexset/rcc", metadata_path)
    assert get_values(dataset).shape == (32, 16)
    assert get_values(dataset)[:2, :3].tolist() == [[15, 41, 80], [51, 364, 213]]
    assert dataset.get_sample_ids()[7:9] == ["lane1_S8", "lane2_S1"]
    assert parse_column(dataset, "code")[7:9] == ["18", "21"]


def test_replicate_wells_give_the_instruments_means():
    wells = read_case_table("qpcr-replicate-wells/results.txt", skiprows=5).query("Task != 'NTC'")
    expected = wells.pivot_table("Ct Mean", "Sample Name", "Target Name", sort=False)
    dataset, _ = read_training_dataset("qpcr-replicate-wells", "results.txt", "samples.tsv")
    assert expected.shape == (12, 8)
    assert get_genes(dataset) == list(expected)
    np.testing.assert_allclose(get_values(dataset), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("case", "file", "scale", "n_genes"),
    [("metaphlan-all-ranks", "merged.txt", "shares", 32), ("methylation-signal-pairs", "signals.tsv", "fractions", 40)],
)
def test_fit_uses_the_scale_of_the_layout(run_case, tmp_path, case, file, scale, n_genes):
    run_case(case, f"fit {file} --samples samples.tsv --outcome status --out OUT")
    (view,) = hostfactor.load(tmp_path).model_.views
    assert view.conversion.kind == scale
    assert len(view.genes) == n_genes


def test_column_named_ct_gives_earlier_genes_positive_weights(run_case, tmp_path):
    run_case("qpcr-ct-direction", "fit ct.csv --samples samples.csv --outcome status --positive infected --out OUT")
    weights = pd.read_csv(tmp_path / "signature.tsv", sep="\t", index_col="gene")["weight"]
    assert (weights[["IFIT1", "IFIT3", "ISG15"]] > 0).all()


def test_living_patients_are_censored_at_their_last_follow_up(run_case, tmp_path):
    arguments = "expression.tsv --samples clinical.tsv"
    result = run_case("gdc-two-time-columns", f"fit {arguments} --survival days_to_death,vital_status --out OUT/model")
    assert "event (40 samples), and 'Alive' as censored (20)" in result.stderr
    result = run_case("gdc-two-time-columns", f"validate OUT/model {arguments} --out OUT/validation")
    assert "event (40 samples), and 'Alive' as censored (20)" in result.stderr


def test_negative_follow_up_is_unlabeled_and_named():
    dataset, text = read_training_dataset(
        "negative-follow-up", "expression.tsv", "clinical.tsv", survival=["days,vital_status"]
    )
    assert np.flatnonzero(~dataset.outcomes[0].observed_mask).tolist() == [4, 16]
    assert "'-2' for sample 'P05' (line 12), '-7' for sample 'P17' (line 32)" in text


def test_spss_null_is_a_missing_value():
    pytest.importorskip("python_calamine")
    dataset, text = read_training_dataset(
        "spss-null", "expression.tsv", "clinical.xlsx", survival=["months,status"], predictor=["age"]
    )
    (age,) = dataset.predictors
    assert not age.levels
    assert np.flatnonzero(~age.observed_mask).tolist() == [4, 17, 40]
    assert "'#NULL!' for sample 'P05'" in text


def test_aliquots_of_one_vial_are_one_sample():
    views = ["methylation={}/methylation.tsv"]
    dataset, _ = read_training_dataset(
        "tcga-aliquots-across-views", "rna.tsv", "clinical.tsv", views, outcome=["grade"]
    )
    assert dataset.outcomes[0].observed_mask.tolist() == [True] * 24
    expected = read_case_table("tcga-aliquots-across-views/methylation.tsv").to_numpy(np.float32).T
    np.testing.assert_array_equal(dataset.views[1].load_values(), expected)

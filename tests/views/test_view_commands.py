"""Several views on the command line."""

import anndata
import numpy as np
import pandas as pd
import pytest

from hostfactor import load
from tests.support.command_line import read_json, read_tsv, run_command

pytestmark = pytest.mark.filterwarnings("ignore:.*lack the view", "ignore::FutureWarning")
INPUTS = "large.tsv --view small=small.csv --samples metadata.csv --outcome status"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch, omics):
    """Change to a temporary directory with two views and the metadata, for the training samples and for new ones."""
    monkeypatch.chdir(tmp_path)
    for prefix, X in (("", omics.X), ("new_", omics.new_X)):
        X["large"].T.rename_axis("gene").to_csv(f"{prefix}large.tsv", sep="\t")
        X["small"].rename(columns=lambda name: f"p{name}").rename_axis("sample").to_csv(f"{prefix}small.csv")
    metadata = pd.concat([omics.y, omics.new_y]).to_frame().assign(site=["a", "b"] * 225)
    metadata[:150].rename_axis("sample").to_csv("metadata.csv")
    metadata[150:].rename_axis("sample").to_csv("new_metadata.csv")


def test_fit_predict_impute_and_validate(omics, model):
    stderr = run_command(f"fit {INPUTS} --out fit").stderr
    assert "50 of 150 samples lack it" in stderr
    assert "excluded" not in stderr
    np.testing.assert_allclose(read_tsv("fit/views.tsv"), model.view_variance_, atol=1e-3)
    assert read_tsv("fit/loadings.tsv")["view"].value_counts().to_dict() == {"expression": 400, "small": 60}
    run_command("report fit")

    run_command("predict fit new_large.tsv --view small=new_small.csv --out p.tsv --explain-views terms.tsv")
    assert np.mean(read_tsv("p.tsv")["status"] == model.predict(omics.new_X)) > 0.99
    assert list(read_tsv("terms.tsv")) == ["task", "intercept", "expression", "small"]
    run_command("predict fit new_large.tsv --out p.tsv --impute small=imputed.tsv")
    expected = model.impute({"large": omics.new_X["large"]}, "small")
    np.testing.assert_allclose(read_tsv("imputed.tsv")["upper90(ps7)"], expected.upper90["s7"], atol=0.01)
    run_command("predict fit --view small=new_small.csv --out p.tsv")
    assert np.mean(read_tsv("p.tsv")["status"] == omics.new_y) > 0.65

    run_command("validate fit new_large.tsv --view small=new_small.csv --samples new_metadata.csv --out validation")
    assert read_json("validation/metrics.json")["status"]["auc"] > 0.93


def test_cv_reports_each_view_and_applies_per_view_settings():
    per_view_options = "--max-genes 50 --max-genes expression=300"
    result = run_command(f"cv {INPUTS} --where site=a --folds 3 --jobs 1 {per_view_options} --out cv")
    assert "view small: AUC" in result.stdout
    assert [len(view.selected_indices) for view in load("cv").model_.views] == [300, 50]


def test_samples_absent_from_the_first_view_keep_their_labels():
    run_command("fit --view small=small.csv --view large=large.tsv --samples metadata.csv --outcome status --out fit")
    labels = read_json("fit/sample_details.json")["outcomes"][0]["values"]
    assert None not in labels
    assert len(labels) == 150


def test_mudata_file_supplies_the_views_and_the_metadata(omics, model, mudata):
    mdata = mudata.MuData({name: anndata.AnnData(frame) for name, frame in omics.X.items()})
    mdata.obs["status"] = omics.y
    mdata.write("study.h5mu")
    run_command("fit study.h5mu --outcome status --out fit")
    np.testing.assert_allclose(load("fit").predict_proba(omics.new_X), model.predict_proba(omics.new_X), atol=2e-3)
    run_command("predict fit study.h5mu --out p.tsv")
    assert len(read_tsv("p.tsv")) == 150


def test_one_view_file_can_cover_several_cohorts():
    pd.concat([pd.read_csv(name) for name in ("small.csv", "new_small.csv")]).to_csv("all.csv", index=False)
    run_command(
        "fit large.tsv new_large.tsv --view small=all.csv --samples metadata.csv --samples new_metadata.csv "
        "--outcome status --out fit"
    )
    assert load("fit").view_shares_["small"].item() > 0.25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("large.tsv --view small.csv", "must have the form"),
        ("large.tsv --view a=small.csv --view A=small.csv", "More than one view"),
        ("large.tsv --view a=absent.csv", "absent.csv"),
        ("large.tsv --view a=new_small.csv", "shares no sample id"),
        ("large.tsv --view a=small.csv --likelihood b=rank", "names the view 'b'"),
        ("", "Give an expression file"),
    ],
)
def test_invalid_views_exit_2_with_the_cause(arguments, message):
    assert message in run_command(f"fit {arguments} --out fit", exit_code=2).stderr

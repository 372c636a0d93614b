import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from hostfactor import FactorClassifier, FactorModel, InputError, annotate, cross_validate
from hostfactor.interpretation import find_networks

anndata = pytest.importorskip("anndata")


@pytest.fixture
def adata(cohort):
    obs = pd.DataFrame({"status": cohort.y.astype("category"), "level": cohort.level})
    layers = {"logs": sparse.csr_matrix(cohort.X)}
    return anndata.AnnData(2 ** cohort.X.to_numpy(), obs, pd.DataFrame(index=cohort.X.columns), layers=layers)


def test_results_follow_scanpy_conventions_and_can_be_saved(adata, classifier, cohort, tmp_path):
    original_values = adata.X.copy()
    assert annotate(adata, outcome="status", layer="logs") is None
    adata.write_h5ad(tmp_path / "out.h5ad")
    saved = anndata.read_h5ad(tmp_path / "out.h5ad")
    np.testing.assert_allclose(saved.obsm["X_hostfactor"], classifier.transform(cohort.X), atol=1e-4)
    np.testing.assert_allclose(saved.varm["hostfactor"], classifier.components_.T, atol=1e-4)
    assert saved.uns["hostfactor"]["params"]["head"] == "logistic"
    np.testing.assert_array_equal(saved.X, original_values)


def test_fitted_model_annotates_a_copy_with_its_predictions(adata, classifier, cohort):
    reordered = adata[:, ::-1].copy()
    annotated = annotate(reordered, classifier, layer="logs", key_added="hf", copy=True)
    assert not reordered.obsm
    assert list(annotated.obsm["hf_predictions"]["status"]) == list(classifier.predict(cohort.X))
    np.testing.assert_allclose(annotated.varm["hf"], classifier.components_.T[::-1], rtol=1e-5)


def test_estimators_accept_anndata_with_its_names(adata):
    model = FactorClassifier().fit(adata, adata.obs["status"][::-1])
    assert model.scale_ == "linear"
    assert list(model.feature_names_in_) == list(adata.var_names)
    assert model.score(adata, adata.obs["status"]) > 0.85


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": "raw"}, "The layers are 'logs'"),
        ({"outcome": "sex"}, "obs has no column 'sex'"),
        ({"outcome": ["status", "level"]}, "both classes and continuous targets"),
        ({"outcome": "status", "model": FactorModel()}, "needs a classifier"),
    ],
)
def test_invalid_arguments_are_rejected(adata, arguments, message):
    with pytest.raises(InputError, match=message):
        annotate(adata, **arguments)


def test_class_name_with_a_slash_can_be_saved(adata, cohort, tmp_path):
    annotate(adata, FactorClassifier().fit(adata, cohort.y.replace("sick", "HIV/TB")))
    adata.write_h5ad(tmp_path / "out.h5ad")
    predictions = anndata.read_h5ad(tmp_path / "out.h5ad").obsm["hostfactor_predictions"]
    assert "status:HIV_TB" in predictions
    assert "HIV/TB" in set(predictions["status"])


def test_backed_view_is_rejected_before_the_fit_unless_copied(adata, tmp_path):
    adata.write_h5ad(tmp_path / "in.h5ad")
    view = anndata.read_h5ad(tmp_path / "in.h5ad", backed="r")[:60]
    model = FactorModel()
    with pytest.raises(InputError, match="copy=True"):
        annotate(view, model)
    assert not hasattr(model, "model_")
    assert len(annotate(view, model, copy=True).obsm["X_hostfactor"]) == 60


def test_key_added_is_the_key_of_every_result(adata, classifier):
    annotate(adata, classifier, layer="logs", key_added="hf")
    assert set(adata.obsm) == {"hf", "hf_predictions"}
    assert set(adata.varm) == set(adata.uns) == {"hf"}


def test_fit_models_only_highly_variable_genes_but_normalizes_by_all(adata):
    adata.var["highly_variable"] = np.arange(adata.n_vars) % 2 == 0
    masked = FactorModel()
    unmasked = FactorModel()
    annotate(adata, unmasked, mask=None, key_added="all")
    annotate(adata, masked)
    assert adata.varm["all"][1::2].any()
    assert not adata.varm["hostfactor"][1::2].any()
    np.testing.assert_allclose(masked.model_.gene_means, unmasked.model_.gene_means[::2], rtol=1e-6)


@pytest.mark.parametrize(
    ("mask", "message"), [("absent", "not a column of var"), ("length", "must be Boolean"), ("none", "at least one")]
)
def test_invalid_mask_is_rejected(adata, mask, message):
    adata.var["length"] = np.arange(adata.n_vars)
    adata.var["none"] = False
    with pytest.raises(InputError, match=message):
        annotate(adata, mask=mask)


@pytest.fixture
def mdata(adata):
    """Two modalities that each hold the labels of their samples. The first lacks ten samples."""
    mudata = pytest.importorskip("mudata")
    return mudata.MuData({"rna": adata[10:, ::2].copy(), "protein": adata[::-1, 1::2].copy()})


@pytest.mark.filterwarnings("ignore:.*lack the view")
def test_outcome_and_mask_are_found_in_the_modalities(mdata, adata):
    mdata.var["highly_variable"] = ~mdata.var_names.isin(mdata["protein"].var_names[:20])
    expected = FactorClassifier()
    labeled = mdata.copy()
    labeled.obs["status"] = adata.obs["status"]
    annotate(labeled, expected, outcome="status")
    model = FactorClassifier()
    annotate(mdata, model, outcome="status")
    np.testing.assert_array_equal(model.decision_function(mdata), expected.decision_function(mdata))
    assert np.flatnonzero(~model.components_.any(axis=0)).tolist() == list(mdata["rna"].n_vars + np.arange(20))
    np.testing.assert_array_equal(mdata.varm["LFs"], mdata.varm["hostfactor"])


@pytest.mark.filterwarnings("ignore:.*lack the view")
def test_modalities_that_disagree_on_the_outcome_need_a_prefix(mdata):
    mdata["rna"].obs["status"] = mdata["rna"].obs["status"].to_numpy()[::-1]
    with pytest.raises(InputError, match=r"disagree on 'status' for sample .* Name one of 'rna:status'"):
        annotate(mdata, outcome="status")
    model = FactorClassifier()
    annotate(mdata, model, outcome="protein:status")
    assert model.score(mdata, mdata["protein"].obs["status"]) > 0.85


@pytest.mark.filterwarnings("ignore:.*lack the view")
def test_loadings_for_muon_replace_our_own_but_not_those_of_mofa(mdata):
    annotate(mdata, FactorModel(n_factors=2))
    annotate(mdata, FactorModel(n_factors=3))
    assert mdata.varm["LFs"].shape[1] == 3
    mdata.varm["LFs"] = np.ones((mdata.n_vars, 5))
    with pytest.warns(UserWarning, match="loadings of another model"):
        annotate(mdata, FactorModel(n_factors=2))
    assert np.all(mdata.varm["LFs"] == 1)


def test_scores_are_named_columns_of_obs_that_are_not_confounders(adata, classifier, tmp_path):
    adata.obs["hostfactor_9"] = 0.0
    annotate(adata, classifier, layer="logs")
    annotate(adata, classifier, layer="logs", key_added="other")
    adata.write_h5ad(tmp_path / "out.h5ad")
    saved = anndata.read_h5ad(tmp_path / "out.h5ad")
    names = saved.uns["hostfactor"]["names"]
    assert list(names.values()) == find_networks(classifier).summary["name"].tolist()
    np.testing.assert_array_equal(saved.obs[list(names)], saved.obsm["X_hostfactor"])
    assert "hostfactor_9" not in saved.obs
    assert "hostfactor_other_4" in saved.obs

    del saved.obs["level"]
    validation = cross_validate(FactorClassifier(), saved, saved.obs["status"], n_folds=2, jobs=1)
    assert validation.metrics["status"]["within"] == {}

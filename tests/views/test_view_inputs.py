import anndata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from hostfactor import FactorClassifier, FactorModel, InputError, annotate, cross_validate, load
from hostfactor._data.dataset import join_views
from hostfactor._data.view import View

pytestmark = pytest.mark.filterwarnings("ignore:.*lack the view", "ignore::FutureWarning")
SAMPLE_SUBSETS = st.lists(st.integers(0, 7), min_size=1, unique=True)


@given(SAMPLE_SUBSETS, SAMPLE_SUBSETS, SAMPLE_SUBSETS)
def test_join_keeps_every_value_with_its_sample(first, second, third):
    # Sample 9 is in every view, and each sample's value is its number.
    numbers_by_view = [[*subset, 9] for subset in (first, second, third)]
    views = [
        View(np.array(numbers, float)[:, None], ["g"], [f"s{number}" for number in numbers], name=str(index))
        for index, numbers in enumerate(numbers_by_view)
    ]
    for view, numbers in zip(join_views(views), numbers_by_view, strict=True):
        joined_numbers = [int(sample_id[1:]) for sample_id in view.sample_ids]
        expected = [number if number in numbers else np.nan for number in joined_numbers]
        np.testing.assert_array_equal(view.load_values()[:, 0], expected)
        np.testing.assert_array_equal(view.present_mask, ~np.isnan(expected))
        assert len(view.sample_ids) == len({*first, *second, *third, 9})


def pad_with_nan(X):
    return {name: table.reindex(X["large"].index) for name, table in X.items()}


def convert_to_arrays(X):
    return {name: table.to_numpy() for name, table in pad_with_nan(X).items()}


def respell_names(X):
    return {"large": X["large"], " small": X["small"].rename(index=str.upper)}


def make_mudata(mudata, X, convert=np.asarray):
    modalities = {name: anndata.AnnData(convert(table.to_numpy()), table[[]], table.T[[]]) for name, table in X.items()}
    return mudata.MuData(modalities)


@pytest.mark.parametrize("convert", [pad_with_nan, convert_to_arrays, respell_names])
def test_equivalent_views_give_the_same_model(omics, model, convert):
    y = omics.y.to_numpy() if convert is convert_to_arrays else omics.y.iloc[::-1]
    refitted = FactorClassifier().fit(convert(omics.X), y)
    expected = model.predict_proba(omics.new_X)
    np.testing.assert_allclose(refitted.predict_proba(convert(omics.new_X)), expected, atol=2e-3)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_mudata_gives_the_same_model(omics, model, mudata, convert):
    refitted = FactorClassifier().fit(make_mudata(mudata, omics.X, convert), omics.y.iloc[::-1])
    expected = model.predict_proba(omics.new_X)
    np.testing.assert_allclose(refitted.predict_proba(make_mudata(mudata, omics.new_X, convert)), expected, atol=2e-3)


def test_pandas_output_has_the_ids_of_the_joined_views(omics):
    X = {"small": omics.X["small"], "large": omics.X["large"]}
    model = FactorModel().set_output(transform="pandas")
    scores = model.fit_transform(X)
    assert scores.index[:100].equals(X["small"].index)
    single_scores = model.transform({"large": X["large"].loc[["s7"]]})
    pd.testing.assert_frame_equal(scores.loc[["s7"]], single_scores, atol=1e-4)


def test_duplicate_in_any_view_shares_a_fold_with_its_original(omics):
    X = {name: table.copy() for name, table in omics.X.items()}
    X["large"].loc["s61"] = X["large"].loc["s60"]
    X["small"].loc["s62"] = X["small"].loc["s61"]
    X["small"].loc[["s71", "s72", "s73"]] = X["small"].loc[["s70"] * 3].to_numpy()
    folds = cross_validate(FactorClassifier(), X, omics.y, groups=range(150), n_folds=3, jobs=1).predictions["fold"]
    assert folds[["s60", "s61", "s62"]].nunique() == 1
    assert folds[["s70", "s71", "s72", "s73"]].nunique() == 1


def test_saved_model_accepts_views_in_any_order(omics, model, tmp_path):
    model.save(tmp_path / "model.npz")
    reordered = {
        "Small": omics.new_X["small"].iloc[:, ::-1],
        "large": omics.new_X["large"].iloc[::-1],
        "more": omics.new_X["small"],
    }
    np.testing.assert_allclose(load(tmp_path).predict_proba(reordered), model.predict_proba(omics.new_X))
    pd.testing.assert_frame_equal(load(tmp_path).view_shares_, model.view_shares_)


def test_features_with_the_same_name_in_two_views_are_distinct(omics):
    X = {
        name: table.set_axis([f"G{index}" for index in range(table.shape[1])], axis=1)
        for name, table in omics.X.items()
    }
    signature = FactorClassifier().fit(X, omics.y).signature().droplevel("task")
    assert signature.index.is_unique
    assert signature.loc[["G1", "small:G1"], "view"].tolist() == ["large", "small"]


def test_annotated_mudata_can_be_saved(omics, model, tmp_path, mudata):
    mdata = make_mudata(mudata, omics.X)
    mdata.obs["status"] = omics.y
    annotate(mdata, outcome="status")
    mdata.write(tmp_path / "study.h5mu")
    saved = mudata.read(tmp_path / "study.h5mu")
    np.testing.assert_allclose(saved.obsm["X_hostfactor"], model.transform(omics.X), atol=2e-3)
    np.testing.assert_allclose(saved.varm["hostfactor"], model.components_.T, atol=2e-3)
    percentages = saved.uns["hostfactor"]["variance"]["small"]
    np.testing.assert_allclose(percentages, 100 * model.view_variance_["small"], atol=0.05)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda X: X | {"small": X["small"].add_prefix("x", axis=0)}, "shares no sample id"),
        (lambda X: X | {"small": pd.concat([X["small"], X["small"][:1]])}, "'small' has sample 's149' more than once"),
        (lambda X: X | {"small": X["small"].to_numpy()}, "different numbers of samples"),
        (lambda X: {name: view * 0 for name, view in X.items()}, "View 'small': No gene varies"),
        (lambda X: X | {"small": X["small"].assign(note="a")}, "View 'small': .*'note'"),
        (lambda X: X | {"large": X["large"].mask(X["large"].index.to_series() == "s3", axis=0)}, "'s3' has no value"),
        (lambda X: {}, "no view"),
    ],
)
def test_invalid_views_are_rejected_with_the_cause(omics, corrupt, message):
    with pytest.raises(InputError, match=message):
        FactorModel().fit(corrupt(omics.X))


def test_misnamed_or_swapped_view_is_rejected(omics, model):
    with pytest.raises(InputError, match="no view 'smal'"):
        model.predict({"large": omics.new_X["large"], "smal": omics.new_X["small"]})
    with pytest.raises(InputError, match="right names"):
        model.predict({"large": omics.new_X["small"], "small": omics.new_X["large"]})
    with pytest.raises(InputError, match="scale names the view 'rna'"):
        FactorModel(scale={"rna": "log"}).fit(omics.X)


def test_settings_may_differ_by_view(omics):
    X = omics.X | {"small": 2 ** (omics.X["small"] + 9)}
    model = FactorModel(max_genes={"large": 100}, likelihood={"large": "rank"}).fit(X)
    assert model.scale_ == {"large": "ranks", "small": "linear"}
    assert [len(view.selected_indices) for view in model.model_.views] == [100, 60]

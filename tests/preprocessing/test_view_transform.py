"""Feature selection, and the independent preprocessing of each view."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

from hostfactor import FactorModel, InputError
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.name_search import prefilter_names
from hostfactor._data.values import compute_column_extrema, count_observed, find_empty_rows, select_largest
from hostfactor._data.view import View
from hostfactor._model.serialization import load_model, save_model
from hostfactor._preprocessing import view_transform
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._preprocessing.quality_control import compute_qc_statistics
from hostfactor._preprocessing.view_transform import fit_view_transform
from hostfactor._settings import Settings
from hostfactor.pipeline import fit_model, predict_samples


def split_into_views(X, transform_second=np.asarray):
    values = X.to_numpy()
    genes = list(X.columns)
    return [View(values[:, :300], genes[:300]), View(transform_second(values[:, 300:]), genes[300:], name="second")]


def fit_views(views, y, **settings):
    dataset = Dataset(views, outcomes=[MetadataColumn.from_values("status", y.tolist())])
    return fit_model(dataset, Settings(**settings))


@pytest.mark.parametrize(("select_by", "statistic"), [("variance", "var"), ("intensity", "mean")])
def test_genes_are_selected_by_the_requested_statistic(cohort, select_by, statistic):
    model = FactorModel(max_genes=150, select_by=select_by).fit(cohort.X)
    selected_genes = cohort.X.columns[model.components_.any(axis=0)]
    assert set(selected_genes) == set(cohort.X.agg(statistic).nlargest(150).index)


def test_splitting_a_view_gives_the_same_predictions(cohort, classifier):
    model = fit_views(split_into_views(cohort.X), cohort.y)
    eta = predict_samples(model, split_into_views(cohort.new_X)).result.eta[:, 0]
    # η is the log odds of 'sick', and the decision function is that of 'well'.
    np.testing.assert_allclose(-eta, classifier.decision_function(cohort.new_X), atol=0.05)


@pytest.mark.parametrize(
    ("settings", "n_required_genes"), [({"max_genes": 120}, 120 + 100), ({"max_genes": 120, "panel_size": 20}, 20)]
)
def test_each_view_has_its_own_scale_and_gene_selection(cohort, settings, n_required_genes, tmp_path):
    save_model(fit_views(split_into_views(cohort.X, np.exp2), cohort.y, **settings), tmp_path / "model.npz")
    model = load_model(tmp_path / "model.npz")
    scales = [(transform.name, transform.log_transform.scale) for transform in model.views]
    assert scales == [("expression", "log"), ("second", "linear")]
    assert model.n_required_genes == n_required_genes
    eta = predict_samples(model, split_into_views(cohort.new_X, np.exp2)).result.eta[:, 0]
    assert np.mean((eta > 0) == (cohort.new_y == "sick")) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("design", ["counts", "cohorts", "CPM", "log CPM"])
def test_selected_genes_of_real_counts_are_well_expressed(shared_data, design):
    directory = shared_data / "sets" / "tb_rnaseq_4cohorts"
    counts = pd.read_csv(directory / "expression.tsv.gz", sep="\t", index_col=0).T
    metadata = pd.read_csv(directory / "samples.tsv", sep="\t", index_col=0).loc[counts.index]
    cpm = 1e6 * counts.div(counts.sum(axis=1), axis=0)
    X = {"CPM": cpm, "log CPM": np.log2(1 + cpm)}.get(design, counts)
    cohorts = MetadataColumn.from_values("cohort", metadata["cohort"].tolist()) if design == "cohorts" else None
    dataset = Dataset([View(X.to_numpy(np.float32), list(X.columns))], cohorts=cohorts)
    (transform,) = Preprocessor.fit_transform(dataset, Settings()).preprocessor.view_transforms
    genes = [transform.genes[index] for index in transform.selected_indices]
    assert (cpm[genes].median() < 1).sum() < 60
    assert {"KLF2", "CD3D", "BATF2", "GBP5", "IFI27", "ANKRD22"} <= set(genes)


@pytest.mark.parametrize("likelihood", ["gaussian", "rank"])
def test_candidate_and_required_genes_constrain_the_selection(cohort, likelihood):
    genes = list(cohort.X.columns)
    view = View(cohort.X.to_numpy(), genes, candidate_genes=frozenset(genes[:100]))

    def select_genes(view):
        transform = fit_view_transform(view, Settings(max_genes=50, likelihood=likelihood)).transform
        return {genes[index] for index in transform.selected_indices}

    selected_genes = select_genes(view)
    assert len(selected_genes) == 50
    assert selected_genes <= view.candidate_genes
    required_genes = frozenset([min(view.candidate_genes - selected_genes), genes[-1]])
    with_required = select_genes(replace(view, required_genes=required_genes))
    assert required_genes <= with_required
    assert len(with_required & selected_genes) >= 48
    with pytest.raises(InputError, match="None of the genes that may be selected"):
        select_genes(replace(view, candidate_genes=frozenset(["absent"])))


@given(st.lists(st.integers(0, 5), max_size=20), st.integers(0, 25))
def test_linear_time_selection_matches_a_stable_sort(values, count):
    values = np.array(values, float)
    np.testing.assert_array_equal(select_largest(values, count), np.sort(np.argsort(-values, kind="stable")[:count]))


@given(st.lists(st.text("abAB1 _éÉ\0", max_size=3)), st.lists(st.text("ab1_é", min_size=1, max_size=3), max_size=3))
def test_name_prefilter_keeps_every_match(names, prefixes):
    matches = [index for index, name in enumerate(names) if name.strip().lower().startswith(tuple(prefixes))]
    assert set(matches) <= set(prefilter_names(names, prefixes))


def test_name_prefilter_rejects_other_names():
    assert prefilter_names(["TP53", "Total", "ACTB", " sum"], ["total"]) == [1, 3]


def test_wide_samples_are_duplicates_only_if_every_value_is_equal():
    values = np.tile(np.random.default_rng(0).poisson(0.1, 3000), (6, 1)).astype(np.float32)
    values[[1, 2, 3], [0, 1700, 2999]] += 1
    values[4] = np.roll(values[0], 1)
    assert compute_qc_statistics(View(values)).original_rows.tolist() == [0, 1, 2, 3, 4, 0]


@pytest.mark.parametrize("scale", ["log", "linear", "counts"])
def test_rows_beyond_the_subsample_are_read_once(monkeypatch, scale):
    monkeypatch.setattr(view_transform, "MAX_SUBSAMPLE_ROWS", 50)
    logs = np.random.default_rng(0).normal(10, 1, (400, 40))
    logs[399] = logs[1]
    values = {"log": logs, "linear": 2**logs, "counts": np.round(2**logs)}[scale]
    read_counts = np.zeros(400, int)

    class RecordingArray:
        shape = values.shape

        def __getitem__(self, rows):
            read_counts[rows] += 1
            return values[rows]

    fit = fit_view_transform(View(RecordingArray()), Settings())
    assert np.median(read_counts) == 1
    assert fit.transform.scale == scale
    assert fit.qc.original_rows[399] == 1
    standardized = fit.transform.transform(values)
    np.testing.assert_allclose(standardized.mean(axis=0), 0, atol=1e-4)
    np.testing.assert_allclose(standardized.std(axis=0), 1, atol=1e-4)


@pytest.mark.parametrize(
    ("value", "message"), [(np.inf, "infinite"), (-5, "cannot be counts"), (0, "zero or missing in sample '1'")]
)
def test_invalid_row_outside_the_subsample_is_rejected(monkeypatch, value, message):
    monkeypatch.setattr(view_transform, "MAX_SUBSAMPLE_ROWS", 10)
    counts = np.random.default_rng(0).poisson(100, (100, 40)).astype(float)
    counts[1] = value
    with pytest.raises(InputError, match=message):
        fit_view_transform(View(counts), Settings())


@given(arrays(np.float32, (4, 70), elements=st.sampled_from([0, np.nan, -2, 3]), fill=st.sampled_from([0, np.nan])))
def test_sparse_and_dense_statistics_match_their_definitions(values):
    for matrix in (values, sparse.csr_array(values)):
        np.testing.assert_array_equal(compute_column_extrema(matrix), [np.fmin.reduce(values), np.fmax.reduce(values)])
        np.testing.assert_array_equal(find_empty_rows(matrix), ~np.nan_to_num(values).any(axis=1))
        np.testing.assert_array_equal(count_observed(matrix), np.sum(~np.isnan(values), axis=0))

"""Cohorts that stay on disk or sparse while they are pooled, and the work that folds share."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from hostfactor import FactorClassifier, FactorModel, cross_validate
from hostfactor._data import storage
from hostfactor._data.stacking import RowBlock, StackedArray
from hostfactor._data.view import View
from hostfactor._preprocessing import cohorts as pooling
from tests.support.command_line import read_tsv, run_command

pytestmark = pytest.mark.filterwarnings("ignore:Each sample is read")


@given(seed=st.integers(0, 1000))
def test_stacked_rows_equal_those_of_a_dense_matrix(seed):
    rng = np.random.default_rng(seed)
    block_indices = rng.permutation(np.arange(20) % 4)
    expected = np.full((20, 5), np.nan, np.float32)
    blocks = []
    for index, convert in enumerate([np.asarray, sparse.csr_array, np.asfortranarray]):
        rows = np.flatnonzero(block_indices == index)
        values = rng.poisson(1, (len(rows), 6))
        columns = rng.integers(-1, 6, 5)
        expected[rows] = np.where(columns >= 0, values[:, columns], np.nan)
        blocks.append(RowBlock(View(convert(values)), rows, columns))
    stack = StackedArray(blocks, expected.shape)
    for rows in (slice(3, 17), np.flatnonzero(rng.random(20) < 0.4)):
        np.testing.assert_array_equal(stack[rows], expected[rows])


def test_lazy_pooling_gives_the_model_of_pooling_in_memory(simulator, monkeypatch):
    tables = [simulator.draw_cohort(30, platform, platform / 4, platform) for platform in (1, 2, 3)]
    order = np.random.default_rng(0).permutation(90)
    counts = np.vstack([simulator.draw_counts(X - 4) for X, _ in tables])[order]
    y = np.concatenate([y for _, y in tables])[order]
    cohorts = np.repeat(["a", "b", "c"], 30)[order]
    expected = FactorClassifier().fit(counts, y, cohorts=cohorts).predict_proba(counts)
    monkeypatch.setattr("hostfactor._data.stacking.MAX_COPY_FRACTION", 0)
    lazy_model = FactorClassifier().fit(sparse.csr_array(counts), y, cohorts=cohorts)
    np.testing.assert_allclose(lazy_model.predict_proba(counts), expected, atol=0.01)


@pytest.mark.slow
def test_peak_memory_is_a_fraction_of_cohorts_on_disk(tmp_path, monkeypatch, model):
    """The fixture `model` has loaded the compiled kernels and the gene tables, which are not counted."""
    n_samples = 8000
    n_genes = 2000
    rng = np.random.default_rng(0)
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, (n_samples, n_genes))
    cohorts = np.arange(n_samples) // 500
    scores = rng.standard_normal(n_samples)
    for cohort in np.unique(cohorts):
        X[cohorts == cohort] = rng.uniform(9, 12, n_genes) + rng.random((500, n_genes), np.float32)
    X[:, :20] += scores[:, None] / 2
    monkeypatch.setattr(storage, "MAX_LOADED_BYTES", X.nbytes // 8)
    monkeypatch.setattr(storage, "CHUNK_VALUES", 400 * n_genes)

    tracemalloc.start()
    factor_model = FactorModel(n_factors=1, max_genes=50).fit(X, cohorts=cohorts)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < X.nbytes / 2
    assert abs(np.corrcoef(factor_model.transform(X[::40])[:, 0], scores[::40])[0, 1]) > 0.95


@pytest.mark.slow
def test_files_on_disk_give_the_model_of_files_in_memory(simulator, tmp_path, monkeypatch):
    anndata = pytest.importorskip("anndata")
    monkeypatch.chdir(tmp_path)
    for platform in (1, 2, 3):
        X, y = simulator.draw_cohort(40, platform, platform=platform)
        counts = simulator.draw_counts(X).iloc[:, 5 * platform :]
        values = sparse.csr_array(counts.to_numpy(np.float32))
        anndata.AnnData(values, y.to_frame(), pd.DataFrame(index=counts.columns)).write_h5ad(f"c{platform}.h5ad")
    command = "fit c1.h5ad c2.h5ad c3.h5ad --outcome status --out"
    run_command(f"{command} memory")
    monkeypatch.setattr(storage, "MAX_LOADED_BYTES", 1000)
    monkeypatch.setattr(pooling, "EFFECT_SUBSAMPLE_FRACTION", 1000)
    run_command(f"{command} disk")
    np.testing.assert_allclose(read_tsv("disk/loadings.tsv"), read_tsv("memory/loadings.tsv"), atol=0.01)


def test_folds_reuse_the_transforms_of_their_whole_cohorts(simulator, monkeypatch):
    tables = [simulator.draw_cohort(20, platform, platform=platform) for platform in (1, 2, 3)]
    X = pd.concat([X for X, _ in tables])
    y = pd.concat([y for _, y in tables])
    cohorts = np.repeat(["a", "b", "c"], 20)
    fitted_sizes = []
    fit_view_transform = pooling.fit_view_transform

    def record_fit(view, *arguments, **options):
        fitted_sizes.append(view.n_samples)
        return fit_view_transform(view, *arguments, **options)

    monkeypatch.setattr(pooling, "fit_view_transform", record_fit)
    predictions = cross_validate(FactorClassifier(), X, y, cohorts=cohorts, jobs=1).predictions
    assert fitted_sizes == [20, 20, 20]

    # The last cohort's labels and values must not reach the model that predicts it.
    separate_model = FactorClassifier().fit(X[:40], y[:40], cohorts=cohorts[:40])
    expected = separate_model.aligned_to(X[40:]).predict_proba(X[40:])[:, 1]
    np.testing.assert_allclose(predictions["status:sick"][40:], expected, atol=1e-4)

"""Fits of sparse and out-of-core arrays on one machine."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from typer.testing import CliRunner

from hostfactor import FactorClassifier, FactorModel, InputError, load
from hostfactor._data.storage import DiskArray
from hostfactor._io.reader import read_dataset
from hostfactor._preprocessing import quality_control
from hostfactor.cli.app import app


def test_sparse_array_matches_dense_fit(counts):
    counts.assert_matches_dense_fit(sparse.csr_array(counts.X))


def test_sparse_fit_densifies_only_a_subsample(counts, monkeypatch):
    max_dense_values = 16 * counts.X.shape[1]
    densified_sizes = []
    original_toarray = sparse.csr_array.toarray

    def record_toarray(array):
        densified_sizes.append(np.prod(array.shape))
        return original_toarray(array)

    monkeypatch.setattr(quality_control, "MAX_SUBSAMPLE_GENES", max_dense_values // len(counts.X))
    monkeypatch.setattr(sparse.csr_array, "toarray", record_toarray)
    FactorModel().fit(sparse.csr_array(counts.X))
    assert 0 < max(densified_sizes) <= max_dense_values


def test_memory_map_matches_dense_fit(counts, tmp_path):
    np.save(tmp_path / "x.npy", counts.X)
    counts.assert_matches_dense_fit(np.load(tmp_path / "x.npy", mmap_mode="r"))


def test_dask_array_without_a_cluster_matches_dense_fit(counts):
    dask_array = pytest.importorskip("dask.array")
    counts.assert_matches_dense_fit(dask_array.from_array(counts.X, chunks=(110, 100)))


@pytest.mark.parametrize(
    "container", [np.asarray, sparse.csr_matrix, pytest.param(sparse.csc_matrix, marks=pytest.mark.slow)]
)
def test_backed_anndata_matches_dense_fit(counts, tmp_path, container):
    anndata = pytest.importorskip("anndata")
    anndata.AnnData(container(counts.X)).write_h5ad(tmp_path / "x.h5ad")
    counts.assert_matches_dense_fit(anndata.read_h5ad(tmp_path / "x.h5ad", backed="r"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("filename", "container"),
    [
        ("x.h5ad", np.asarray),
        pytest.param("x.h5ad", sparse.csr_matrix, marks=pytest.mark.slow),
        pytest.param("x.zarr", np.asarray, marks=pytest.mark.slow),
    ],
)
def test_large_files_stay_on_disk_in_every_command(counts, tmp_path, monkeypatch, filename, container):
    anndata = pytest.importorskip("anndata")
    monkeypatch.chdir(tmp_path)
    genes = ["duplicate", "duplicate", *(f"G{index}" for index in range(237)), "__no_feature"]
    X = np.nan_to_num(counts.X)
    obs = pd.DataFrame({"y": counts.y.astype(str)}, index=[f"s{index}" for index in range(300)])
    adata = anndata.AnnData(container(X), obs, pd.DataFrame(index=genes))
    if filename.endswith("h5ad"):
        adata.write_h5ad(filename)
    else:
        adata.write_zarr(filename)

    assert isinstance(read_dataset(tmp_path / filename).views[0].values, DiskArray)
    for command in (f"cv {filename} --outcome y --folds 2 --out out", f"predict out {filename} --out p.tsv"):
        assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0
    frame = pd.DataFrame(X, columns=genes).iloc[:, :-1]
    expected = FactorClassifier().fit(frame, counts.y).predict_proba(frame)[:, 1]
    np.testing.assert_allclose(pd.read_csv("p.tsv", sep="\t")["y:True"], expected, atol=1e-3)
    assert load("out").n_features_in_ == 239


def test_gibbs_rejects_data_on_disk_and_accepts_sparse_data(counts, tmp_path):
    np.save(tmp_path / "x.npy", counts.X)
    model = FactorModel(inference="gibbs", n_burnin=5, n_draws=10, n_chains=1)
    with pytest.raises(InputError, match="needs the data in memory"):
        model.fit(np.load(tmp_path / "x.npy", mmap_mode="r"))
    with pytest.warns():  # Ten draws do not converge.
        assert model.fit(sparse.csr_array(counts.X)).n_factors_ >= 3

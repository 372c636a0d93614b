"""Files that are too large to load stay on disk, whatever options select their samples."""

import numpy as np
import pandas as pd
import pytest

from hostfactor._data import storage
from hostfactor.cli._inputs import read_cohorts, split_cohorts
from hostfactor.cli._options import FileOptions


@pytest.fixture
def paths(cohort, tmp_path):
    anndata = pytest.importorskip("anndata")
    paths = [tmp_path / "first.h5ad", tmp_path / "second.h5ad"]
    obs = pd.DataFrame({"site": np.arange(120) % 3}, cohort.X.index)
    for path in paths:
        anndata.AnnData(cohort.X.astype(np.float32), obs=obs).write_h5ad(path)
    return paths


def test_files_share_one_memory_limit(cohort, paths, monkeypatch):
    monkeypatch.setattr(storage, "MAX_LOADED_BYTES", 6 * cohort.X.size)
    (single_dataset,) = read_cohorts(paths[:1], FileOptions(), []).values()
    assert single_dataset.is_in_memory
    assert not any(dataset.is_in_memory for dataset in read_cohorts(paths, FileOptions(), []).values())


def test_selected_samples_stay_on_disk(cohort, paths, monkeypatch):
    monkeypatch.setattr(storage, "MAX_LOADED_BYTES", 0)
    cohorts = split_cohorts(read_cohorts(paths[:1], FileOptions(where=["site>0"]), ["site"]), "site")
    assert list(cohorts) == ["1", "2"]
    assert not cohorts["2"].is_in_memory
    assert cohorts["2"].get_sample_ids() == list(cohort.X.index[2::3])
    np.testing.assert_array_equal(cohorts["2"].views[0].load_values(), cohort.X[2::3].astype(np.float32))

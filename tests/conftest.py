import gc
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

import hostfactor
from hostfactor._simulation import make_factor_data
from hostfactor.cli.app import GC_THRESHOLD

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

N_SAMPLES = 420
N_TRAIN = 120
N_GENES = 400


def pytest_configure():
    """Give each parallel test worker one BLAS thread. With more, they oversubscribe the cores.

    The garbage collector gets the threshold of the command line, because the gene tables make each collection slow.
    """
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    gc.set_threshold(GC_THRESHOLD)


@pytest.fixture(scope="session")
def shared_data():
    """Return the directory of real cohorts and file formats beside the checkout, or skip the test if it is absent."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data does not exist")
    return directory


@pytest.fixture(scope="session")
def cohort():
    """Generate four factors, with a continuous `level` and a class `y` that depend on the two smallest."""
    values, scores, loadings = make_factor_data(
        N_SAMPLES, N_GENES, 4, density=[0.25, 0.2, 0.1, 0.1], size=(0.5, 1.2), seed=1
    )
    sample_ids = [f"s{index}" for index in range(N_SAMPLES)]
    X = pd.DataFrame(values + 8, index=sample_ids, columns=[f"G{index}" for index in range(N_GENES)])
    level = pd.Series(2 * scores[:, 2] - 2 * scores[:, 3], X.index, name="level", dtype=float)
    level += np.random.default_rng(0).normal(0, 0.5, N_SAMPLES)
    y = (level > 0.5).map({True: "sick", False: "well"}).rename("status")
    return SimpleNamespace(
        X=X[:N_TRAIN],
        y=y[:N_TRAIN],
        level=level[:N_TRAIN],
        new_X=X[N_TRAIN:],
        new_y=y[N_TRAIN:],
        new_level=level[N_TRAIN:],
        loadings=loadings,
    )


@pytest.fixture(scope="session")
def classifier(cohort):
    return hostfactor.FactorClassifier().fit(cohort.X, cohort.y)


def pytest_make_parametrize_id(val, argname):
    """Omit bytes from test ids: compressed bytes contain a timestamp, and parallel workers must collect equal ids."""
    return argname if isinstance(val, bytes) else None

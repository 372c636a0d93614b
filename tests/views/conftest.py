from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier
from hostfactor._simulation import make_two_views


@pytest.fixture(scope="session")
def omics():
    """Simulate two views, and an outcome that depends on a private factor of each.

    A third of the 150 training samples lack the small view. `complete_views` has all 450 samples in both views, without
    the offset of 8 that `X` and `new_X` add to the large view.
    """
    views, truth = make_two_views(450, (400, 60), densities=(0.1, 0.3))
    level = 2 * truth.scores[:, 3] + 2 * truth.scores[:, 6] + np.random.default_rng(0).normal(0, 0.3, 450)
    y = pd.Series(np.where(level > 0, "sick", "well"), views["large"].index, name="status")
    return SimpleNamespace(
        X={"large": views["large"][:150] + 8, "small": views["small"][50:150].iloc[::-1]},
        y=y[:150],
        new_X={"large": views["large"][150:] + 8, "small": views["small"][150:]},
        new_y=y[150:],
        level=pd.Series(level, y.index, name="level"),
        truth=truth,
        complete_views=views,
    )


@pytest.fixture(scope="session")
def model(omics):
    return FactorClassifier().fit(omics.X, omics.y)


@pytest.fixture
def mudata():
    try:
        import mudata
    except Exception as error:  # On Python 3.13.0, importing it raises other exceptions than ImportError.
        pytest.skip(f"mudata cannot be imported: {error}")
    return mudata

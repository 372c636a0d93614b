import numpy as np
import pytest

from hostfactor import FactorRegressor, cross_validate, pipeline
from hostfactor._simulation import make_factor_data

N_SAMPLES = 150
pytestmark = pytest.mark.filterwarnings("ignore:.*lack the view")


def compute_gains(views, y):
    metrics = cross_validate(FactorRegressor(), views, y, n_folds=3, jobs=1).metrics["y"]["views"]
    return {name: view_metrics["gain"] for name, view_metrics in metrics.items()}


def test_view_with_a_redundant_marker_adds_little():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=N_SAMPLES)
    views = {name: 8 + rng.normal(size=(N_SAMPLES, 60)) for name in ("first", "second", "noise")}
    views["first"][:, 0] += 3 * signal
    views["second"][:, 0] += 3 * signal
    gains = compute_gains(views, signal + 0.4 * rng.normal(size=N_SAMPLES))
    assert max(gains.values()) < 0.1


def test_models_without_one_view_share_the_factors_and_lose_that_views_signal(monkeypatch):
    simulations = [make_factor_data(N_SAMPLES, 60, 1, density=0.4, seed=seed) for seed in range(3)]
    views = {f"view_{index}": 8 + simulation.X for index, simulation in enumerate(simulations)}
    # The first samples have only the last view, so they cannot train the model without it.
    views["view_0"][:15] = np.nan
    views["view_1"][:15] = np.nan
    view_counts = []
    infer_factors = pipeline._infer_factors

    def count_views(data, *arguments):
        view_counts.append(len(data.views))
        return infer_factors(data, *arguments)

    monkeypatch.setattr(pipeline, "_infer_factors", count_views)
    gains = compute_gains(views, simulations[1].scores[:, 0].astype(float))
    assert view_counts == 3 * [3, 1, 1, 1]
    assert gains["view_1"] > 0.7
    assert abs(gains["view_0"]) < 0.05
    assert abs(gains["view_2"]) < 0.05

"""A new outcome type needs only its own classes, and an entry in each of the three registries."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest

from hostfactor._data import storage
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.view import View
from hostfactor._evaluation import EVALUATOR_TYPES, OutcomeEvaluator, PrimaryMetric
from hostfactor._evaluation.cross_validation import cross_validate_dataset
from hostfactor._inference.sweep import compute_sufficient_statistics
from hostfactor._inference.variational import VariationalFit
from hostfactor._likelihoods import GaussianMessage, Likelihood
from hostfactor._model.serialization import load_model, save_model
from hostfactor._model.tables import build_prediction_table
from hostfactor._outcomes import OUTCOME_TYPES, Outcome
from hostfactor._outcomes.survival_statistics import divide_or_nan
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._settings import Settings
from hostfactor.pipeline import fit_model, predict_samples
from hostfactor.report import make_report
from hostfactor.report._outcomes import PRESENTERS, OutcomePresenter


@dataclass(frozen=True)
class PoissonLikelihood(Likelihood):
    """A likelihood whose `rate` depends on all samples, as a baseline hazard does."""

    rate: float

    eta_scale = 0.5

    def compute_message(self, y, mean, variance):
        expected_counts = self.rate * np.exp(mean + variance / 2)
        return GaussianMessage(y - expected_counts + expected_counts * mean, expected_counts)

    def sample_message(self, y, eta, rng):
        raise NotImplementedError

    def compute_bound(self, y, mean, variance):
        return y * (mean + np.log(self.rate)) - self.rate * np.exp(mean + variance / 2)

    def compute_statistics(self, y, mean, variance):
        return np.array([y.sum(), np.exp(mean + variance / 2).sum()])

    def update_parameters(self, statistics):
        n_events, exposure = statistics
        return replace(self, rate=n_events / exposure)


@dataclass(frozen=True)
class CountOutcome(Outcome):
    rate: float

    kind = "count"

    @classmethod
    def from_column(cls, column, head):
        return cls(column.name, float(np.mean(column.observed_values)))

    @property
    def likelihood(self):
        return PoissonLikelihood(self.rate)

    def encode_targets(self, column):
        return np.array(column.values, float)[:, None]

    def compute_strata(self, targets):
        return np.sign(targets)

    def predict_estimates(self, eta, variance):
        return self.rate * np.exp(eta)


class CountEvaluator(OutcomeEvaluator):
    primary_metric = PrimaryMetric(key="gain", label="the gain", chance=0.0, grade_thresholds=(0.9, 0.5, 0.1))
    metric_labels: ClassVar = {"gain": "gain"}

    def make_metrics(self, samples):
        counts = np.array(samples.labels)
        errors = np.abs(counts - samples.estimates[:, 0])
        null_errors = np.abs(counts - self.outcome.rate)
        return {"gain": lambda weights: 1 - divide_or_nan(weights @ errors, weights @ null_errors)}


class CountPresenter(OutcomePresenter):
    model_name = "Poisson"

    def build_accuracy_elements(self, metrics, metric_table, held_out):
        return [metric_table, f"The worst patient had {held_out.iloc[:, -1].max():g} relapses."]


@pytest.fixture
def dataset(cohort, monkeypatch):
    """A dataset with a count outcome. The registries are patched only in this process, so folds need `jobs=1`."""
    monkeypatch.setitem(OUTCOME_TYPES, CountOutcome.kind, CountOutcome)
    monkeypatch.setitem(EVALUATOR_TYPES, CountOutcome.kind, CountEvaluator)
    monkeypatch.setitem(PRESENTERS, CountOutcome.kind, CountPresenter)
    counts = np.random.default_rng(0).poisson(3 * np.exp(cohort.level / 4))
    column = MetadataColumn.from_values("attacks", counts.tolist(), CountOutcome.kind)
    return Dataset([View(cohort.X.to_numpy())], outcomes=[column])


@pytest.mark.parametrize("settings", [{}, {"inference": "online"}, {"panel_size": 20}])
def test_new_type_is_fitted_saved_and_predicted(dataset, cohort, settings, tmp_path):
    save_model(fit_model(dataset, Settings(**settings)), tmp_path / "model.npz")
    model = load_model(tmp_path / "model.npz")
    prediction = predict_samples(model, [View(cohort.new_X.to_numpy())])
    predicted_counts = build_prediction_table(model, prediction)["attacks"]
    assert np.corrcoef(np.log(predicted_counts), cohort.new_level)[0, 1] > 0.8
    assert np.median(predicted_counts) == pytest.approx(3, rel=0.2)


def test_new_type_is_cross_validated_and_reported(dataset, cohort):
    validation = cross_validate_dataset(dataset, Settings(), n_folds=3, baselines=True, jobs=1)
    assert validation.metrics["attacks"]["baselines"]["ridge"]["gain"] > 0.2
    counts = dataset.outcomes[0].values
    page = make_report(fit_model(dataset, Settings()), cohort.X.to_numpy(), counts, validation=validation).html()
    assert "attacks is predicted moderately well" in page
    assert "at a higher attacks" in page
    assert "(Poisson model)" in page
    assert f"had {max(counts):g} relapses" in page


def test_new_type_is_evaluated_within_confounder_levels(dataset, cohort):
    severity = MetadataColumn.from_values("severity", np.where(cohort.level > 0, "high", "low").tolist())
    dataset = replace(dataset, annotations=[severity])
    metrics = cross_validate_dataset(dataset, Settings(), n_folds=3, jobs=1).metrics["attacks"]
    assert metrics["within"]["severity"]["gain"] == pytest.approx(metrics["gain"], abs=0.1)


def test_likelihood_parameters_are_estimated_from_all_chunks(dataset, monkeypatch):
    monkeypatch.setattr(storage, "MAX_CHUNK_ROWS", 17)
    data = Preprocessor.fit_transform(dataset, Settings())
    operator = data.build_operator()
    fit = VariationalFit(operator, data.targets, data.preprocessor.likelihoods, Settings())
    statistics = compute_sufficient_statistics(operator, data.targets, fit.state)
    n_events, exposure = statistics.scores.outcomes.likelihood_statistics[0]
    fit.update(statistics)
    assert n_events == data.targets.sum()
    assert fit.state.outcomes.likelihoods[0].rate == n_events / exposure

"""Decision thresholds for a target sensitivity or specificity."""

import numpy as np
import pytest

from hostfactor import FactorClassifier


@pytest.mark.filterwarnings("ignore:No factor")
@pytest.mark.parametrize(("criterion", "expected_label"), [("sensitivity", 1), ("specificity", 0)])
def test_constant_model_attains_the_criterion(criterion, expected_label):
    X = np.random.default_rng(0).normal(8, 1, (40, 30))
    model = FactorClassifier(**{criterion: 0.9}).fit(X, np.arange(40) % 2)
    assert not model.decision_function(X).any()
    assert np.all(model.predict(X) == expected_label)

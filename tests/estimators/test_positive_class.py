"""The parameter `positive` of the classifier."""

import numpy as np
import pytest

from hostfactor import FactorClassifier, InputError, load


def test_positive_reverses_the_signature_but_not_the_probabilities(classifier, cohort, tmp_path):
    FactorClassifier(positive="Well").fit(cohort.X, cohort.y).save(tmp_path / "model.npz")
    model = load(tmp_path)
    assert model.positive == "Well"
    assert model.model_.task_names == ["status:well"]
    np.testing.assert_allclose(model.signature()["weight"], -classifier.signature()["weight"], atol=0.01)
    np.testing.assert_allclose(model.predict_proba(cohort.X), classifier.predict_proba(cohort.X), atol=0.05)


def test_positive_must_be_one_of_two_classes(cohort):
    with pytest.raises(InputError, match=r"positive='ill' must be one of .* 'sick', 'well'"):
        FactorClassifier(positive="ill").fit(cohort.X, cohort.y)

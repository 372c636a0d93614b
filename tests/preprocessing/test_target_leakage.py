"""Detection of columns among the genes that encode an outcome."""

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, FactorRegressor, InputError, cross_validate
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._data.view import View
from hostfactor._outcomes import parse_survival_target
from hostfactor._preprocessing.target_leakage import (
    NOISELESS_MARKER_CODE,
    FeatureRole,
    detect_target_leakage,
    exclude_outcome_copies,
)


def make_noise(n_samples, n_features=60):
    return pd.DataFrame(np.random.default_rng(0).normal(8, 1, (n_samples, n_features))).add_prefix("g")


def detect_roles(X, outcome):
    """Return the role of each detected column of the DataFrame `X`, by name."""
    matches = detect_target_leakage(View(X.to_numpy(float), list(X.columns)), [outcome])
    return {X.columns[match.feature_index]: match.role for match in matches}


def make_classes(labels, name="diagnosis"):
    return MetadataColumn.from_values(name, list(labels), CLASSES)


@pytest.mark.parametrize("case", ["two classes", "three classes", "counts", "continuous"])
def test_column_that_encodes_the_outcome_is_excluded(cohort, case):
    rng = np.random.default_rng(0)
    if case == "continuous":
        estimator = FactorRegressor()
        y = rng.normal(size=120)
        label_code = np.exp(y / 2)
    else:
        estimator = FactorClassifier()
        y = rng.integers(0, 3 if case == "three classes" else 2, 120)
        label_code = (y + 1.0) % 3
    label_code[7] = np.nan
    X = (2**cohort.X * rng.uniform(1, 3, (120, 1))).round() if case == "counts" else cohort.X

    estimator.fit(X.assign(label_code=label_code), y)
    assert "Column 'label_code' only restates 'y', so it is not used as a gene." in estimator.notices_
    assert estimator.model_.modeled_genes == list(X.columns)


def test_copy_is_excluded_among_duplicate_genes():
    y = np.arange(60) % 2
    view = View(np.column_stack([make_noise(60, 3), y]), ["A", "A", "B", "label"])
    assert exclude_outcome_copies(view, [make_classes(y)])[0].tolist() == [False, False, True]


def test_marker_that_separates_the_classes_perfectly_is_kept(cohort):
    marker = 8 + 3 * (cohort.y == "sick") + np.random.default_rng(0).normal(0, 0.05, 120)
    estimator = FactorClassifier().fit(cohort.X.assign(XIST=marker), cohort.y)
    assert "XIST" in estimator.model_.modeled_genes


def test_weak_genes_of_rare_cell_types_are_not_detected_as_leakage():
    rng = np.random.default_rng(0)
    frequencies = np.geomspace(1, 0.01, 40)
    cell_types = rng.choice(40, 3000, p=frequencies / frequencies.sum())
    counts = rng.poisson(0.01, (3000, 2000)).astype(np.float32)
    counts[:, 0] = cell_types
    matches = detect_target_leakage(View(counts), [make_classes(cell_types)])
    assert [(match.feature_index, match.role) for match in matches] == [(0, FeatureRole.OUTCOME)]


@pytest.mark.filterwarnings("ignore:No factor")
@pytest.mark.parametrize(("n_samples", "n_discordant"), [(500, 10), (60, 1)])
def test_mutation_that_nearly_equals_the_class_predicts_it(n_samples, n_discordant):
    """With one discordant sample, the match is exact in one training fold, which must not decide again."""
    y = np.arange(n_samples) % 2
    mutation = y ^ np.isin(np.arange(n_samples), np.random.default_rng(0).permutation(n_samples)[:n_discordant])
    validation = cross_validate(FactorClassifier(), make_noise(n_samples).assign(m1=mutation), y, n_folds=3, jobs=1)
    assert validation.metrics["y"]["auc"] > 0.95


@pytest.mark.parametrize("n_features", [5, 60])
@pytest.mark.parametrize(
    ("name", "n_discordant", "expected_role"),
    [
        ("Diagnosis", 0, FeatureRole.OUTCOME),
        ("diagnosisCode", 0, FeatureRole.OUTCOME),
        ("class", 0, FeatureRole.OUTCOME),
        ("diagnosis", 3, FeatureRole.OUTCOME),
        ("diagnosis", 40, None),
        ("BCR-ABL1", 0, FeatureRole.MEASUREMENT),
        ("KRAS_status", 0, FeatureRole.MEASUREMENT),
        ("fusion", 0, FeatureRole.MEASUREMENT),
        ("mutation_status", 1, None),
        ("x17", 1, None),
        ("x17", 0, FeatureRole.AMBIGUOUS),
    ],
)
def test_role_of_an_indicator_depends_on_its_name_and_values(n_features, name, n_discordant, expected_role):
    y = np.arange(100) % 2
    X = make_noise(100, n_features).assign(**{name: y ^ (np.arange(100) < n_discordant)})
    assert detect_roles(X, make_classes(y)).get(name) is expected_role


def test_gene_with_the_name_of_the_outcome_is_a_measurement():
    y = np.arange(100) % 2
    X = make_noise(100).assign(ESR1=lambda X: X["g0"] + 10 * y, undetected=lambda X: X["g1"] * y)
    assert not detect_roles(X, make_classes(y, "ESR1"))


def test_chance_matches_among_few_samples_are_ignored():
    counts = pd.DataFrame(np.random.default_rng(0).poisson(0.5, (8, 20_000))).add_prefix("g")
    assert not detect_roles(counts, make_classes(np.arange(8) % 2))


@pytest.mark.parametrize("decimals", [(0, 6), (6, 0)])
def test_rounded_copy_of_a_continuous_outcome_is_detected_under_any_name(decimals):
    age = np.random.default_rng(0).uniform(20, 80, 200)
    outcome = MetadataColumn.from_values("age", age.round(decimals[0]).tolist())
    X = make_noise(200).assign(x17=-age.round(decimals[1]), clock=lambda X: age + X["g0"] / 2)
    assert detect_roles(X, outcome) == {"x17": FeatureRole.OUTCOME}


def test_time_and_event_of_a_survival_outcome_are_detected():
    rng = np.random.default_rng(0)
    months = rng.exponential(20, 100)
    events = rng.integers(0, 2, 100)
    outcome = parse_survival_target(["months", "event"], months.tolist(), events.tolist())
    X = make_noise(100).assign(days=30 * months, event=events)
    assert detect_roles(X, outcome) == {"days": FeatureRole.OUTCOME, "event": FeatureRole.OUTCOME}


@pytest.mark.filterwarnings("ignore:No factor")
def test_ambiguous_column_raises_and_is_used_with_a_warning_as_a_view():
    y = np.arange(60) % 2
    X = make_noise(60)
    with pytest.raises(InputError, match=r"'x17' is determined by 'y'.*remove it.*view of its own"):
        FactorClassifier().fit(X.assign(x17=y), y)
    views = {"expression": X, "calls": pd.DataFrame({"x17": y})}
    validation = cross_validate(FactorClassifier(), views, y, n_folds=3, jobs=1)
    assert validation.metrics["y"]["auc"] > 0.95
    assert NOISELESS_MARKER_CODE in [diagnostic.code for diagnostic in validation.diagnostics]


def test_copy_of_the_outcome_does_not_become_a_reference_gene(cohort):
    X = cohort.X + np.linspace(-3, 3, cohort.X.shape[1])
    acidity = (10.2 + 0.01 * cohort.level).rename("acidity")
    panel = FactorRegressor(panel_size=10).fit(X.assign(acidity=acidity), acidity)
    assert panel.model_.reference_weights
    assert "acidity" not in panel.panel_.index

"""A sample's prediction does not depend on the other samples of its file. A file may only be rejected as a whole."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import sparse
from typer.testing import CliRunner

from hostfactor import FactorClassifier, InputError
from hostfactor._simulation import make_factor_data
from hostfactor.cli.app import app
from tests.support.command_line import read_tsv

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

N_TRAIN = 120
N_NEW = 12
N_GENES = 80
N_FIRST_VIEW_GENES = 48
GENES = [f"G{index}" for index in range(N_GENES)]
MODEL_KINDS = ["whole", "counts", "panel", "cohorts", "cohort_panel", "views", "ranks", "covariates", "predictors"]

_RNG = np.random.default_rng(0)
_DEVIATIONS, _SCORES, _ = make_factor_data(N_TRAIN + N_NEW, N_GENES, 3, density=0.35, size=(0.3, 0.6), noise=0.3)
LOGS = _DEVIATIONS + _RNG.uniform(5, 11, N_GENES)
AGES = _RNG.integers(20, 45, len(LOGS))
LABELS = np.where(_SCORES[:, 0] + (AGES - 32) / 10 + _RNG.normal(0, 1, len(LOGS)) > 0, "sick", "healthy")
PLATFORM_OFFSETS = _RNG.normal(0, 0.7, N_GENES)
OUTLIER_OFFSETS = _RNG.normal(0, 1.5, N_GENES)


def replace_every(step, code):
    """Return a function that writes `code` into every `step`th gene of a sample."""
    return lambda logs: np.where(np.arange(N_GENES) % step, logs, code)


# The ways in which the logs of one sample may have been written.
ENCODINGS = {
    "log2": lambda logs: logs,
    "slightly higher": lambda logs: logs + 0.3,
    "higher": lambda logs: logs + 0.6,
    "far lower": lambda logs: logs - 3,
    "natural logs": lambda logs: logs * np.log(2),
    "common logs": lambda logs: logs * np.log10(2),
    "rounded logs": np.round,
    "linear": np.exp2,
    "counts": lambda logs: np.round(np.exp2(logs)),
    "shallow counts": lambda logs: np.round(np.exp2(logs - 9)),
    "Cts": lambda logs: 36 - logs,
    "second platform": lambda logs: logs + PLATFORM_OFFSETS,
    "second platform counts": lambda logs: np.round(np.exp2(logs - PLATFORM_OFFSETS)),
    "outlier": lambda logs: logs + OUTLIER_OFFSETS,
    "missing values": replace_every(3, np.nan),
    "zeros": replace_every(7, 0),
    "code -999": replace_every(11, -999),
    "code 99": replace_every(13, 99),
    "no second view": lambda logs: np.where(np.arange(N_GENES) < N_FIRST_VIEW_GENES, logs, np.nan),
}
# Per sample, its encoding, age and batch.
FILES = st.lists(
    st.tuples(
        st.sampled_from(["log2", "counts"]) | st.sampled_from(list(ENCODINGS)),
        st.sampled_from([25, 30, 41, 0, 99, -999, np.nan]),
        st.sampled_from(["1", "2", "3", "new", None]),
    ),
    min_size=2,
    max_size=N_NEW,
)
# In these files, the level or scale that most samples have is borderline, or wrong, for the others.
MOSTLY_OFFSET = [(encoding, 30, "1") for encoding in ["slightly higher"] * 8 + ["higher"] * 4]
MOSTLY_COUNTS = [(encoding, 30, "1") for encoding in ["counts"] * 8 + ["zeros", "code 99", "log2", "code -999"]]
MIXED_LEVELS = [(encoding, 30, "1") for encoding in ["higher", "far lower", "slightly higher", "log2"] * 3]
MIXED_PLATFORMS = [
    (encoding, age, "2")
    for encoding, age in [("second platform counts", 99), ("log2", 25), ("second platform", 30), ("zeros", 30)] * 2
]


def mark_slow_except(*quick_kinds):
    return [pytest.param(kind, marks=() if kind in quick_kinds else pytest.mark.slow) for kind in MODEL_KINDS]


def split_inputs(kind, X, metadata):
    """Return the arguments that a model of this kind takes, by name."""
    if kind == "views":
        return {"X": {"rna": X.iloc[:, :N_FIRST_VIEW_GENES], "protein": X.iloc[:, N_FIRST_VIEW_GENES:]}}
    if kind in ("covariates", "predictors"):
        return {"X": X, kind: metadata}
    return {"X": X}


@cache
def fit_classifier(kind):
    X = pd.DataFrame(LOGS[:N_TRAIN], columns=GENES)
    metadata = pd.DataFrame({"age": AGES[:N_TRAIN], "batch": ["1", "2", "new"] * (N_TRAIN // 3)})
    options = {}
    if kind == "counts":
        X = ENCODINGS["counts"](X)
    if kind.startswith("cohort"):
        X = pd.concat([X[:40], ENCODINGS["second platform"](X[40:80]), ENCODINGS["second platform counts"](X[80:])])
        options["cohorts"] = np.repeat(["first", "second", "sequenced"], 40)
    classifier = FactorClassifier(
        panel_size=10 if kind.endswith("panel") else None, likelihood="rank" if kind == "ranks" else "auto"
    )
    return classifier.fit(y=LABELS[:N_TRAIN], **split_inputs(kind, X, metadata), **options)


def build_tables(samples):
    """Return the expression table and the metadata of a value of `FILES`."""
    sample_ids = pd.Index([f"new{row}" for row in range(len(samples))], name="sample")
    rows = [ENCODINGS[encoding](LOGS[N_TRAIN + row]) for row, (encoding, _, _) in enumerate(samples)]
    metadata = pd.DataFrame([sample[1:] for sample in samples], sample_ids, ["age", "batch"])
    return pd.DataFrame(rows, sample_ids, GENES), metadata


def assert_independent(predict, X, metadata):
    """Assert that each row of a table that `predict` returns equals that of the sample alone, unless it is None."""
    table = predict(X, metadata)
    if table is None:
        return
    for sample_id in X.index:
        single_table = predict(X.loc[[sample_id]], metadata.loc[[sample_id]])
        if single_table is not None:
            pd.testing.assert_frame_equal(single_table, table.loc[[sample_id]], check_dtype=False, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("kind", mark_slow_except("whole", "panel"))
@settings(max_examples=12)
@given(samples=FILES)
@example(samples=MOSTLY_OFFSET)
@example(samples=MOSTLY_COUNTS)
@example(samples=MIXED_PLATFORMS)
def test_scores_do_not_depend_on_the_other_samples(kind, samples):
    """`decision_function` and `transform` accept shifted data, so this also covers the files that `predict` rejects."""
    classifier = fit_classifier(kind)

    def predict(X, metadata):
        inputs = split_inputs(kind, X, metadata)
        try:
            log_odds = classifier.decision_function(**inputs)
        except InputError:
            return None
        inputs.pop("predictors", None)
        return pd.DataFrame(np.column_stack([log_odds, classifier.transform(**inputs)]), X.index)

    assert_independent(predict, *build_tables(samples))


@pytest.mark.parametrize("kind", mark_slow_except("predictors"))
@settings(max_examples=12)
@given(samples=FILES)
@example(samples=MIXED_LEVELS)
@example(samples=MOSTLY_OFFSET)
@example(samples=MIXED_PLATFORMS)
def test_prediction_table_does_not_depend_on_the_other_samples(kind, samples):
    def predict(X, metadata):
        try:
            return fit_classifier(kind).predict_table(**split_inputs(kind, X, metadata))
        except InputError:
            return None

    assert_independent(predict, *build_tables(samples))


@pytest.mark.parametrize("kind", mark_slow_except())
@settings(max_examples=8)
@given(samples=FILES, has_samples_in_rows=st.booleans())
@example(samples=MIXED_LEVELS, has_samples_in_rows=False)
@example(samples=MIXED_PLATFORMS, has_samples_in_rows=True)
def test_predict_command_does_not_depend_on_the_other_samples(tmp_path_factory, kind, samples, has_samples_in_rows):
    directory = tmp_path_factory.mktemp(kind)
    fit_classifier(kind).save(directory / "model.npz")

    def predict(X, metadata):
        arguments = ["predict", str(directory / "model.npz"), "--out", str(directory / "predictions.tsv")]
        views = split_inputs(kind, X, metadata)["X"] if kind == "views" else {"": X}
        for name, table in views.items():
            path = directory / f"expression_{name}.tsv"
            (table if has_samples_in_rows else table.T.rename_axis("gene")).to_csv(path, sep="\t", na_rep="NA")
            arguments += ["--view", f"{name}={path}"] if name == "protein" else [str(path)]
        if kind in ("covariates", "predictors"):
            metadata.to_csv(directory / "samples.csv")
            arguments += ["--samples", str(directory / "samples.csv")]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0 or samples != MIXED_LEVELS or len(X) == 1 or kind == "ranks", result.output
        return None if result.exit_code else read_tsv(directory / "predictions.tsv")

    assert_independent(predict, *build_tables(samples))


@pytest.mark.parametrize("kind", ["whole", "counts", "panel", "cohorts", "cohort_panel"])
def test_file_that_mixes_readable_scales_is_accepted(kind):
    """Without such files, the properties above could hold only because every file is rejected."""
    encodings = ["log2", "far lower", "missing values"]
    encodings += ["second platform", "second platform counts"] if kind.startswith("cohort") else ["linear", "Cts"]
    X, _ = build_tables([(encoding, 30, "1") for encoding in encodings * 2])
    plain_X, _ = build_tables([("log2", 30, "1")] * len(X))
    classifier = fit_classifier(kind)
    is_complete = X.notna().all(axis=1)
    probabilities = classifier.predict_proba(X)[is_complete]
    np.testing.assert_allclose(probabilities, classifier.predict_proba(plain_X)[is_complete], atol=0.25)


@pytest.mark.parametrize("kind", ["whole", "counts", "cohorts"])
def test_absent_gene_equals_a_missing_value(kind):
    X, _ = build_tables(MIXED_LEVELS)
    classifier = fit_classifier(kind)
    expected = classifier.decision_function(X.assign(**dict.fromkeys(GENES[::8], np.nan)))
    np.testing.assert_allclose(classifier.decision_function(X.drop(columns=GENES[::8])), expected, atol=1e-8)


@pytest.mark.parametrize("kind", ["counts", "cohorts"])
def test_sparse_samples_get_the_scores_of_dense_samples(kind):
    X, _ = build_tables(MIXED_PLATFORMS)
    classifier = fit_classifier(kind)
    expected = classifier.decision_function(X)
    np.testing.assert_allclose(classifier.decision_function(sparse.csr_array(X.to_numpy())), expected, atol=1e-5)

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from hostfactor import FactorClassifier, FactorModel, InputError
from hostfactor.estimators._inputs import convert_labels, convert_training_variables
from hostfactor.estimators._views import convert_view


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


@pytest.mark.parametrize("convert", [np.asfortranarray, np.float64, sparse.csc_matrix, sparse.csr_array])
def test_every_container_gives_the_same_fit_and_is_not_modified(cohort, classifier, convert):
    X = convert(cohort.X.to_numpy(copy=True))
    model = FactorClassifier().fit(X, cohort.y)
    np.testing.assert_allclose(model.components_, classifier.components_, atol=1e-5)
    np.testing.assert_array_equal(to_dense(X), cohort.X)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda X: X.assign(G7=np.inf), "infinite.*'G7'"),
        (lambda X: X.assign(note="text"), "the column 'note' is not"),
        (lambda X: X.mul(X.index != "s9", axis=0), "zero or missing in sample 's9'"),
        (lambda X: X[:3], "3 sample"),
        (lambda X: X * 0 + 1, "No gene varies"),
    ],
)
def test_error_locates_invalid_values(cohort, corrupt, message):
    with pytest.raises(InputError, match=message):
        FactorModel().fit(corrupt(cohort.X))


def test_error_locates_an_infinite_value_in_prediction(cohort, classifier):
    with pytest.raises(InputError, match=r"infinite.*'G7'"):
        classifier.predict(cohort.X.assign(G7=-np.inf))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("n_samples", "n_genes"), [(4, 400), (6, 2), (120, 1)])
def test_few_samples_or_genes_give_finite_predictions(cohort, n_samples, n_genes):
    X = cohort.X.iloc[:n_samples, :n_genes]
    model = FactorClassifier().fit(X, np.arange(n_samples) % 2)
    assert np.isfinite(model.predict_proba(X)).all()


@pytest.mark.parametrize(
    ("name", "value"), [("head", "tree"), ("max_factors", 0), ("max_genes", 2.5), ("tpbn_a", 50), ("shrinkage", -1)]
)
def test_error_names_an_invalid_parameter(cohort, name, value):
    with pytest.raises(InputError, match=f"{name} must be"):
        FactorClassifier(**{name: value}).fit(cohort.X, cohort.y)


@pytest.mark.parametrize(
    ("X_index", "y_index", "expected"),
    [
        ([11, 12, 13], [13, 11, 12], "bca"),
        (pd.RangeIndex(1, 4), pd.RangeIndex(3, 0, -1), "cba"),
        (["11", "12", "13"], [13, 11, 12], "bca"),
        (pd.Index([0, 1, 2], name="id"), pd.Index([2, 0, 1], name="id"), "bca"),
        ([11, 12, 13], pd.RangeIndex(3), "abc"),
        (pd.RangeIndex(3), [7, 2, 4], "abc"),
        (["x", "y", "z"], [7, 2, 4], "abc"),
    ],
)
def test_integer_indexes_are_joined_as_ids_unless_they_are_row_numbers(X_index, y_index, expected):
    X = pd.DataFrame(np.eye(3), X_index)
    y = pd.Series(list("abc"), y_index)
    assert convert_labels(y, X, "y") == list(expected)


@pytest.mark.parametrize(("X_index", "y_index"), [([0, 1, 2], [2, 0, 1]), ([1, 2, 3], [0, 2, 3])])
def test_ambiguous_integer_indexes_are_rejected(X_index, y_index):
    X = pd.DataFrame(np.eye(3), X_index)
    y = pd.Series(list("abc"), y_index)
    with pytest.raises(InputError, match="number their rows differently"):
        convert_labels(y, X, "y")
    assert convert_labels(y.to_numpy(), X[::-1], "y") == list("abc")


def test_consecutive_integers_are_gene_names(cohort):
    X = cohort.X.set_axis(pd.RangeIndex(100, 500), axis=1)
    model = FactorModel().fit(X)
    np.testing.assert_allclose(model.transform(X.iloc[:, ::-1]), model.transform(X), atol=1e-6)


def test_missing_gene_name_is_rejected(cohort):
    with pytest.raises(InputError, match="1 genes without a name, the first in column 7"):
        FactorModel().fit(cohort.X.rename(columns={"G7": np.nan}))


@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_sparse_frame_keeps_its_values(fill_value):
    frame = pd.DataFrame({"A": [0, 1.5], "B": [np.nan, 2]})
    view = convert_view(frame.astype(pd.SparseDtype(float, fill_value)), None)
    np.testing.assert_array_equal(to_dense(view.values), frame)


def test_dask_frame_gives_the_same_fit(cohort, classifier):
    from_pandas = pytest.importorskip("dask.dataframe").from_pandas
    model = FactorClassifier().fit(from_pandas(cohort.X, npartitions=2, sort=False), cohort.y[::-1])
    np.testing.assert_allclose(model.components_, classifier.components_, atol=1e-3)
    with pytest.raises(InputError, match="the column 'note' is not"):
        model.predict(from_pandas(cohort.X.assign(note="text"), npartitions=2))


def test_score_joins_sample_weights_by_id(cohort, classifier):
    is_correct = cohort.new_y == classifier.predict(cohort.new_X)
    assert not is_correct.all()
    assert classifier.score(cohort.new_X, cohort.new_y, sample_weight=is_correct[::-1].astype(float)) == 1


def test_warning_is_attributed_to_the_caller(cohort, classifier):
    with pytest.warns(UserWarning, match="absent") as records:
        classifier.predict_proba(cohort.new_X.iloc[:, 5:])
    assert records[0].filename == __file__


def test_score_matches_several_outcomes_by_name(cohort):
    y = pd.DataFrame({"status": cohort.y, "level": np.where(cohort.level > 2, "high", "low")})
    model = FactorClassifier().fit(cohort.X, y)
    assert model.score(cohort.X, y[["level", "status"]]) == model.score(cohort.X, y) > 0.8


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (np.zeros((120, 2)), "one value per sample, but has the columns"),
        ("subject", r"got the string 'subject'.*metadata\['subject'\]"),
        ({"a": [1, 2], "b": [1]}, "one value per sample in each column"),
    ],
)
def test_argument_of_the_wrong_shape_is_rejected(cohort, groups, message):
    with pytest.raises(InputError, match=f"groups must have .*{message}"):
        FactorClassifier().fit(cohort.X, cohort.y, groups)


@pytest.mark.parametrize("wrap", [pd.Series, pd.Categorical, lambda values: {"batch": pd.Series(values)}])
def test_categorical_dtype_declares_classes_in_any_container(wrap):
    batches = pd.Categorical(np.arange(40) // 2)
    (column,) = convert_training_variables(wrap(batches), np.zeros((40, 1)), "covariate")
    assert len(column.levels) == 20


def test_only_the_convergence_warning_has_that_category(cohort):
    with pytest.warns(UserWarning, match="The cap|did not converge") as records:
        FactorModel(max_factors=1, max_iter=1).fit(cohort.X)
    assert sorted(record.category.__name__ for record in records) == ["ConvergenceWarning", "UserWarning"]

"""External validation of a fitted model: its accuracy, and the preservation of its networks, in new cohorts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import IndexArray
from hostfactor._data.dataset import Dataset, group_rows_by_cohort
from hostfactor._data.groups import encode_groups
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._data.name_matching import normalize_labels, normalize_name
from hostfactor._data.signatures import Signature
from hostfactor._data.view import View
from hostfactor._diagnostics import Diagnostic, get_messages, make_info
from hostfactor._errors import InputError
from hostfactor._evaluation import Metrics, get_metric_labels, get_primary_metric
from hostfactor._evaluation.metrics import (
    Bootstrap,
    compute_external_metrics,
    compute_metric_difference,
    validate_outcome_names,
)
from hostfactor._evaluation.preservation import compute_preservation
from hostfactor._evaluation.signatures import SignatureScores, build_comparison_table
from hostfactor._evaluation.verdict import format_result_repr
from hostfactor._formatting import format_items
from hostfactor._io.signatures import read_signatures
from hostfactor._model.aligner import CohortAligner
from hostfactor._model.alignment import TargetPrior, align_model
from hostfactor._model.drivers import build_driver_columns
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.matching import order_views_like_model
from hostfactor._model.prediction import Prediction
from hostfactor._model.serialization import load_model
from hostfactor._model.tables import add_true_values, build_clinical_baseline_table, build_prediction_table
from hostfactor._outcomes import CategoricalOutcome, Outcome, set_positive_class
from hostfactor._settings import get_view_value
from hostfactor.pipeline import predict_samples

DEFAULT_SPECIFICITY = 0.9


@dataclass(frozen=True, kw_only=True)
class ExternalValidation:
    """The result of `validate`.

    Attributes
    ----------
    model : FittedModel
        The model as it was given.
    predictions : DataFrame
        Each sample's prediction, cohort and true value.
    metrics : dict
        The metrics of each outcome that has labels.
    networks : DataFrame
        The preservation statistics, with a row per cohort and network.
    cohort_models : dict
        By cohort, the model that scored it, which is `model` itself unless the cohort was aligned.
    outcome_columns : list of MetadataColumn
        The true labels of each outcome, in the order of `predictions`.
    diagnostics : list of Diagnostic
        How each cohort was scored.
    variables : dict
        The values of each clinical predictor, in the order of `predictions`.
    """

    model: FittedModel
    predictions: pd.DataFrame
    metrics: dict[str, Metrics]
    networks: pd.DataFrame
    cohort_models: dict[str, FittedModel]
    outcome_columns: list[MetadataColumn]
    diagnostics: list[Diagnostic] = field(default_factory=list)
    variables: dict[str, list[Any]] = field(default_factory=dict)

    def __repr__(self) -> str:
        attributes = "metrics, predictions, networks, comparisons, models, notices"
        return format_result_repr(f"ExternalValidation in {format_items(self.cohort_models)}", self.metrics, attributes)

    @property
    def notices(self) -> list[str]:
        """The messages of `diagnostics`."""
        return get_messages(self.diagnostics)

    @property
    def comparisons(self) -> pd.DataFrame:
        """Each published signature beside the model, as in comparisons.tsv."""
        return build_comparison_table(self.metrics)

    @property
    def evaluated_outcomes(self) -> list[tuple[Outcome, MetadataColumn]]:
        """The outcomes that have metrics, each with its labels."""
        pairs = zip(self.model.outcomes, self.outcome_columns, strict=True)
        return [(outcome, column) for outcome, column in pairs if outcome.name in self.metrics]

    @property
    def models(self) -> dict[str, Any]:
        """By cohort, the estimator that scored it."""
        from hostfactor.estimators._supervised import make_estimator  # This imports scikit-learn.

        return {name: make_estimator(model) for name, model in self.cohort_models.items()}


def validate(
    estimator: Any,
    X: Any,
    y: Any,
    groups: Any = None,
    covariates: Any = None,
    *,
    predictors: Any = None,
    cohorts: Any = None,
    align: bool = False,
    prevalence: Any = None,
    reference: Any = None,
    scale: str | Mapping[str, str] = "auto",
    specificity: float = DEFAULT_SPECIFICITY,
    positive: Any = None,
    signatures: Any = None,
) -> ExternalValidation:
    """Evaluate a fitted estimator on external cohorts, as `hostfactor validate` does.

    Parameters
    ----------
    estimator : a fitted estimator with an outcome, or the path of a saved model
        It is not modified.
    X, y, groups, covariates, predictors
        As in the estimator's `fit`. For several cohorts, each may be a dict with an entry per cohort. A dict for `X`
        whose keys are the model's views is one cohort.
    cohorts : one value per sample, optional
        Each sample's cohort, if one table contains several.
    align : bool
        Whether to align a cohort even if no distribution shift is detected. A shifted cohort is always aligned.
    prevalence, reference, scale
        As in `aligned_to`. If `X` is a dict of cohorts, `reference` must be one too.
    specificity : float, default 0.9
        The specificity at which the sensitivity is reported.
    positive : optional
        The one of two classes whose sensitivity is reported. By default it is the model's positive class.
    signatures : dict, path or DataFrame, optional
        Published signatures to evaluate on the same samples, as in `cross_validate`.

    Returns
    -------
    ExternalValidation
        With `predictions`, `metrics`, `comparisons`, `networks`, `models` and `notices`. `report.validation_report`
        accepts it.
    """
    # These modules import scikit-learn, which the command line does not need.
    from sklearn.utils.validation import check_is_fitted

    from hostfactor.estimators._base import FactorEstimator
    from hostfactor.estimators._inputs import convert_cohorts, convert_gene_symbols

    if isinstance(estimator, str | os.PathLike):
        model = load_model(os.fspath(estimator))
    elif isinstance(estimator, FactorEstimator):
        check_is_fitted(estimator)
        model = estimator.model_
    else:
        raise InputError(f"estimator must be a fitted hostfactor estimator or a path; got {type(estimator).__name__}.")
    check_validation_options(model, specificity, positive)

    arguments = {"groups": groups, "covariates": covariates, "predictors": predictors, "reference": reference}
    datasets = {}
    target_priors = {}
    if _is_dict_of_cohorts(model, X, y):
        _check_cohort_keys(X, y, cohorts, arguments)
        for key in X:
            cohort_arguments = {name: (values or {}).get(key) for name, values in arguments.items()}
            with _add_cohort_context(str(key), n_cohorts=len(X)):
                dataset, prior = _convert_cohort(model, X[key], y[key], prevalence=prevalence, **cohort_arguments)
            datasets[str(key)] = dataset
            target_priors[str(key)] = prior
    else:
        dataset, prior = _convert_cohort(model, X, y, prevalence=prevalence, **arguments)
        if cohorts is None:
            datasets["new"] = dataset
            target_priors["new"] = prior
        else:
            for name, rows in group_rows_by_cohort(convert_cohorts(cohorts, X), dataset.get_sample_ids()).items():
                datasets[name] = dataset.take_rows(rows)
                cohort_reference = None if prior.reference is None else prior.reference.take_rows(rows)
                target_priors[name] = prior._replace(reference=cohort_reference)
    return validate_cohorts(
        model,
        datasets,
        target_priors=target_priors,
        always_align=align,
        scale=scale,
        specificity=specificity,
        positive=positive,
        symbols=convert_gene_symbols(getattr(estimator, "gene_symbols", None)),
        signatures=read_signatures(signatures),
    )


def _is_dict_of_cohorts(model: FittedModel, X: Any, y: Any) -> bool:
    """Return whether `X` maps cohort names to tables, as opposed to being one table or mapping view names."""
    if not isinstance(X, Mapping):
        return False
    if isinstance(y, Mapping) and X.keys() == y.keys():
        return True
    return {normalize_name(str(key)) for key in X}.isdisjoint(normalize_name(name) for name in model.view_names)


def _check_cohort_keys(X: Mapping[Any, Any], y: Any, cohorts: Any, arguments: Mapping[str, Any]) -> None:
    """Raise unless `y` and the optional `arguments` are dicts by the same cohorts as `X`."""
    keys = format_items(X)
    if cohorts is not None or not isinstance(y, Mapping) or X.keys() != y.keys():
        raise InputError(f"With a dict of cohorts for X, y must have the same keys, {keys}, and cohorts must be None.")
    for name, values in arguments.items():
        if values is not None and not (isinstance(values, Mapping) and values.keys() <= X.keys()):
            raise InputError(f"With a dict of cohorts for X, {name} must be a dict with keys among {keys}.")


def _convert_cohort(
    model: FittedModel,
    X: Any,
    y: Any,
    *,
    groups: Any,
    covariates: Any,
    predictors: Any,
    prevalence: Any,
    reference: Any,
) -> tuple[Dataset, TargetPrior]:
    """Convert the arguments of `validate` for one table of samples."""
    from hostfactor.estimators import _inputs, _views  # These import scikit-learn.

    views = order_views_like_model(model, _views.convert_views(X, None))
    outcomes = _inputs.convert_outcomes(model, y, X)
    # The model's own encoders parse the covariates and predictors, so their values are passed through unparsed.
    variables = _inputs.convert_variables(X, covariates, predictors)
    dataset = Dataset(
        views,
        outcomes=outcomes,
        covariates=[MetadataColumn(name, values, CLASSES) for name, values in variables.items()],
        groups=None if groups is None else _inputs.convert_labels(groups, X, "groups"),
    )
    return dataset, _inputs.convert_target_prior(model, X, prevalence, reference)


def check_validation_options(model: FittedModel, specificity: float, positive: Any) -> None:
    """Raise an `InputError` if `model` cannot be validated with these options."""
    if not model.outcomes:
        raise InputError("The model has no outcome, so there is no prediction to validate.")
    validate_outcome_names([outcome.name for outcome in model.outcomes], has_cohorts=True)
    if positive is not None and all(set_positive_class(outcome, positive) is None for outcome in model.outcomes):
        categorical_outcomes = [outcome for outcome in model.outcomes if isinstance(outcome, CategoricalOutcome)]
        classes = format_items((label for outcome in categorical_outcomes for label in outcome.classes), 20)
        available = f"the classes {classes}" if classes else "no unordered classes"
        outcome_names = format_items(outcome.name for outcome in model.outcomes)
        raise InputError(
            f"{str(positive)!r} is not a class of the model, which predicts {outcome_names} and has {available}. "
            "To rename a class, use --label."
        )
    if not 0 < specificity < 1:
        raise InputError(f"The specificity must be between 0 and 1, such as 0.9, not {specificity:g}.")


def validate_cohorts(
    model: FittedModel,
    datasets: Mapping[str, Dataset],
    *,
    target_priors: Mapping[str, TargetPrior] | None = None,
    always_align: bool = False,
    scale: str | Mapping[str, str] = "auto",
    symbols: Mapping[str, str] | None = None,
    specificity: float = DEFAULT_SPECIFICITY,
    positive: Any = None,
    signatures: Sequence[Signature] = (),
) -> ExternalValidation:
    """Predict and evaluate each cohort. The options are those of `validate`.

    Parameters
    ----------
    datasets : mapping
        The cohorts by name. Their views and outcomes are in the order of the model's.
    target_priors : mapping, optional
        By cohort, the prevalence or reference samples that its alignment uses.
    symbols : mapping, optional
        Gene symbols by gene id, for matching genes across id types.
    """
    check_validation_options(model, specificity, positive)
    diagnostics = []
    tables = []
    networks = {}
    cohort_models = {}
    cohort_scales = {}
    for fold, (name, dataset) in enumerate(datasets.items(), start=1):
        prior = (target_priors or {}).get(name, TargetPrior())
        with _add_cohort_context(name, n_cohorts=len(datasets)):
            _check_labels(dataset)
            scored = _predict_cohort(model, dataset, prior, always_align=always_align, scale=scale, symbols=symbols)
        # The alignment and the prediction can report the same finding.
        diagnostics += [diagnostic.add_prefix(f"{name}: ") for diagnostic in dict.fromkeys(scored.diagnostics)]
        table = build_prediction_table(scored.model, scored.prediction)
        tables.append(table.assign(fold=fold, cohort=name, **build_driver_columns(scored.model, scored.prediction)))
        cohort_models[name] = scored.model
        is_aligned = scored.model is not model
        preservation_model = scored.model if is_aligned else _adopt_cohort_transforms(model, dataset.views, scale)
        networks[name] = compute_preservation(preservation_model, dataset.views)
        # The model recognizes Cts by their direction, which the values alone do not show.
        cohort_scales[name] = {
            view.name: "ct" if transform.is_ct else get_view_value("scale", scale, transform.name)
            for transform, view in zip(preservation_model.views, dataset.views, strict=True)
        }
        cohort_scales[name] |= {transform.name: "ranks" for transform in model.views if transform.scale == "ranks"}

    signature_scores = SignatureScores.from_cohorts(signatures, datasets, cohort_scales, symbols)
    predictions = pd.concat(tables)
    cohorts = predictions["fold"].to_numpy()
    scorer = _CohortScorer(
        predictions=predictions,
        clinical_predictions=_predict_clinical_baseline(model, datasets, cohorts),
        bootstrap=Bootstrap(_encode_cohort_groups(datasets), seed=0, is_cross_validation=False, cohorts=cohorts),
        specificity=specificity,
        positive=positive,
        signature_scores=signature_scores,
        alignments={name: _get_alignment_assumption(aligned, model) for name, aligned in cohort_models.items()},
    )
    columns = _concatenate_outcomes(list(datasets.values()))
    metrics = {}
    for outcome, column in zip(model.outcomes, columns, strict=True):
        if column.observed_mask.any():
            metrics[outcome.name] = scorer.score_outcome(outcome, column)
        else:
            message = f"No sample has a value for {outcome.name!r}, so it is not validated."
            diagnostics.append(make_info("outcome_not_validated", message, outcome=outcome.name))
    diagnostics += signature_scores.diagnose(metrics)
    return ExternalValidation(
        model=model,
        predictions=add_true_values(predictions, model.outcomes, columns),
        metrics=metrics,
        networks=pd.concat(networks, names=["cohort"]),
        cohort_models=cohort_models,
        outcome_columns=columns,
        variables={variable.name: _concatenate_values(datasets, variable.name) for variable in model.predictors},
        diagnostics=diagnostics,
    )


def _concatenate_values(datasets: Mapping[str, Dataset], column_name: str) -> list[Any]:
    """Concatenate a covariate or predictor over the cohorts, with None where a cohort lacks it."""
    return [
        value
        for dataset in datasets.values()
        for value in dataset.get_covariate_values().get(column_name, [None] * dataset.n_samples)
    ]


@contextmanager
def _add_cohort_context(name: str, *, n_cohorts: int) -> Iterator[None]:
    """Prefix an `InputError` with the name of the cohort, if there are several."""
    try:
        yield
    except InputError as error:
        if n_cohorts == 1:
            raise
        raise InputError(f"In cohort {name!r}: {error}") from error


def _check_labels(dataset: Dataset) -> None:
    if not any(column.observed_mask.any() for column in dataset.outcomes):
        raise InputError(f"No sample has a value for {dataset.outcomes[0].name!r}. Without labels, use predict.")


class _ScoredCohort(NamedTuple):
    model: FittedModel  # The given model, or its alignment to the cohort.
    prediction: Prediction
    diagnostics: list[Diagnostic]


def _predict_cohort(
    model: FittedModel,
    dataset: Dataset,
    prior: TargetPrior,
    *,
    always_align: bool,
    scale: str | Mapping[str, str],
    symbols: Mapping[str, str] | None,
) -> _ScoredCohort:
    """Predict one cohort without using its labels. It is aligned if that is requested or a shift is detected."""
    variables = dataset.get_covariate_values()
    diagnostics = []
    if not always_align and prior.prevalence is None and prior.reference is None:
        # After an error, the alignment may still match the genes. Otherwise it raises an error of its own.
        with suppress(InputError):
            prediction = predict_samples(model, dataset.views, variables, scale=scale)
            if not prediction.is_shifted:
                message = "No shift from the training data was found, so the model was used as it is."
                return _ScoredCohort(model, prediction, [make_info("no_shift", message), *prediction.diagnostics])
            diagnostics.append(make_info("distribution_shift", prediction.shift_description))
    aligned_model = align_model(model, dataset.views, variables, prior, scale=scale, symbols=symbols)
    prediction = predict_samples(aligned_model, dataset.views, variables, check_shift=False)
    if aligned_model.alignment is not None:
        diagnostics += aligned_model.alignment.diagnostics
    diagnostics += prediction.diagnostics
    if prior.reference is not None:
        message = (
            "The reference samples are among those tested, which biases the accuracy of the predicted labels upward "
            "but not the ranking."
        )
        diagnostics.append(make_info("reference_samples_tested", message))
    return _ScoredCohort(aligned_model, prediction, diagnostics)


def _get_alignment_assumption(cohort_model: FittedModel, model: FittedModel) -> str | None:
    """Return what the alignment of a cohort assumed, or None if the validation did not align it."""
    if cohort_model is model or cohort_model.alignment is None:
        return None
    return cohort_model.alignment.assumption


def _predict_clinical_baseline(
    model: FittedModel, datasets: Mapping[str, Dataset], folds: IndexArray
) -> pd.DataFrame | None:
    """Predict all samples from the clinical predictors alone, or return None if the model has none."""
    if model.clinical is None:
        return None
    tables = [build_clinical_baseline_table(model, dataset.get_covariate_values()) for dataset in datasets.values()]
    return pd.concat(tables).assign(fold=folds)


def _concatenate_outcomes(datasets: Sequence[Dataset]) -> list[MetadataColumn]:
    return [
        replace(first_column, values=[value for dataset in datasets for value in dataset.outcomes[index].values])
        for index, first_column in enumerate(datasets[0].outcomes)
    ]


def _encode_cohort_groups(datasets: Mapping[str, Dataset]) -> IndexArray:
    """Encode the groups of all cohorts. A sample without a group forms its own, and no group spans two cohorts."""
    keys = []
    for name, dataset in datasets.items():
        for row, group in enumerate(normalize_labels(dataset.groups or [None] * dataset.n_samples)):
            # The brackets distinguish a group that is a number from a row index.
            keys.append(f"{name}/{row}" if group is None else f"{name}/[{group!r}]")
    return encode_groups(np.array(keys))


@dataclass(frozen=True, kw_only=True)
class _CohortScorer:
    """The predictions for all cohorts, from which each outcome's entry in metrics.json is computed."""

    predictions: pd.DataFrame
    clinical_predictions: pd.DataFrame | None
    bootstrap: Bootstrap
    specificity: float
    positive: Any
    signature_scores: SignatureScores
    alignments: dict[str, str | None]  # By cohort, what its alignment assumed.

    def score_outcome(self, outcome: Outcome, column: MetadataColumn) -> Metrics:
        """Compute the metrics of all cohorts together, and of each cohort that has labels."""
        if self.positive is not None:
            outcome = set_positive_class(outcome, self.positive) or outcome
        metrics = self._score_rows(outcome, column, np.arange(len(self.predictions)))
        metrics["cohorts"] = {}
        for name, alignment in self.alignments.items():
            rows = np.flatnonzero(self.predictions["cohort"] == name)
            if column.observed_mask[rows].any():
                metrics["cohorts"][name] = self._score_rows(outcome, column, rows) | {"alignment": alignment}
        return metrics | self.signature_scores.compare_with_model(outcome, column, self.predictions, self.bootstrap)

    def _score_rows(self, outcome: Outcome, column: MetadataColumn, rows: IndexArray) -> Metrics:
        """Compute the metrics of the samples at `rows`, and the gain over the clinical predictors alone."""
        labels = column.take_rows(rows)
        predictions = self.predictions.iloc[rows]
        bootstrap = self.bootstrap.take_rows(rows)
        metrics = compute_external_metrics(outcome, labels, predictions, bootstrap, self.specificity)
        if self.clinical_predictions is None or get_primary_metric(outcome).key not in metrics:
            return metrics
        clinical_predictions = self.clinical_predictions.iloc[rows]
        # Predictors that are blank or constant are not a meaningful reference.
        if clinical_predictions[outcome.estimate_names[0]].nunique() <= 1:
            return metrics
        clinical_metrics = compute_external_metrics(outcome, labels, clinical_predictions, bootstrap, self.specificity)
        keys = [key for name in get_metric_labels(outcome) for key in (name, f"{name}_interval")]
        difference = compute_metric_difference(outcome, labels, predictions, clinical_predictions, bootstrap)
        metrics["alone"] = {"predictors": {key: clinical_metrics[key] for key in keys} | difference}
        return metrics


def _adopt_cohort_transforms(model: FittedModel, views: list[View], scale: str | Mapping[str, str]) -> FittedModel:
    """Use the cohort's own log transforms if possible. Correlations need them, however prediction read the values."""
    try:
        return replace(model, views=CohortAligner(model, views, {}, scale, {}).build_model(None).views)
    except InputError:
        return model

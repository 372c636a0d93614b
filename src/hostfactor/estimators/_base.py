"""The base class of the estimators, and the unsupervised `FactorModel`."""

import numbers
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from hostfactor._arrays import FloatArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn
from hostfactor._data.operator_device import upload_values
from hostfactor._data.view import View
from hostfactor._diagnostics import Severity, get_messages
from hostfactor._errors import InputError, emit_warning
from hostfactor._formatting import format_items
from hostfactor._io.prior_sets import read_prior_sets
from hostfactor._model import tables
from hostfactor._model.alignment import align_model, select_training_cohort
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.intervals import Imputation, impute_view, require_gibbs
from hostfactor._model.matching import order_views_like_model
from hostfactor._model.prediction import Prediction
from hostfactor._model.serialization import save_model
from hostfactor._outcomes import ORDERED, SURVIVAL
from hostfactor._progress import show_notebook_progress
from hostfactor._settings import FactorSettings, Settings, is_placeholder
from hostfactor._streaming import StreamingFit
from hostfactor.estimators._attributes import FittedAttributesMixin
from hostfactor.estimators._docstrings import complete_docstring
from hostfactor.estimators._inputs import (
    add_expected_classes,
    apply_positive_class,
    convert_cohorts,
    convert_columns,
    convert_gene_symbols,
    convert_labels,
    convert_outcomes,
    convert_target_prior,
    convert_training_variables,
    convert_variables,
    parse_like_training,
)
from hostfactor.estimators._views import convert_views, get_sample_ids
from hostfactor.pipeline import fit_model, predict_samples

# The codes of the diagnostics that report a variational fit or a Markov chain that has not converged.
CONVERGENCE_CODE_PREFIXES = ("not_converged", "gibbs_")


class FactorEstimator(FittedAttributesMixin, TransformerMixin, BaseEstimator):
    """The methods that all estimators share. A subclass inherits its parameters from a class of `_settings`."""

    device: str
    gene_symbols: Any
    outcome_kind: ClassVar[str | None] = None
    # With metadata routing enabled, searches and pipelines pass these arguments without a set_*_request call.
    __metadata_request__fit: ClassVar = {"groups": True, "covariates": True, "cohorts": True}
    __metadata_request__transform: ClassVar = {"covariates": True}

    def fit(self, X: Any, y: Any = None, groups: Any = None, covariates: Any = None, *, cohorts: Any = None) -> Self:
        """Fit the factors.

        Parameters
        ----------
        X : array-like, sparse matrix, DataFrame or AnnData of shape (n_samples, n_genes), dict of them, or MuData
            The measurements, with NaN for missing values. The views of a dict or a MuData are joined by sample id.
        y : None
            It is ignored, and exists for compatibility with scikit-learn.
        groups : array-like of shape (n_samples,), optional
            The subject of each sample, if a subject can have several samples.
        covariates : DataFrame, dict or array-like, optional
            Variables, such as the batch, whose effects are removed from the genes.
        cohorts : array-like of shape (n_samples,), optional
            The cohort of each sample. Each cohort is normalized separately.

        Returns
        -------
        self
        """
        return self._fit_dataset(self._build_dataset(X, y, groups, covariates, cohorts=cohorts))

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        groups: Any = None,
        covariates: Any = None,
        predictors: Any = None,
    ) -> Self:
        """Update the model with one more batch of samples. It cannot continue from `fit` or `load`.

        Parameters
        ----------
        X, y, groups, covariates, predictors
            As in `fit`.
        classes : array-like, optional
            All classes of `y`, in case the first batch lacks some.

        Returns
        -------
        self
        """
        streaming_fit = self.__dict__.get("_streaming_fit")
        batch = self._build_dataset(X, y, groups, covariates, predictors, classes=classes)
        if streaming_fit is not None:
            batch = self._apply_training_formats(batch, X, y, convert_variables(X, covariates, predictors))
        is_fitted = hasattr(self, "model_")
        if is_fitted:
            self._validate_n_features(batch.views)
        if streaming_fit is None:
            if is_fitted:
                emit_warning("partial_fit cannot continue from fit or load, so it starts a new model.")
            streaming_fit = StreamingFit(self._build_settings())
        model = streaming_fit.add_batch(batch)
        self._streaming_fit = streaming_fit
        return self._finish_fit(model)

    def transform(self, X: Any, covariates: Any = None) -> FloatArray:
        """Compute the factor scores, from the genes alone.

        Parameters
        ----------
        X : as in `fit`
            Genes are matched by name. Absent genes and missing values are integrated out.
        covariates : as in `fit`, optional
            Covariates that are not given are inferred from the genes.

        Returns
        -------
        ndarray of shape (n_samples, n_factors_)
            The posterior mean of each score.
        """
        scores = self._predict_samples(X, covariates, signature_only=True).result.scores
        output_config = getattr(self, "_sklearn_output_config", {})
        output_format = output_config.get("transform", get_config()["transform_output"])
        if output_format != "pandas" or isinstance(X, pd.DataFrame):
            return scores
        # scikit-learn keeps the index of a DataFrame, but does not know the sample ids of views or of an AnnData.
        return pd.DataFrame(scores, get_sample_ids(X))

    def fit_transform(
        self, X: Any, y: Any = None, groups: Any = None, covariates: Any = None, **fit_params: Any
    ) -> FloatArray:
        """Fit the model, and compute the factor scores of the training samples.

        Parameters
        ----------
        X, y, groups, covariates, **fit_params
            As in `fit`.

        Returns
        -------
        ndarray of shape (n_samples, n_factors_)
        """
        return self.fit(X, y, groups, covariates, **fit_params).transform(X, covariates)

    def predict_table(self, X: Any, covariates: Any = None, predictors: Any = None) -> pd.DataFrame:
        """Compute the table that `hostfactor predict` writes.

        Parameters
        ----------
        X, covariates
            As in `transform`.
        predictors : DataFrame, dict or array-like, optional
            The clinical predictors. They are required if the model was fitted with any.

        Returns
        -------
        DataFrame
            One row per sample, with the predictions, any credible intervals, and the flag `far_from_training`.
        """
        prediction = self._predict_samples(X, covariates, predictors, reject_shift=True)
        return tables.build_prediction_table(self.model_, prediction)

    def impute(self, X: Any, view: str | None = None, covariates: Any = None) -> Imputation:
        """Impute the missing values of a view, including those of the samples that lack it.

        Parameters
        ----------
        X, covariates
            As in `transform`.
        view : str, optional
            The name of the view. The default is the first.

        Returns
        -------
        named tuple of DataFrames
            `values`, and the bounds `lower90` and `upper90` of their intervals, on the scale of the input.
        """
        prediction = self._predict_samples(X, covariates, signature_only=True)
        views = self._convert_new_views(X)
        view_name = view or self.model_.views[0].name
        return impute_view(self.model_, views, convert_variables(X, covariates), prediction, view_name)

    def aligned_to(
        self,
        X: Any,
        covariates: Any = None,
        *,
        prevalence: Any = None,
        reference: Any = None,
        scale: str | Mapping[str, str] = "auto",
    ) -> Self:
        """Return a copy of the model that is aligned to a cohort's platform, and can score single samples of it.

        The cohort's distribution of outcomes is estimated from its genes, unless `prevalence` or `reference` gives it.

        Parameters
        ----------
        X, covariates
            The cohort, as in `transform`.
        prevalence : float or dict, optional
            The frequency of the positive class, or the frequencies by class.
        reference : like `y`, optional
            The outcome of the samples for which it is known. It is mutually exclusive with `prevalence`.
        scale : str or dict, default='auto'
            The scale of the cohort's values, for all views or by view name.

        Returns
        -------
        estimator
            A fitted estimator of the same class.
        """
        views = self._convert_new_views(X)
        prior = convert_target_prior(self.model_, X, prevalence, reference)
        variables = convert_variables(X, covariates)
        symbols = convert_gene_symbols(self.gene_symbols)
        return self._copy_with_model(align_model(self.model_, views, variables, prior, scale=scale, symbols=symbols))

    def select_cohort(self, name: str) -> Self:
        """Return a copy of a multi-cohort model that assumes the platform of one training cohort for all samples.

        By default, each sample is assigned to the most similar cohort, which a small panel often cannot identify.

        Parameters
        ----------
        name : str
            A value of `cohorts` in `fit`.

        Returns
        -------
        estimator
            A fitted estimator of the same class.
        """
        check_is_fitted(self)
        return self._copy_with_model(select_training_cohort(self.model_, str(name)))

    def score_intervals(self, X: Any, covariates: Any = None) -> pd.DataFrame:
        """Compute the 90% credible intervals of the factor scores, after Gibbs sampling.

        Parameters
        ----------
        X, covariates
            As in `transform`.

        Returns
        -------
        DataFrame
            One row per sample, with the lower and upper bound of each factor's score.
        """
        prediction = self._predict_samples(X, covariates, signature_only=True)
        return tables.build_score_interval_table(self.model_, prediction)

    def to_arviz(self) -> Any:
        """Export the traces of Gibbs sampling to ArviZ.

        Returns
        -------
        xarray.DataTree
            Its variable `posterior.trace` has the dimensions chain, draw and quantity.
        """
        from arviz_base import from_dict  # Slow to import.

        check_is_fitted(self)
        traces = require_gibbs(self.model_.traces)
        groups = {"posterior": {"trace": traces.values}}
        return from_dict(groups, coords={"quantity": traces.names}, dims={"trace": ["quantity"]})

    def to_newick(self) -> str:
        """Export the tree of the factors, after a fit with `tree=True`.

        Returns
        -------
        str
            The tree in Newick format, with each clade's support as its label.
        """
        check_is_fitted(self)
        ibp = self.model_.ibp
        if ibp is None or ibp.tree is None:
            raise InputError("Only a model fitted with prior 'ibp' and tree=True has a tree.")
        return ibp.tree.to_newick(self.model_.factors.names)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the factors.

        Parameters
        ----------
        input_features : array-like of str, optional
            The names of the input genes. Only their number is validated.

        Returns
        -------
        ndarray of shape (n_factors_,)
        """
        check_is_fitted(self)
        if input_features is not None and len(input_features) != self.n_features_in_:
            raise InputError(f"input_features should have length equal to the {self.n_features_in_} genes of X.")
        return np.array(self.model_.factors.names, dtype=object)

    def save(self, path: Path | str) -> None:
        """Write the model to a file that `hostfactor.load` and the command line read. Nothing is pickled.

        Parameters
        ----------
        path : path-like
            The output file, such as model.npz.
        """
        check_is_fitted(self)
        save_model(self.model_, path)

    def __sklearn_clone__(self) -> Self:
        """Copy the parameters as scikit-learn does, except that an estimator given as `atlas` stays fitted."""
        unfitted = super().__sklearn_clone__()
        unfitted.atlas = self.get_params(deep=False)["atlas"]
        return unfitted

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _build_dataset(
        self,
        X: Any,
        y: Any,
        groups: Any,
        covariates: Any,
        predictors: Any = None,
        cohorts: Any = None,
        *,
        classes: Any = None,
    ) -> Dataset:
        views = convert_views(X, self)
        outcomes = self._parse_outcomes(y, X)
        if classes is not None:
            if len(outcomes) != 1 or self.outcome_kind not in (CLASSES, ORDERED):
                raise InputError("classes applies only to a model with one categorical or ordinal outcome. Omit it.")
            outcomes = [add_expected_classes(outcomes[0], classes)]
        group_labels = None if groups is None else convert_labels(groups, X, "groups")
        return Dataset(
            views,
            outcomes=apply_positive_class(outcomes, getattr(self, "positive", None)),
            covariates=convert_training_variables(covariates, X, "covariate"),
            predictors=convert_training_variables(predictors, X, "predictor"),
            groups=group_labels,
            cohorts=None if cohorts is None else convert_cohorts(cohorts, X),
        )

    def _apply_training_formats(self, batch: Dataset, X: Any, y: Any, variables: dict[str, list[Any]]) -> Dataset:
        """Parse the numeric columns of a later `batch` with the kinds and notations of the first batch."""
        model = self.model_
        columns = parse_like_training(variables, [*model.covariates, *model.predictors])
        column_by_name = {column.name: column for column in columns}
        has_numeric_outcomes = self.outcome_kind in (CONTINUOUS, SURVIVAL)
        return replace(
            batch,
            outcomes=self._parse_test_y(y, X) if has_numeric_outcomes else batch.outcomes,
            covariates=[column_by_name.get(column.name, column) for column in batch.covariates],
            predictors=[column_by_name.get(column.name, column) for column in batch.predictors],
        )

    def _parse_outcomes(self, y: Any, X: Any) -> list[MetadataColumn]:
        return []

    def _parse_test_y(self, y: Any, X: Any) -> list[MetadataColumn]:
        """Parse the `y` of new samples, for a fitted model."""
        return convert_outcomes(self.model_, y, X)

    def _build_settings(self) -> Settings:
        """Collect the parameters, with an integer seed in place of any other `random_state`."""
        settings = Settings(**self.get_params(deep=False))
        sources = settings.prior_sets if isinstance(settings.prior_sets, list | tuple) else [settings.prior_sets]
        if sources and all(isinstance(source, str | os.PathLike) and not is_placeholder(source) for source in sources):
            settings.prior_sets = read_prior_sets([Path(source) for source in sources])
        settings.gene_symbols = convert_gene_symbols(settings.gene_symbols)
        if not isinstance(settings.random_state, numbers.Integral):
            settings.random_state = check_random_state(settings.random_state).randint(2**31 - 1)
        return settings

    def _fit_dataset(self, dataset: Dataset) -> Self:
        self.__dict__.pop("_streaming_fit", None)
        with show_notebook_progress() as progress:
            return self._finish_fit(fit_model(dataset, self._build_settings(), progress))

    def _copy_with_model(self, model: FittedModel) -> Self:
        estimator = clone(self)
        estimator._set_fitted_attributes(model)
        return estimator

    def _finish_fit(self, model: FittedModel) -> Self:
        """Set the attributes of a newly fitted `model`, and issue its warnings."""
        self._set_fitted_attributes(model)
        for diagnostic in model.fit_record.diagnostics:
            if diagnostic.severity is Severity.WARNING:
                # Users often silence ConvergenceWarning, which must not hide a warning about their data.
                is_convergence = diagnostic.code.startswith(CONVERGENCE_CODE_PREFIXES)
                emit_warning(diagnostic.message, ConvergenceWarning if is_convergence else UserWarning)
        return self

    def _convert_new_views(self, X: Any) -> list[View]:
        """Convert `X` to views in the order of the fitted model's."""
        check_is_fitted(self)
        views = order_views_like_model(self.model_, convert_views(X, self))
        self._validate_n_features(views)
        return views

    def _validate_n_features(self, views: list[View]) -> None:
        """Raise the error that scikit-learn expects if a view that is matched by position has the wrong width."""
        for transform, view in zip(self.model_.views, order_views_like_model(self.model_, views), strict=True):
            is_positional = view.genes is None or transform.input_genes is None
            if is_positional and view.n_genes != transform.n_inputs:
                subject = "X" if len(self.model_.views) == 1 else f"View {transform.name!r}"
                raise InputError(
                    f"{subject} has {view.n_genes} features, but {type(self).__name__} is expecting "
                    f"{transform.n_inputs} features as input."
                )

    def _predict_samples(
        self,
        X: Any,
        covariates: Any,
        predictors: Any = None,
        *,
        reject_shift: bool = False,
        signature_only: bool = False,
    ) -> Prediction:
        """Run a prediction, and issue its diagnostics as warnings.

        `reject_shift` makes shifted data an error, for results that are not only a ranking.
        """
        views = self._convert_new_views(X)
        if self.device == "cuda":
            views = [replace(view, values=upload_values(view.values)) for view in views]
        variables = convert_variables(X, covariates)
        if predictors is not None:
            predictor_values = convert_columns(predictors, X, "predictor")
            unexpected_names = predictor_values.keys() - {variable.name for variable in self.model_.predictors}
            if unexpected_names:
                names = format_items(sorted(unexpected_names))
                raise InputError(f"The model was not fitted with the predictor {names}.")
            variables |= predictor_values
        prediction = predict_samples(self.model_, views, variables, signature_only=signature_only)
        if reject_shift and self.model_.outcomes:
            prediction.raise_if_shifted()
        for message in get_messages(prediction.diagnostics):
            emit_warning(message)
        return prediction


@complete_docstring("fit(X)")
class FactorModel(FactorEstimator, FactorSettings):
    """Sparse Bayesian factor analysis of an expression matrix, which learns the number of factors."""

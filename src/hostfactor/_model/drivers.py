"""The drivers of a prediction: the terms of the linear predictor η that contribute most to it, as text."""

import numpy as np

from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.linear_predictor import format_term_name
from hostfactor._model.prediction import Prediction
from hostfactor._outcomes import Outcome, get_decision_boundary

# A prediction lists this many drivers at most, of which a later one needs this fraction of the first's contribution.
MAX_DRIVERS = 2
MIN_DRIVER_FRACTION = 1 / 4
# A network that drives a prediction is named by this many genes.
N_NAMING_GENES = 3


def build_driver_columns(model: FittedModel, prediction: Prediction) -> dict[str, np.ndarray]:
    """Describe, per outcome and sample, the terms of η that contribute most to the prediction.

    Contributions count toward the predicted label or, without one, away from the average sample. Of several tasks, that
    with the highest η is described. A network is named by its strongest genes, because each fold numbers its own.
    """
    result = prediction.result
    predictor_names = {format_term_name(variable): variable.name for variable in model.predictors}
    whole_terms = {predictor_names.get(name, name): term for name, term in prediction.additive_terms.items()}
    if model.n_factors or not result.values.size:
        inputs = result.scores
        weights = model.linear_predictor.factor_weights
        input_names = _format_network_names(model)
        whole_terms["single genes"] = result.direct
    else:
        inputs = result.values
        weights = model.linear_predictor.feature_weights
        input_names = model.modeled_genes

    # Each term of each sample has an index into `labels`. The index -1 selects the empty label.
    input_labels = [f"{direction} {name}" for name in input_names for direction in ("low", "high")]
    labels = np.array([*input_labels, *whole_terms, ""], object)
    rows = np.arange(len(inputs))
    input_label_indices = 2 * np.arange(len(input_names)) + (inputs > 0)
    term_label_indices = np.tile(len(input_labels) + np.arange(len(whole_terms)), (len(rows), 1))
    label_indices = np.hstack([input_label_indices, term_label_indices])

    columns = {}
    for outcome, tasks in model.outcome_slices:
        top_tasks = tasks.start + result.eta[:, tasks].argmax(axis=1)
        whole_contributions = [term[rows, top_tasks] for term in whole_terms.values()]
        contributions = np.column_stack([inputs * weights[top_tasks], *whole_contributions])
        boundary = get_decision_boundary(outcome) if len(outcome.task_names) == 1 else -np.inf
        margins = contributions.sum(axis=1) if boundary is None else result.eta[rows, top_tasks] - boundary
        contributions *= np.sign(margins)[:, None]

        top_terms = np.argsort(-contributions, axis=1, kind="stable")[:, :MAX_DRIVERS]
        top_contributions = np.take_along_axis(contributions, top_terms, axis=1)
        is_driver = top_contributions > np.maximum(MIN_DRIVER_FRACTION * top_contributions[:, :1], 0)
        driver_indices = np.where(is_driver, np.take_along_axis(label_indices, top_terms, axis=1), -1)
        combinations, inverse = np.unique(driver_indices, axis=0, return_inverse=True)
        texts = np.array(["; ".join(filter(None, labels[indices])) for indices in combinations], object)
        columns[format_driver_column_name(outcome)] = texts[inverse.ravel()]
    return columns


def format_driver_column_name(outcome: Outcome) -> str:
    return f"driven_by({outcome.name})"


def _format_network_names(model: FittedModel) -> list[str]:
    """Name each network by the genes with its largest positive loadings."""
    genes = model.modeled_genes
    sort_keys = -model.factors.loadings * np.sqrt(model.relative_sds)
    top_indices = np.argpartition(sort_keys, min(N_NAMING_GENES, len(genes)) - 1, axis=1)[:, :N_NAMING_GENES]
    names = []
    for factor_keys, indices in zip(sort_keys, np.sort(top_indices, axis=1), strict=True):
        ranked_indices = indices[np.argsort(factor_keys[indices], kind="stable")]
        names.append(f"network ({', '.join(genes[index] for index in ranked_indices)})")
    return names

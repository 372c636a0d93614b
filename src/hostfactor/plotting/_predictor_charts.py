"""The charts of a predictor: how its variance divides, its weights, and its nonlinear terms."""

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._model import tables
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.linear_predictor import KernelTerm
from hostfactor._outcomes import CategoricalOutcome, OrdinalOutcome, Outcome, SurvivalOutcome
from hostfactor._plotting.chart import FOREGROUND, Axis, Chart, Heatmap, Points, plot_bars
from hostfactor.plotting._names import NamedModel, make_name_formatter

# The limits of the charts of weights.
MAX_NETWORK_BARS = 8
MAX_GENE_BARS = 30
MAX_CLINICAL_BARS = 20

# A nonlinear term is plotted on a grid of scores within ±SURFACE_LIMIT standard deviations, with a subsample on top.
SURFACE_LIMIT = 2.5
SURFACE_GRID_SIZE = 24
SURFACE_SAMPLE_COUNT = 400


def select_kernels(model: FittedModel, tasks: slice) -> list[KernelTerm]:
    """Select the nonlinear terms of the tasks in the slice `tasks`."""
    return [kernel for kernel in model.kernels or [] if tasks.start <= kernel.task < tasks.stop]


def select_largest_weights(weights: FloatArray, max_count: int) -> IndexArray:
    """Return the indices of at most `max_count` nonzero weights, in descending order of magnitude."""
    order = np.argsort(-np.abs(weights), kind="stable")[:max_count]
    return order[weights[order] != 0]


def _describe_task(model: FittedModel, task: int) -> tuple[str, float]:
    """Return what a higher linear predictor of `task` does, and the scale of its weights."""
    outcome, tasks = next((outcome, tasks) for outcome, tasks in model.outcome_slices if task < tasks.stop)
    match outcome:
        case CategoricalOutcome():
            effect = f"favors {outcome.task_classes[task - tasks.start]}"
        case OrdinalOutcome():
            effect = f"predicts a higher {outcome.name}, toward {outcome.classes[-1]}"
        case SurvivalOutcome():
            effect = "raises the hazard, so that the event comes earlier"
        case _:
            effect = f"predicts a higher {outcome.name}"
    return effect, outcome.score_scaling.scale


def build_prediction_fraction_chart(named: NamedModel, outcome_name: str) -> Chart:
    """Plot the fraction of a prediction's variance that each of its largest terms carries."""
    factor_fractions = named.prediction_fractions[outcome_name][:-1]
    # Two bars are reserved for the other networks and the direct weights.
    top_factors = np.argsort(-factor_fractions, kind="stable")[: MAX_NETWORK_BARS - 2]
    fractions = {named.network_labels[factor]: factor_fractions[factor] for factor in top_factors}
    if n_others := named.model.n_factors - len(top_factors):
        fractions[f"other networks ({n_others})"] = factor_fractions.sum() - factor_fractions[top_factors].sum()
    fractions["direct genes"] = named.prediction_fractions[outcome_name][-1]
    format_names = make_name_formatter(named.model)
    fractions |= {format_names(term): fraction for term, fraction in named.additive_fractions[outcome_name].items()}
    caption = "The shares add up to 100%. Direct genes add what no network captures."
    return plot_bars(
        title=f"Share of the prediction: {outcome_name}",
        value_label="Share of its variance",
        category_label="Part",
        categories=list(fractions),
        values=np.array(list(fractions.values())),
        caption=caption + named.format_replication_footnote(top_factors),
        is_percent=True,
    )


def build_view_fraction_chart(model: FittedModel, outcome: Outcome, tasks: slice) -> Chart:
    """Plot each view's fraction of the variance of a prediction."""
    fractions = tables.build_view_fraction_table(model).iloc[tasks].mean()
    caption = (
        "Of the variance of the features' part of the prediction, in the training samples. Correlated views divide "
        "it between them, so a view with a small share may still predict well alone."
    )
    return plot_bars(
        title=f"Each view's share: {outcome.name}",
        value_label="Share of the variance",
        category_label="View",
        categories=model.view_names,
        values=fractions.to_numpy(),
        caption=caption,
        is_percent=True,
    )


def build_weight_chart(named: NamedModel, task: int) -> Chart | None:
    """Plot one task's largest weights, of networks or, without any, of genes. Return None if all are zero."""
    model = named.model
    effect, scale = _describe_task(model, task)
    if model.n_factors:
        weights = model.linear_predictor.factor_weights[task]
        indices = select_largest_weights(weights, MAX_NETWORK_BARS)
        labels = named.network_labels
        unit = "network's score"
        footnote = named.format_replication_footnote(indices)
    else:
        weights = model.linear_predictor.feature_weights[task]
        indices = select_largest_weights(weights, MAX_GENE_BARS)
        labels = named.networks.symbols
        unit = "gene"
        footnote = ""
    if not len(indices):
        return None
    caption = f"To the right of zero, a higher value {effect}. Weights are per standard deviation of the {unit}."
    return plot_bars(
        title=f"Largest weights: {model.task_names[task]}",
        value_label="Weight",
        category_label="Network" if model.n_factors else "Gene",
        categories=[labels[index] for index in indices],
        values=weights[indices] * scale,
        caption=caption + footnote,
    )


def build_clinical_weight_chart(model: FittedModel, task: int) -> Chart:
    """Plot one task's largest weights of clinical predictors."""
    assert model.clinical is not None
    effect, scale = _describe_task(model, task)
    weight_by_name: dict[str, float] = {}
    for predictor, columns in zip(model.predictors, model.clinical.column_slices, strict=True):
        weights = model.clinical.weights[task, columns] * scale
        names = [predictor.name]
        if predictor.levels:
            # Convert the weights of standardized indicators to differences from the average sample.
            level_effects = weights / predictor.sd
            weights = level_effects - predictor.mean @ level_effects
            names = [f"{predictor.name} {level}" for level in predictor.levels]
        weight_by_name |= dict(zip(names, weights, strict=True))
    largest_names = sorted(weight_by_name, key=lambda name: -abs(weight_by_name[name]))[:MAX_CLINICAL_BARS]
    plotted_names = [name for name in weight_by_name if name in largest_names]
    caption = (
        f"To the right of zero, a level or a higher value {effect}. Levels are relative to the average sample, and "
        "measurements are per standard deviation."
    )
    return plot_bars(
        title=f"Clinical predictors: {model.task_names[task]}",
        value_label="Weight",
        category_label="Predictor",
        categories=plotted_names,
        values=np.array([weight_by_name[name] for name in plotted_names]),
        caption=caption,
    )


def build_nonlinear_chart(model: FittedModel, kernel: KernelTerm, scores: FloatArray) -> Chart:
    """Plot a Gaussian process term over the one or two factors that affect it most."""
    effect, scale = _describe_task(model, kernel.task)
    title = f"Nonlinear part: {model.task_names[kernel.task]}"
    stride = max(len(scores) // SURFACE_SAMPLE_COUNT, 1)
    scores = scores[::stride]

    def evaluate_term(points: FloatArray) -> FloatArray:
        return scale * kernel.compute_basis(points) @ kernel.weights

    def compute_importance(factor: int) -> float:
        ablated_scores = scores.copy()
        ablated_scores[:, factor] = 0
        return np.var(evaluate_term(scores) - evaluate_term(ablated_scores)).item()

    factors = sorted(kernel.factor_indices.tolist(), key=compute_importance, reverse=True)
    x_axis = Axis(f"Score of network {factors[0] + 1}")
    if len(factors) == 1:
        points = Points(scores[:, factors[0]], evaluate_term(scores))
        caption = f"A point per sample. A higher value {effect}."
        return Chart(title=title, x_axis=x_axis, y_axis=Axis("Nonlinear term"), marks=[points], caption=caption)

    coordinates, cell_size = np.linspace(-SURFACE_LIMIT, SURFACE_LIMIT, SURFACE_GRID_SIZE, retstep=True)
    grid_x, grid_y = np.meshgrid(coordinates, coordinates)
    grid = np.zeros((grid_x.size, scores.shape[1]))
    grid[:, factors[0]] = grid_x.ravel()
    grid[:, factors[1]] = grid_y.ravel()
    values = evaluate_term(grid)
    cells = Heatmap(
        grid_x, grid_y, values=values, color_limit=np.abs(values).max(), has_colorbar=True, cell_size=float(cell_size)
    )
    plane_scores = scores[:, factors[:2]]
    visible_scores = plane_scores[np.abs(plane_scores).max(axis=1) < SURFACE_LIMIT]
    caption = f"Red {effect}, and blue does the opposite. Points are samples."
    if len(factors) > 2:
        caption += " Its other networks are at their average."
    return Chart(
        title=title,
        x_axis=x_axis,
        y_axis=Axis(f"Score of network {factors[1] + 1}"),
        marks=[cells, Points(visible_scores[:, 0], visible_scores[:, 1], color=FOREGROUND)],
        caption=caption,
    )

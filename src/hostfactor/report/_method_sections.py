"""The report's sections on how the model was fitted: Indian buffet, Convergence, Notices and Methods."""

import numpy as np
import pandas as pd

from hostfactor._associations.multiple_testing import MAX_Q_VALUE
from hostfactor._diagnostics import get_messages
from hostfactor._evaluation import get_primary_metric
from hostfactor._evaluation.validity import N_PERMUTATIONS
from hostfactor._formatting import format_count, join_words
from hostfactor._model.fitted_model import ChainTraces, Clade, FittedModel
from hostfactor._model.intervals import CREDIBLE_PERCENT, TAIL_PROBABILITIES
from hostfactor._model.posterior import MIN_REPLICABILITY
from hostfactor._preprocessing.view_transform import ViewTransform
from hostfactor.interpretation._networks import MAX_CORE_SIZE
from hostfactor.plotting._names import describe_setting, make_name_formatter
from hostfactor.plotting._sampler_charts import (
    build_dendrogram_chart,
    build_factor_count_chart,
    build_factor_count_trace_chart,
    build_gene_selection_chart,
    build_objective_chart,
    build_trace_chart,
)
from hostfactor.report._association_sections import describe_test_methods
from hostfactor.report._data import ReportData
from hostfactor.report._outcomes import get_presenter
from hostfactor.report._page import BulletList, Element, ListItem, Section, Table

MAX_TRACE_PLOTS = 6

# How each scale is transformed: as a sentence for a single view, and as a phrase for one of several.
_SCALE_SENTENCES = {
    "ranks": "Values were replaced by their ranks within each gene",
    "fractions": "Fractions were transformed to log odds",
    "shares": "Compositions were transformed to centered log ratios",
    "counts": "Counts were normalized for library size and log2-transformed",
    "linear": "Values were log2-transformed",
    "log": "Values were taken to be on a log scale",
}
_SCALE_PHRASES = {
    "ranks": "ranks",
    "fractions": "fractions, as log odds",
    "shares": "compositions, as centered log ratios",
    "counts": "counts, normalized for library size and logged",
    "linear": "intensities, logged",
    "log": "used as given",
}
_PRIOR_NAMES = {"ibp": "Indian buffet process"}
_INFERENCE_NAMES = {"vb": "variational Bayes", "online": "online variational Bayes", "gibbs": "Gibbs sampling"}
_MEMBERSHIP_CRITERIA = {
    "posterior": "whose loading was confidently different from zero under the posterior",
    "empirical_null": "whose loading differed from the factor's empirical null, at a false discovery rate of 1%",
    "3sd": "whose absolute loading exceeded three standard deviations of the factor's loadings",
}
_STACKING_DESCRIPTION = (
    "a weighted average of linear fits: ridge regressions on the most strongly associated genes and on the factor "
    "scores, and one or more on all genes, with the weights set by inner cross-validation. A network's share of "
    "the prediction comes from projecting that average on the factors"
)
_PANEL_DESCRIPTION = (
    "a weighted sum of the panel's genes. They were chosen by forward selection to reproduce {}, allowing for the "
    "measurement error of another assay, and the weights were then calibrated on the training samples"
)
_SETTING_VALUE_NAMES = {"None": "not set", "True": "yes", "False": "no"}


def build_ibp_section(data: ReportData) -> Section | None:
    """Present the results of the Indian buffet process prior: the number of factors, gene selection and the tree."""
    ibp = data.model.ibp
    if ibp is None:
        return None
    lower, upper = np.quantile(ibp.factor_counts, TAIL_PROBABILITIES, method="inverted_cdf")
    factor_range = format_count(upper, "factor") if lower == upper else f"{lower} to {upper} factors"
    n_selected = int(np.sum(ibp.gene_selection > 0.5))
    elements: list[Element] = [
        f"A draw has {factor_range} of three genes or more ({CREDIBLE_PERCENT}% credible interval). The report shows "
        f"{data.model.n_factors}, with any that are broad or smaller. Of "
        f"{format_count(len(ibp.gene_selection), 'modeled gene')}, {n_selected:,} are probably in a network.",
        build_factor_count_trace_chart(ibp),
        build_factor_count_chart(ibp),
        build_gene_selection_chart(ibp),
    ]
    clades = ibp.tree.list_clades() if ibp.tree else []
    if clades:
        elements.append(build_dendrogram_chart(clades, data.network_labels))
        inner_clades = clades[:-1]
        if inner_clades:
            elements.append(_build_clade_table(inner_clades))
        else:
            elements.append("No clade is in more than half of the draws.")
    return Section("Indian buffet", elements, id="buffet")


def _build_clade_table(clades: list[Clade]) -> Table:
    columns = {
        "networks": [", ".join(str(factor + 1) for factor in sorted(clade.factors)) for clade in clades],
        "correlation": [round(1 - clade.height, 2) for clade in clades],
        "support": [round(clade.support, 2) for clade in clades],
    }
    return Table("Clades", pd.DataFrame(columns), "The correlation is between the clade's branches.")


def build_convergence_section(data: ReportData) -> Section:
    """Present the objective of a variational fit, or the traces and R-hat of a Gibbs sampler."""
    traces = data.model.traces
    if traces is None:
        elements = _present_objective(data.model)
    else:
        elements = _present_traces(data.model, traces) + _present_chain_agreement(data, traces)
    if data.model.fit_record.converged:
        status, *details = elements
        elements = [status, Section("Traces of the fit", details, is_collapsed=True)] if details else elements
    return Section("Convergence", elements, id="convergence")


def _present_objective(model: FittedModel) -> list[Element]:
    record = model.fit_record
    n_sweeps = len(record.objective)
    status = "converged after" if record.converged else "had not converged when it was stopped after"
    elements: list[Element] = [f"The fit {status} {format_count(n_sweeps, 'sweep')}."]
    if n_sweeps > 1:
        elements.append(build_objective_chart(record.objective))
    return elements


def _present_traces(model: FittedModel, traces: ChainTraces) -> list[Element]:
    n_chains, n_draws, _ = traces.values.shape
    status = "passed" if model.fit_record.converged else "did not pass"
    elements: list[Element] = [
        f"The sampler {status} its checks, with {format_count(n_chains, 'chain')} of "
        f"{format_count(n_draws, 'kept draw')}. The checks cover the log likelihood and each training sample's "
        "prediction, of which the least converged are shown."
    ]
    elements += [build_trace_chart(traces, index) for index in range(len(traces.names))[:MAX_TRACE_PLOTS]]
    columns = {
        "quantity": list(map(make_name_formatter(model), traces.names)),
        "R-hat": traces.r_hat.astype(float).round(3),
        "effective draws": traces.ess.round(),
    }
    caption = "Chains that agree have an R-hat near 1. The number of factors and their weights need not."
    return [*elements, Table("R-hat", pd.DataFrame(columns), caption)]


def _present_chain_agreement(data: ReportData, traces: ChainTraces) -> list[Element]:
    if np.isnan(traces.chain_agreement).all():
        return []
    factors = np.flatnonzero(traces.has_chain_disagreement)
    if not factors.size:
        return ["Every chain found each of the networks."]
    columns = {
        "network": [data.network_labels[factor] for factor in factors],
        "agreement": traces.chain_agreement[factors].round(2),
    }
    caption = (
        "The data do not identify these networks, so their loadings average several modes. The checks above are "
        "unaffected by that. Agreement is the lowest correlation of one chain's loadings with the others'."
    )
    caption += data.format_replication_footnote(factors)
    return [Table("Networks on which the chains differ", pd.DataFrame(columns), caption)]


def build_notices_section(data: ReportData) -> Section | None:
    """List the messages of all diagnostics."""
    items = [ListItem(message) for message in data.fit_messages + get_messages(data.diagnostics)]
    return Section("Notices", [BulletList(items)], id="notices") if items else None


def build_methods_section(data: ReportData) -> Section:
    """Write the methods for a paper, and tabulate the settings."""
    sentences_by_paragraph = [
        _describe_preprocessing(data) + _describe_factor_model(data.model),
        _describe_predictor(data) + _describe_cross_validation(data),
        _describe_networks(data) + describe_test_methods(data),
    ]
    paragraphs = [" ".join(sentences) for sentences in sentences_by_paragraph if sentences]
    settings = data.model.fit_record.settings
    columns = {
        "setting": [describe_setting(name).removeprefix("the ") for name in settings],
        "value": [_SETTING_VALUE_NAMES.get(str(value), str(value)) for value in settings.values()],
    }
    table = Table("Settings", pd.DataFrame(columns), "summary.json has the parameter names.")
    return Section("Methods", [*paragraphs, Section("All settings", [table], is_collapsed=True)], id="methods")


def describe_view_scale(view: ViewTransform) -> str:
    """Describe the scale and the transformation of one of several views."""
    phrase = _SCALE_PHRASES[view.scale]
    if view.rank_transform is not None and view.scale != "ranks":
        phrase += ", and then ranked"
    return phrase


def _describe_preprocessing(data: ReportData) -> list[str]:
    model = data.model
    settings = model.fit_record.settings
    first_view = model.views[0]
    is_multiview = len(model.views) > 1
    n_inputs = len(model.genes)
    subject = f"A set of {n_inputs:,} features" if is_multiview else f"Expression of {n_inputs:,} genes"
    dependencies = ", ".join(f"{name} {version}" for name, version in data.versions.items() if name != "hostfactor")
    sentences = [
        f"{subject} in {model.fit_record.n_samples:,} samples was analyzed with hostfactor "
        f"{data.versions['hostfactor']} ({dependencies}), using seed {settings['random_state']}."
    ]

    if is_multiview:
        views = join_words(
            f"{view.name} ({format_count(len(view.genes), 'feature')}; {describe_view_scale(view)})"
            for view in model.views
        )
        sentences.append(f"The views were {views}. Features were standardized, and each factor had a scale per view.")
    if model.cohorts:
        cohorts = join_words(f"{cohort.name} ({format_count(cohort.n_samples, 'sample')})" for cohort in model.cohorts)
        sentences.append(
            f"The cohorts {cohorts} were each put on a log scale and standardized, adjusting for their outcome mix."
        )
    elif not is_multiview:
        transformation = _SCALE_SENTENCES[first_view.scale]
        if first_view.log_transform.scale != "counts" and len(first_view.log_transform.reference_indices):
            transformation += " and normalized for each sample's overall level"
        sentences.append(f"{transformation}, and genes were standardized.")

    n_modeled = len(model.modeled_genes)
    if not model.is_panel and n_modeled < n_inputs:
        has_one_criterion = not is_multiview and first_view.rank_transform is None
        criterion = f"by their {settings['select_by']} and " if has_one_criterion else ""
        sentences.append(f"{n_modeled:,} genes were kept, {criterion}without regard to outcomes.")
    ranked_views = [view.name for view in model.views if view.rank_transform is not None]
    if ranked_views:
        subject = f"The values of {join_words(ranked_views)}" if is_multiview else "The values"
        qualifier = "" if model.traces else ", approximated"
        sentences.append(f"{subject} entered by the rank likelihood{qualifier}.")
    if model.covariates:
        sentences.append(f"Expression was adjusted for {join_words(covariate.name for covariate in model.covariates)}.")
    return sentences


def _describe_factor_model(model: FittedModel) -> list[str]:
    settings = model.fit_record.settings
    if model.is_panel:
        result = f"and its predictor was reduced to a panel of {format_count(model.n_required_genes, 'gene')}"
    elif settings["n_factors"]:
        result = f"with the number of factors fixed at {model.n_factors}"
    else:
        result = f"and found {format_count(model.n_factors, 'factor')} (at most {settings['max_factors']})"
    prior = _PRIOR_NAMES.get(settings["prior"], settings["prior"])
    inference = _INFERENCE_NAMES[settings["inference"]]
    sentences = [f"A sparse Bayesian factor model with the {prior} prior was fitted by {inference}, {result}."]
    for diagnostic in model.fit_record.diagnostics:
        if diagnostic.code == "atlas_used":
            sentences += ["The networks of an atlas gave the prior means of the loadings.", diagnostic.message]
        elif diagnostic.code == "prior_sets_used":
            sentences += ["Gene sets gave the prior means of the loadings.", diagnostic.message]

    if model.ibp and model.ibp.likelihood_power < 1:
        power = model.ibp.likelihood_power
        sentences.append(f"The likelihood of the expression values was tempered, with the power {power:g}.")
    if model.ibp and model.ibp.tree:
        sentences.append("A coalescent tree over the factors was sampled with them; we report its majority consensus.")
    if model.traces is not None:
        sampling = (
            f"We ran {format_count(settings['n_chains'], 'chain')} of {settings['n_burnin']:,} burn-in and "
            f"{model.traces.n_draws:,} further sweeps"
        )
        max_r_hat = np.fmax.reduce(model.traces.r_hat[model.traces.must_converge])
        if not np.isnan(max_r_hat):
            sampling += f"; the largest R-hat of the likelihood and the predictions was {max_r_hat:.2f}"
        sentences.append(f"{sampling}.")
    return sentences


def _describe_predictor(data: ReportData) -> list[str]:
    model = data.model
    if not model.outcomes:
        return []
    settings = model.fit_record.settings
    is_ensemble = settings["joint"] and settings["direct_genes"]
    if model.is_panel:
        method = _PANEL_DESCRIPTION.format(
            "an ensemble of ridge regressions on all genes" if is_ensemble else "a regression on the factor scores"
        )
    elif not is_ensemble:
        method = "a sparse regression on the factor scores"
    elif model.traces:
        method = "the posterior mean of a regression on the factor scores and on a few genes, chosen by the sampler"
    else:
        method = _STACKING_DESCRIPTION
    presenters = [get_presenter(outcome) for outcome in model.outcomes]
    outcomes = join_words(f"{presenter.outcome.name} ({presenter.model_name} model)" for presenter in presenters)
    sentences = [
        f"The factors were fitted {'with' if settings['joint'] else 'without'} the outcomes.",
        f"The predictor of {outcomes} was then {method}.",
    ]
    if model.is_panel and model.reference_weights:
        symbols = data.networks.input_symbols
        references = join_words(symbols.get(gene, gene) for gene in model.reference_weights)
        sentences.append(f"Each sample was normalized by the panel's reference genes alone: {references}.")
    sentences += filter(None, (presenter.describe_threshold() for presenter in presenters))

    if model.clinical:
        predictors = join_words(predictor.name for predictor in model.predictors)
        sentences.append(
            f"Its out-of-fold predictions were combined with {predictors} in a ridge regression, averaged over the "
            "strength of the prior. Missing values were set to the training mean."
        )
    if model.kernels is not None:
        condition = "" if model.kernels else " if the evidence favored it, which it did not"
        sentences.append(
            "A Gaussian process on the scores of a few networks, chosen by the marginal likelihood, was "
            f"added{condition}."
        )
    return sentences


def _describe_cross_validation(data: ReportData) -> list[str]:
    if not data.metrics:
        return []
    all_metrics = list(data.metrics.values())
    n_folds = max(metrics["n_folds"] for metrics in all_metrics)
    is_grouped = any(metrics.get("n_groups", np.inf) < metrics["n_samples"] for metrics in all_metrics)
    grouping = " and the samples of each subject or group kept together" if is_grouped else ""
    steps = (
        "preprocessing, fitting and the selection of the panel" if data.model.is_panel else "preprocessing and fitting"
    )
    folds = f"{n_folds} folds"
    if left_out := all_metrics[0].get("left_out"):
        folds += f", one per {'cohort' if all_metrics[0]['folds_are_cohorts'] else f'level of {left_out}'}"
    sentences = [
        f"Accuracy was estimated by cross-validation over {folds}, with {steps} repeated in each fold{grouping}."
    ]
    if any("cohorts" in metrics for metrics in all_metrics):
        sentences.append("A cohort that was left out was aligned to the others without its labels.")
    primary_metrics = map(get_primary_metric, data.model.outcomes)
    rank_based_labels = dict.fromkeys(metric.label for metric in primary_metrics if metric.is_rank_based)
    if rank_based_labels:
        sentences.append(f"For {join_words(rank_based_labels)}, only samples of the same fold were compared.")
    sentences.append(
        "Intervals are score intervals for proportions and otherwise from a bootstrap, with the variance raised up to "
        "twofold for the overlap of the training sets."
    )
    if any("p_value" in metrics for metrics in all_metrics):
        sentences.append(
            f"The permutation test repeated the cross-validation on {N_PERMUTATIONS} shuffles of the labels, with "
            "ridge regression in place of the model."
        )
    return sentences


def _describe_networks(data: ReportData) -> list[str]:
    if not data.model.n_factors:
        return []
    factors = data.model.factors
    rule = data.networks.rule
    sentences = []
    is_rotated = np.any(np.triu(factors.correlation, 1))
    if is_rotated:
        sentences.append("Factors could be correlated, and were rotated by a sparse prior on their loadings.")
    criterion = _MEMBERSHIP_CRITERIA["empirical_null" if is_rotated and rule == "posterior" else rule]
    sentences.append(f"A factor's network comprised the genes {criterion}.")
    if not np.isnan(factors.replicability).all():
        sentences.append(
            "Replicability was the geometric mean of a factor's best correlations, in its loadings, with the factors "
            f"of two fits to disjoint halves of the subjects; {MIN_REPLICABILITY} or more was taken as replicating."
        )
    index = data.networks.gene_set_index
    if len(index.terms):
        gene_sets = f"{format_count(len(index.terms), 'gene set')} ({join_words(index.terms['source'].unique())})"
        sentences.append(
            f"The members among each factor's {MAX_CORE_SIZE} largest loadings (for a broad factor, its strongest "
            f"genes) were tested, by direction, against {gene_sets} by one-sided hypergeometric tests, with the "
            f"{len(index.background):,} modeled genes as background. P-values were corrected by the "
            f"Benjamini-Hochberg method within each factor and direction, and q ≤ {MAX_Q_VALUE} was taken as "
            "significant."
        )
    return sentences

"""The descriptions of the parameters and attributes, which the estimators' class docstrings share."""

import inspect
import textwrap
from collections.abc import Callable, Sequence

from hostfactor._settings import CHOICES

# Each entry is (type, description). The type of a parameter that has string choices is taken from `CHOICES`.
PARAMETERS = {
    "prior": ("", "The prior on the loadings. 'ibp', the Indian buffet process, is always fitted by Gibbs sampling."),
    "inference": (
        "",
        "The inference method: variational Bayes, stochastic variational inference on minibatches, or Gibbs sampling.",
    ),
    "head": ("", "The likelihood of a categorical outcome."),
    "positive": (
        "label or None",
        "The positive class of a binary outcome, to which the weights, `sensitivity` and `prevalence` refer. None "
        "selects the class that is not the control.",
    ),
    "sensitivity": (
        "float or None",
        "For a binary outcome, the cross-validated sensitivity that the decision threshold is chosen to attain.",
    ),
    "specificity": (
        "float or None",
        "The specificity to attain, as an alternative to `sensitivity`. If both are None, the more probable class "
        "is predicted.",
    ),
    "atlas": (
        "'auto', 'blood', None, fitted estimator or path",
        "Networks that were learned elsewhere, as the prior of the loadings. 'auto' uses the bundled blood atlas in a "
        "variational fit of blood. Any fitted or saved model can be an atlas.",
    ),
    "prior_sets": (
        "dict, path, list of paths or None",
        "Gene sets by name, or their GMT files. Each set that the data support becomes the prior of a factor, "
        "which takes its name.",
    ),
    "gene_symbols": (
        "dict, Series or None",
        "The symbol of each gene id, for ids such as microarray probes that hostfactor cannot look up. The atlas, the "
        "prior sets and the genes of a panel are matched through it. A saved model does not keep it.",
    ),
    "max_factors": ("int", "The maximum number of factors, up to 1,000."),
    "n_factors": (
        "int or None",
        "The exact number of factors to fit, without pruning. If it is None, the number is learned.",
    ),
    "scale": ("", "The scale of the values. 'auto' detects it. A dict sets it by view name."),
    "likelihood": (
        "",
        "The observation model. 'rank' uses only the order of each feature's values. 'auto' ranks binary and ordinal "
        "features, such as mutation calls and grades. A dict sets it by view name.",
    ),
    "max_genes": (
        "int, dict or None",
        "The number of genes to keep in each view, selected without the labels. None keeps all. A dict sets it by "
        "view name.",
    ),
    "select_by": ("", "The criterion by which the `max_genes` genes are selected."),
    "joint": (
        "bool",
        "Whether to fit the factors with the outcomes. If False, they are fitted without them, and the outcomes "
        "are then regressed on the factors alone.",
    ),
    "direct_genes": ("bool", "Whether genes may have direct effects on the outcome, in addition to the factors."),
    "nonlinear": ("bool", "Whether to add a smooth nonlinear function of the few factors that have evidence for one."),
    "panel_size": (
        "int or None",
        "If given, the model is a panel, which has no factors and needs at most this many genes, from 3 to 500.",
    ),
    "panel_include": ("list of str or None", "The genes that a panel must have. They count toward `panel_size`."),
    "panel_exclude": ("list of str or None", "The genes that a panel must not have, even as references."),
    "panel_candidates": ("list of str or None", "The only genes that may have a weight, besides `panel_include`."),
    "reference_genes": (
        "list of str or None",
        "The genes by which a panel normalizes each sample. They count toward `panel_size`. None selects them.",
    ),
    "max_iter": ("int", "The maximum number of variational sweeps."),
    "tol": ("float", "The convergence tolerance of the variational objective, per value of X."),
    "batch_size": (
        "int or None",
        "Online inference: the minibatch size. None means a quarter of the samples, from 32 to 2,048.",
    ),
    "n_epochs": (
        "int or None",
        "Online inference: the number of passes over the samples. None takes 40 steps or more.",
    ),
    "step_delay": (
        "float or None",
        "Online inference: the delay in the size of step l, which is ``(step_delay + l) ** -step_decay``.",
    ),
    "step_decay": ("float or None", "Online inference: the exponent of the step size. None means 0.5."),
    "n_burnin": ("int or None", "Gibbs sampling: the number of sweeps to discard per chain. None means 300."),
    "n_draws": (
        "int or None",
        "Gibbs sampling: the number of sweeps per chain after the burn-in. None samples until the chains converge, "
        "from 500 up to 3,000.",
    ),
    "n_chains": ("int or None", "Gibbs sampling: the number of chains. None means 4."),
    "n_initial_factors": (
        "int or None",
        "IBP prior: the number of factors that each chain starts with, before births and deaths. None means 10.",
    ),
    "n_jobs": ("int or None", "Gibbs sampling: the number of chains to run in parallel. None uses all cores."),
    "checkpoint": ("path-like or None", "Gibbs sampling: a directory in which chains are saved, and can be resumed."),
    "tree": ("bool", "IBP prior: whether to learn a tree over the factors."),
    "gene_selection": ("", "IBP prior: whether `selection_a` is fixed or sampled. 'off' selects every gene."),
    "selection_a": (
        "float or None",
        "IBP prior: the fraction of selected genes is Beta(1, selection_a). None means half the number of genes.",
    ),
    "buffet_sampler": ("", "IBP prior: the sampler of the loadings, collapsed or by stick breaking."),
    "buffet_beta": (
        "float or None",
        "IBP prior: larger values give smaller networks. None means 1 for sparse data, and otherwise 40 per gene.",
    ),
    "likelihood_power": (
        "float or None",
        "IBP prior: tempers the likelihood of the genes. None means 1, the exact model.",
    ),
    "tpbn_a": ("float", "Horseshoe prior: the first shape of the three-parameter beta normal (TPBN) prior, up to 12."),
    "tpbn_b": ("float", "Horseshoe prior: the second shape of the TPBN prior, up to 12."),
    "shrinkage": ("float or None", "Horseshoe prior: the global shrinkage φ. None learns it."),
    "mgp_a1": ("float", "Horseshoe prior: the first shape of the multiplicative gamma process on the factors' scales."),
    "mgp_a2": ("float", "Horseshoe prior: the later shapes of the multiplicative gamma process."),
    "noise_shape": ("float", "Horseshoe prior: the shape of the gamma prior on each gene's noise precision."),
    "noise_rate": ("float", "Horseshoe prior: the rate of the gamma prior on each gene's noise precision."),
    "scheduler": ("str or None", "The address of a Dask scheduler to compute on."),
    "device": ("", "The device that computes the matrix products. A CuPy array as X implies 'cuda'."),
    "random_state": ("int, RandomState or None", "The seed of all random draws."),
}
ATTRIBUTES = {
    "n_factors_": ("int", "The number of factors, K."),
    "components_": (
        "ndarray of shape (K, P)",
        "The loadings: each gene's change on the log scale, per standard deviation of the score.",
    ),
    "support_": ("ndarray of bool of shape (K, P)", "Whether each gene is a member of each network."),
    "atlas_ids_": ("list of str or None", "The id of each factor's atlas network, or None for a factor that has none."),
    "replicability_": (
        "ndarray of shape (K,)",
        "How well each factor replicates in two halves of the subjects, from 0 to 1.",
    ),
    "factor_correlation_": ("ndarray of shape (K, K)", "The correlation of the scores."),
    "explained_variance_ratio_": ("ndarray of shape (K,)", "Each factor's fraction of the standardized variance."),
    "views_": ("dict", "The slice of the P input genes that belongs to each view."),
    "view_variance_": ("DataFrame", "The fraction of each view's variance that each factor explains."),
    "evidence_": ("ndarray of shape (K,)", "The evidence for each factor, in nats."),
    "objective_": ("ndarray", "The objective after each sweep."),
    "n_iter_": ("int", "The number of sweeps."),
    "converged_": ("bool", "Whether the fit converged."),
    "scale_": (
        "str or dict",
        "The declared or detected scale of the values. With several views, it is a dict by view name.",
    ),
    "notices_": ("list of str", "The transformations that were applied to the data, followed by any warnings."),
    "n_features_in_": ("int", "The number of input genes, P."),
    "feature_names_in_": ("ndarray of shape (P,)", "The names of the input genes. It is defined only if X has names."),
    "model_": ("object", "The fitted model, which `save` writes."),
    "membership_": (
        "ndarray of shape (K, P) or None",
        "After Gibbs sampling, the probability that a gene is in a network.",
    ),
    "components_interval_": (
        "ndarray of shape (2, K, P) or None",
        "After Gibbs sampling, the 90% credible intervals of the loadings.",
    ),
    "diagnostics_": ("DataFrame or None", "After Gibbs sampling, R-hat and the effective sample sizes."),
    "gene_selection_": (
        "ndarray of shape (P,) or None",
        "With the IBP prior, the probability that a gene is in any network.",
    ),
    "n_factors_posterior_": ("Series or None", "With the IBP prior, the probability of each number of networks."),
    "likelihood_power_": ("float or None", "With the IBP prior, the power that tempered the likelihood."),
    "tree_": ("ndarray of shape (K - 1, 4) or None", "With `tree=True`, a SciPy linkage matrix over the factors."),
    "tree_support_": (
        "ndarray of shape (K - 1,) or None",
        "With `tree=True`, the fraction of draws that have the clade in each row of `tree_`.",
    ),
}
SUPERVISED_ATTRIBUTES = {
    "shares_": (
        "DataFrame",
        "Per task, the fraction of the linear predictor's variance that is due to each network, to the direct gene "
        "effects, and to any additive terms.",
    ),
    "view_shares_": ("DataFrame", "The fraction of the variance of each task's signature that is due to each view."),
    "predictor_weights_": ("DataFrame or None", "With `predictors`, the weight of each in the linear predictor."),
    "panel_": ("DataFrame or None", "With `panel_size`, the genes and their weights."),
}
CLASS_ATTRIBUTES = {
    "classes_": (
        "ndarray, or list of ndarray",
        "The classes in ascending order. With several outcomes, it is a list with one array per outcome.",
    ),
}
SURVIVAL_ATTRIBUTES = {
    "unique_times_": ("ndarray of shape (n_times,)", "The event times in training, and the last time of follow-up."),
}
THRESHOLD_ATTRIBUTES = {
    "threshold_": (
        "float or None, or list of them",
        "With `sensitivity` or `specificity`, the probability at and above which the positive class is predicted.",
    ),
}
# The width of a docstring in `help()`.
LINE_WIDTH = 100


def complete_docstring[Estimator: type](
    example_fit: str, extra_attributes: Sequence[dict[str, tuple[str, str]]] = ()
) -> Callable[[Estimator], Estimator]:
    """Make a class decorator that appends the sections Parameters, Attributes and Examples to a docstring.

    `example_fit` is the call of `fit` in the example, and `extra_attributes` has tables in the form of `ATTRIBUTES`.
    """

    def decorate(estimator: Estimator) -> Estimator:
        lines = [inspect.cleandoc(estimator.__doc__ or ""), "", "The default parameters need no tuning."]
        lines += _format_heading("Parameters")
        signature = inspect.signature(estimator).parameters
        for name, (type_name, description) in PARAMETERS.items():
            if name in signature:
                type_name = type_name or "{" + ", ".join(map(repr, CHOICES[name])) + "}"
                lines += _format_entry(name, f"{type_name}, default={signature[name].default!r}", description)

        lines += _format_heading("Attributes")
        for attributes in [*extra_attributes, ATTRIBUTES]:
            for name, (type_name, description) in attributes.items():
                lines += _format_entry(name, type_name, description)

        lines += _format_heading("Examples")
        lines += [
            f">>> from hostfactor import {estimator.__name__}",
            ">>> from hostfactor.bundled import influenza",
            ">>> X, metadata = influenza()",
            f">>> model = {estimator.__name__}().{example_fit}",
        ]
        estimator.__doc__ = "\n".join(lines)
        return estimator

    return decorate


def _format_heading(title: str) -> list[str]:
    return ["", title, "-" * len(title)]


def _format_entry(name: str, type_name: str, description: str) -> list[str]:
    description_lines = textwrap.wrap(description, LINE_WIDTH, initial_indent="    ", subsequent_indent="    ")
    return [f"{name} : {type_name}", *description_lines]

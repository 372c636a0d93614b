"""The names by which charts and reports refer to a model's networks, tasks and settings."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.linear_predictor import format_term_name
from hostfactor._plotting.chart import Chart
from hostfactor._plotting.figure import Figure
from hostfactor._plotting.vega_lite import build_spec
from hostfactor.interpretation import Networks

# The number of networks per outcome that the summary presents.
N_LEADING_FACTORS = 3
# A chart with a row per network shows this many by default.
MAX_OVERVIEW_NETWORKS = 15
NOT_REPLICATED_MARKER = "†"
# Descriptions of the settings whose names are not self-explanatory to a biologist.
SETTING_DESCRIPTIONS = {
    "max_factors": "the maximum number of networks",
    "n_factors": "the fixed number of networks",
    "max_genes": "the maximum number of genes",
    "select_by": "the gene selection criterion",
    "max_iter": "the maximum number of sweeps",
    "tol": "the convergence tolerance",
    "n_burnin": "the number of burn-in sweeps",
    "n_draws": "the number of sweeps after burn-in",
    "n_chains": "the number of chains",
    "n_epochs": "the number of epochs",
    "random_state": "the seed",
    "joint": "factors fitted with the outcomes",
    "head": "the link function for classes",
    "tpbn_a": "the TPBN prior's first shape",
    "tpbn_b": "the TPBN prior's second shape",
    "mgp_a1": "the gamma process's first shape",
    "mgp_a2": "the gamma process's later shapes",
}


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class NamedModel:
    """A fitted model with its named networks, and the quantities that several charts derive from them."""

    model: FittedModel
    networks: Networks

    @cached_property
    def network_labels(self) -> list[str]:
        """The number and name of each network, with a marker if it did not replicate."""
        labels = []
        for factor, name in enumerate(self.networks.summary["name"]):
            marker = NOT_REPLICATED_MARKER if self.networks.fails_to_replicate[factor] else ""
            labels.append(f"{factor + 1}{marker}. {name}")
        return labels

    def format_replication_footnote(self, factors: IndexArray | list[int] | slice) -> str:
        """Return the end of a caption that explains the marker, if the label of any of `factors` has it."""
        has_marker = self.networks.fails_to_replicate[factors].any()
        return f" {NOT_REPLICATED_MARKER} Did not replicate." if has_marker else ""

    def select_overview_factors(self, leading_factors: list[int]) -> list[int]:
        """Select the networks for a chart with a row each: `leading_factors`, and then the largest that replicate."""
        replicated_factors = np.flatnonzero(~self.networks.fails_to_replicate).tolist()
        priority_order = dict.fromkeys([*leading_factors, *replicated_factors, *range(self.model.n_factors)])
        return sorted(list(priority_order)[:MAX_OVERVIEW_NETWORKS])

    def describe_selection(self, factors: list[int]) -> str:
        """Return the end of a caption that says how many networks a chart omits, and explains their marker."""
        n_factors = self.model.n_factors
        note = f" Shown are {len(factors)} of the {n_factors} networks." if len(factors) < n_factors else ""
        return note + self.format_replication_footnote(factors)

    @property
    def feature_noun(self) -> str:
        """The word for a column of X."""
        return "gene" if len(self.model.views) == 1 else "feature"

    @cached_property
    def prediction_fractions(self) -> dict[str, FloatArray]:
        """Per outcome, the fraction of the prediction's variance from each factor, and last from the direct weights."""
        return self.model.outcome_variance_fractions

    @cached_property
    def additive_fractions(self) -> dict[str, dict[str, float]]:
        """Per outcome, the fraction of the prediction's variance from each clinical predictor and nonlinear term."""
        fractions_by_term = self.model.additive_variance_fractions
        return {
            outcome.name: {term: float(fractions[tasks].mean()) for term, fractions in fractions_by_term.items()}
            for outcome, tasks in self.model.outcome_slices
        }

    @cached_property
    def largest_factors(self) -> list[int]:
        """The networks with the most variance times replicability, among those that replicate and are not nuisances."""
        factors = self.model.factors
        weighted = factors.variance_explained * np.nan_to_num(factors.replicability, nan=1)
        weighted[self.networks.fails_to_replicate | self._is_nuisance] = 0
        top_factors = np.argsort(-weighted, kind="stable")[:N_LEADING_FACTORS].tolist()
        return [factor for factor in top_factors if weighted[factor] > 0]

    @property
    def _is_nuisance(self) -> BoolArray:
        return self.networks.is_nuisance.to_numpy(bool)

    @cached_property
    def genes_by_factor(self) -> list[np.ndarray]:
        """Each network's rows of `Networks.displayed_genes`, as a structured array."""
        return self._split_by_factor(self.networks.displayed_genes)

    @cached_property
    def terms_by_factor(self) -> list[np.ndarray]:
        """Each network's rows of `Networks.terms` in ascending order of p-value, as a structured array."""
        return self._split_by_factor(self.networks.terms.sort_values("p", kind="stable"))

    @cached_property
    def network_records(self) -> list[dict[Hashable, Any]]:
        """The rows of `Networks.summary`."""
        return self.networks.summary.to_dict("records")

    def _split_by_factor(self, table: pd.DataFrame) -> list[np.ndarray]:
        # A report indexes these thousands of times, which would take seconds with DataFrames.
        records = np.asarray(table.to_records(index=False))
        factors = pd.Index(self.model.factors.names).get_indexer(records["factor"])
        return [records[factors == factor] for factor in range(self.model.n_factors)]


def select_top_genes(genes: np.ndarray, max_count: int) -> np.ndarray:
    """Select the first row of each of the first `max_count` symbols, in an element of `genes_by_factor`."""
    _, first_rows = np.unique(genes["symbol"], return_index=True)
    return genes[np.sort(first_rows)[:max_count]]


def describe_setting(name: str) -> str:
    """Return the words that the page uses for the setting `name`."""
    return SETTING_DESCRIPTIONS.get(name, name.replace("_", " "))


def make_name_formatter(model: FittedModel) -> Callable[[str], str]:
    """Create a function that replaces identifiers in a text by their display names, such as factor_2 by "network 2"."""
    display_names = {name: f"network {number}" for number, name in enumerate(model.factors.names, start=1)}
    for outcome in model.outcomes:
        for task_name in outcome.task_names:
            if task_name != outcome.name:
                display_names[task_name] = f"{outcome.name} ({task_name.removeprefix(f'{outcome.name}:')})"
    display_names |= {format_term_name(predictor): predictor.name for predictor in model.predictors}
    display_names |= {name: describe_setting(name) for name in model.fit_record.settings if "_" in name}
    # The user's own names, such as that of the coagulation protein "factor_8", stay as they are.
    user_names = {*model.outcome_column_names, *model.metadata_column_names, *model.view_names, *model.modeled_genes}
    display_names = {name: text for name, text in display_names.items() if name not in user_names}

    alternatives = "|".join(map(re.escape, sorted(display_names, key=len, reverse=True)))
    # A quoted name comes from the user's data, and is not replaced.
    pattern = re.compile(rf"(?<![\w'])({alternatives})(?![\w'])")
    return partial(pattern.sub, lambda match: display_names[match[1]])


def make_figure(chart: Chart, model: FittedModel | None = None) -> Figure:
    """Convert `chart` to a figure, with the display names of `model` in its title, axis labels and caption."""
    format_names: Callable[[str], str] = str if model is None else make_name_formatter(model)
    return Figure(build_spec(chart, format_names), format_names(chart.caption))

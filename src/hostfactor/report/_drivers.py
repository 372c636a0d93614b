"""The column "what drove it": the drivers of predictions.tsv, in terms of the networks and genes that a page has.

There a network is named by its top genes, as in "high network (IFI27, RSAD2, OAS3)", because each fold has its own.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._data.metadata import CLASSES
from hostfactor._model.drivers import N_NAMING_GENES, format_driver_column_name
from hostfactor._model.fitted_model import FittedModel
from hostfactor.plotting._names import NamedModel

DRIVERS_CAPTION = "What drove it: the terms that contribute most to each prediction."
# A fold's network is one of the page only if its top genes load on that at least this strongly, relative to that
# network's own top genes.
MIN_RELATIVE_LOADING = 0.5

_DRIVER_PATTERN = re.compile(r"(?P<direction>low|high) (?:network \((?P<genes>.*)\)|(?P<gene>.*))", re.DOTALL)
_OPPOSITE_DIRECTIONS = {"low": "high", "high": "low"}


class _NetworkMatcher:
    """Finds the network of a model that some genes are the top genes of."""

    def __init__(self, model: FittedModel) -> None:
        self._index_by_gene = {gene: index for index, gene in enumerate(model.modeled_genes)}
        self._importance = model.factors.loadings * np.sqrt(model.relative_sds)
        self._top_importance = np.sort(self._importance, axis=1)[:, -N_NAMING_GENES:].mean(axis=1)
        self._max_importance = np.sort(np.abs(self._importance), axis=1)[:, -N_NAMING_GENES:].mean(axis=1)

    def match_genes(self, genes: list[str]) -> tuple[int, bool] | None:
        """Return the factor and whether its sign is reversed, or None if no network has these genes."""
        indices = [self._index_by_gene[gene] for gene in genes if gene in self._index_by_gene]
        if not indices or not len(self._importance):
            return None
        importance = self._importance[:, indices].mean(axis=1)
        is_same_network = np.isclose(importance, self._top_importance, rtol=1e-5, atol=0)
        if is_same_network.any():
            return int(np.argmax(is_same_network)), False
        relative_importance = np.abs(importance) / np.maximum(self._max_importance, 1e-30)
        factor = int(np.argmax(relative_importance * np.abs(importance)))
        return (factor, bool(importance[factor] < 0)) if relative_importance[factor] >= MIN_RELATIVE_LOADING else None


def describe_drivers(named: NamedModel, texts: list[str], variables: Mapping[str, Sequence[Any]]) -> list[str]:
    """Rewrite each sample's drivers with network numbers, gene symbols and the values of the predictors `variables`."""
    matcher = _NetworkMatcher(named.model)

    @cache
    def describe_driver(driver: str) -> str:
        match = _DRIVER_PATTERN.fullmatch(driver)
        if match is None:
            return driver
        direction = match["direction"]
        if match["genes"] is None:
            return f"{direction} {named.networks.input_symbols.get(match['gene'], match['gene'])}"
        network = matcher.match_genes(match["genes"].split(", "))
        if network is None:
            return "a network found only in that fold"
        factor, is_reversed = network
        return f"{_OPPOSITE_DIRECTIONS[direction] if is_reversed else direction} {_format_network(named, factor)}"

    descriptions = []
    for row, text in enumerate(texts):
        parts = [
            _format_variable(driver, variables[driver][row]) if driver in variables else describe_driver(driver)
            for driver in text.split("; ")
        ]
        descriptions.append("; ".join(dict.fromkeys(parts)))
    return descriptions


def _format_network(named: NamedModel, factor: int) -> str:
    """Give a network's number and name. With several views, a name could list features that the sample lacks."""
    network = named.network_records[factor]
    has_biological_name = isinstance(network["term"], str) or isinstance(network["kind"], str)
    if len(named.model.views) > 1 and not has_biological_name:
        return f"network {factor + 1}"
    return f"network {factor + 1}: {network['name'].replace(';', ',')}"


def _format_variable(name: str, value: Any) -> str:
    if pd.isna(value):
        return f"{name} unknown"
    return f"{name} = {value:g}" if isinstance(value, float) else f"{name} = {value}"


def adopt_panel_drivers(model: FittedModel, held_out: pd.DataFrame, fitted: pd.DataFrame) -> pd.DataFrame:
    """Replace the drivers of the folds' panels by those of the final one, or by its class where that differs."""
    held_out = held_out.copy()
    for outcome in model.outcomes:
        column_name = format_driver_column_name(outcome)
        if column_name not in fitted:
            held_out = held_out.drop(columns=column_name, errors="ignore")
            continue
        drivers = fitted[column_name].to_numpy(object)
        if outcome.kind == CLASSES and outcome.name in held_out:
            final_labels = fitted[outcome.name].astype(str).to_numpy(object)
            is_same_label = final_labels == held_out[outcome.name].astype(str).to_numpy(object)
            drivers = np.where(is_same_label, drivers, "the final panel predicts " + final_labels)
        held_out[column_name] = drivers
    return held_out

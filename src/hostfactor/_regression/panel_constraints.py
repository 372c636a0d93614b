"""The constraints on the genes of a panel, resolved from the user's gene names to the features of each view."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np

from hostfactor._data.dataset import Dataset
from hostfactor._data.gene_ids import match_genes_across_id_types
from hostfactor._data.gene_lookup import find_features
from hostfactor._data.view import View
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items
from hostfactor._model.atlas import Atlas
from hostfactor._model.prior_knowledge import load_atlas
from hostfactor._preprocessing.preprocessor import Preprocessor, TrainingData
from hostfactor._settings import PANEL_GENE_SETTINGS, Settings, list_genes

# Any steady gene among the user's candidates precedes the other genes as a reference.
CANDIDATE_REFERENCE_PRIORITY = 1e6
# The priority of a reference gene is this power of the fraction of an atlas's cohorts that measure it, so that a gene
# which a tenth of them lack has less than half of the priority.
COVERAGE_EXPONENT = 8
MIN_REFERENCE_PRIORITY = 1e-3


@dataclass(frozen=True, kw_only=True)
class ViewConstraints:
    """The features of one view that each setting names. `panel_candidates` is None if it is not set."""

    panel_include: frozenset[str]
    panel_exclude: frozenset[str]
    panel_candidates: frozenset[str] | None
    reference_genes: frozenset[str]

    def is_allowed(self, feature: str) -> bool:
        """Return whether `feature` may have a weight in the panel."""
        is_candidate = self.panel_candidates is None or feature in self.panel_candidates
        return feature in self.panel_include or (is_candidate and feature not in self.panel_exclude)


@dataclass(frozen=True)
class PanelConstraints:
    """The constraints of each view by its name, and the genes that the data lack."""

    views: dict[str, ViewConstraints]
    diagnostics: list[Diagnostic]

    @classmethod
    def from_dataset(cls, settings: Settings, dataset: Dataset) -> Self:
        """Find the genes that `settings` names. Raise if a required gene is absent, or has conflicting roles."""
        genes_by_view = {view.name: view.gene_names for view in dataset.views}
        features = {}
        diagnostics = []
        for setting in PANEL_GENE_SETTINGS:
            matches = _find_in_views(list_genes(getattr(settings, setting)), genes_by_view, settings.gene_symbols)
            absent_genes = [gene for gene, pairs in matches.items() if not pairs]
            is_required = setting in ("panel_include", "reference_genes")
            lacks_all_candidates = setting == "panel_candidates" and len(absent_genes) == len(matches)
            if absent_genes and (is_required or lacks_all_candidates):
                raise InputError(f"{setting} names {format_items(absent_genes)}, which the data do not have.")
            if absent_genes:
                message = (
                    f"{format_count(len(absent_genes), 'gene')} of {setting} could not be found in the data: "
                    f"{format_items(absent_genes)}."
                )
                diagnostics.append(make_info("panel_genes_absent", message, setting=setting, genes=absent_genes))
            # A required gene takes one position in the panel, even if several probes measure it.
            features[setting] = {pair for pairs in matches.values() for pair in pairs[: 1 if is_required else None]}
        _validate_disjoint(features)

        views = {}
        for view_name in genes_by_view:
            names = {
                setting: frozenset(feature for name, feature in pairs if name == view_name)
                for setting, pairs in features.items()
            }
            constraints = ViewConstraints(**names)
            if not features["panel_candidates"]:
                constraints = replace(constraints, panel_candidates=None)
            views[view_name] = constraints
        return cls(views, diagnostics)

    def apply(self, dataset: Dataset, atlas: Atlas | None) -> Dataset:
        """Declare the genes that feature selection must keep, and those that are or may be references."""
        views = [
            replace(
                view,
                required_genes=view.required_genes
                | constraints.panel_include
                | (constraints.panel_candidates or set()),
                reference_genes=constraints.reference_genes,
                reference_priorities=_compute_reference_priorities(view, constraints, atlas),
            )
            for view, constraints in zip(dataset.views, self.views.values(), strict=True)
        ]
        return replace(dataset, views=views)


def resolve_panel_constraints(settings: Settings, dataset: Dataset) -> PanelConstraints | None:
    """Resolve the constraints of the panel that `settings` requests, or return None if it requests none."""
    return None if settings.panel_size is None else PanelConstraints.from_dataset(settings, dataset)


def fit_preprocessor(dataset: Dataset, settings: Settings, constraints: PanelConstraints | None) -> TrainingData:
    """Fit a preprocessor that keeps the genes, and uses the references, that any `constraints` require."""
    if constraints is None:
        return Preprocessor.fit_transform(dataset, settings)
    data = Preprocessor.fit_transform(constraints.apply(dataset, load_atlas(settings.atlas)), settings)
    diagnostics = constraints.diagnostics + data.preprocessor.diagnostics
    return replace(data, preprocessor=replace(data.preprocessor, diagnostics=diagnostics))


def _find_in_views(
    genes: list[str], genes_by_view: Mapping[str, Sequence[str]], symbols: dict[str, str] | None
) -> dict[str, list[tuple[str, str]]]:
    """List the view and feature of each match of each gene. VIEW:GENE matches only in that view."""
    matches: dict[str, list[tuple[str, str]]] = {gene: [] for gene in genes}
    for view_name, features in genes_by_view.items():
        queries = {gene: gene.removeprefix(f"{view_name}:") for gene in genes}
        features_by_query = find_features(list(queries.values()), features, symbols) if genes else {}
        for gene, query in queries.items():
            matches[gene] += [(view_name, feature) for feature in features_by_query[query]]
    return matches


def _validate_disjoint(features: dict[str, set[tuple[str, str]]]) -> None:
    for first, second in combinations(["panel_include", "panel_exclude", "reference_genes"], 2):
        shared_features = sorted(feature for _, feature in features[first] & features[second])
        if shared_features:
            raise InputError(f"{format_items(shared_features)} is in both {first} and {second}. Remove it from one.")


def _compute_reference_priorities(view: View, constraints: ViewConstraints, atlas: Atlas | None) -> dict[str, float]:
    """Prefer as references the user's candidates, and then the genes that most platforms measure."""
    features = list(dict.fromkeys(view.gene_names))
    priorities = dict.fromkeys(features, 1.0)
    if atlas is not None and atlas.gene_statistics is not None:
        coverage = atlas.gene_statistics.take_genes(match_genes_across_id_types(features, atlas.genes)).coverage
        priorities = dict(zip(features, np.maximum(coverage**COVERAGE_EXPONENT, MIN_REFERENCE_PRIORITY), strict=True))
    for feature in constraints.panel_candidates or ():
        priorities[feature] *= CANDIDATE_REFERENCE_PRIORITY
    return priorities | dict.fromkeys(constraints.panel_include | constraints.panel_exclude, 0.0)

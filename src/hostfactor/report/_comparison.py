"""The page that compares the networks of several fits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._formatting import format_count, join_words
from hostfactor.interpretation._comparison import (
    Comparison,
    compare_studies,
    count_shared_genes,
    load_studies,
)
from hostfactor.interpretation._names import NUISANCE_KINDS
from hostfactor.interpretation._similarity import MIN_SIMILARITY
from hostfactor.plotting._comparison_charts import build_shared_network_chart, format_member, tabulate_shared_networks
from hostfactor.report._page import BulletList, Element, ListItem, Page, Section, Table

MAX_LISTED_NETWORKS = 5


class ComparisonPage(Page):
    """The page of a comparison, which `comparison_report` creates."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        sections = [
            _build_summary_section(comparison),
            Section("Shared", _build_shared_elements(comparison), id="shared"),
            Section("Unshared", [_build_unshared_table(comparison)], id="unshared"),
            _build_methods_section(comparison),
        ]
        title = f"Networks of {join_words([study.name for study in comparison.studies])}"
        super().__init__(comparison.studies[0].model, title, sections)

    def _format_subtitle(self) -> str:
        n_shared = (self.comparison.networks["n_models"] > 1).sum()
        return f"{len(self.comparison.studies)} models · {format_count(n_shared, 'shared network')}"


def comparison_report(models: Sequence[Any] | Mapping[str, Any]) -> Page:
    """Create the page that compares the networks of several fits.

    Parameters
    ----------
    models : sequence, or mapping from names
        Two or more fitted estimators, model files or results directories, as in `compare_networks`.

    Returns
    -------
    Page
        It has the same `save`, `figure`, `charts` and `tables` as a `Report`.
    """
    return ComparisonPage(compare_studies(load_studies(models)))


def describe_counts(comparison: Comparison) -> str:
    """State how many networks all models have, how many some have, and how many only one has."""
    n_models = len(comparison.studies)
    counts = comparison.networks["n_models"]
    scope = "both models" if n_models == 2 else f"all {n_models} models"
    clauses = [f"{format_count((counts == n_models).sum(), 'network', 'is', 'are')} in {scope}"]
    if n_models > 2:
        clauses.append(f"{counts.between(2, n_models - 1).sum()} in some")
    clauses.append(f"{(counts == 1).sum()} in only one")
    return f"{join_words(clauses)}."


def list_leading_networks(comparison: Comparison) -> dict[str, str]:
    """Say where each of the best shared networks is, by name. Technical and genotype networks are left out."""
    networks = comparison.networks
    is_eligible = (networks["n_models"] > 1) & ~networks["kind"].isin(NUISANCE_KINDS)
    descriptions = {}
    for index in np.flatnonzero(is_eligible)[:MAX_LISTED_NETWORKS]:
        network = networks.iloc[index]
        descriptions[network["name"]] = join_words(
            f"network {format_member(comparison, network, member)} of {comparison.studies[member.study].name}"
            for member in comparison.clusters[index]
        )
    return descriptions


def _build_summary_section(comparison: Comparison) -> Section:
    items = [ListItem(f"{text}.", label=f"{name}:") for name, text in list_leading_networks(comparison).items()]
    return Section("Summary", [describe_counts(comparison), BulletList(items)], id="summary")


def _build_shared_elements(comparison: Comparison) -> list[Element]:
    """Chart and tabulate the networks that two or more models have, with the nuisances last."""
    chart = build_shared_network_chart(comparison)
    if chart is None:
        return ["No network is in more than one model."]
    shared, numbers, _ = tabulate_shared_networks(comparison)
    descriptions = shared[["name", "atlas_id", "kind"]].rename(columns={"atlas_id": "atlas id"})
    evidence = pd.DataFrame({"similarity": shared["similarity"].round(2), "shared genes": _space_genes(shared)})
    frame = pd.concat([descriptions, numbers.add_prefix("in "), evidence], axis=1)
    return [chart, Table("Networks in two or more models", frame)]


def _build_unshared_table(comparison: Comparison) -> Table:
    """Tabulate the networks of one model, each with the most similar factor of any other."""
    records = []
    for cluster in comparison.clusters:
        if len(cluster) > 1:
            continue
        study = comparison.studies[cluster[0].study]
        network = study.summary.iloc[cluster[0].factor]
        record = {"model": study.name, "network": cluster[0].factor + 1, **network[["name", "kind", "top_genes"]]}
        if (closest := comparison.find_closest_factor(cluster[0])) is not None:
            record["closest"] = f"network {closest.factor + 1} of {comparison.studies[closest.study].name}"
            record["similarity"] = round(comparison.get_similarity(cluster[0], closest), 2)
        records.append(record)
    frame = pd.DataFrame(records, columns=["model", "network", "name", "kind", "top_genes", "closest", "similarity"])
    frame = frame.assign(top_genes=_space_genes(frame)).rename(columns={"top_genes": "top genes"})
    caption = (
        "A network that is close to one of another model is often a part of it, which that model did not separate."
    )
    return Table("Networks in only one model", frame, caption)


def _space_genes(frame: pd.DataFrame) -> list[str]:
    return [genes.replace(",", ", ") for genes in frame["top_genes"]]


def _build_methods_section(comparison: Comparison) -> Section:
    studies = comparison.studies
    models = pd.DataFrame(
        {
            "model": [study.name for study in studies],
            "samples": [study.model.fit_record.n_samples for study in studies],
            "genes": [len(study.profiles.genes) for study in studies],
            "networks": [study.model.n_factors for study in studies],
            "from an atlas": [study.summary["atlas_id"].count() for study in studies],
            "fewest genes shared with another": [
                min(count_shared_genes(comparison.similarities, index)) for index in range(len(studies))
            ],
        }
    )
    paragraphs = [
        "The similarity of two networks is the cosine between their signed squared loadings, over the genes that both "
        "models have. Networks with the same atlas id are the same. Others are joined if their mean similarity is at "
        f"least {MIN_SIMILARITY}, and exceeds that of permuted genes.",
        "A network that a model lacks may only be too weak to be found in its samples. Networks from one atlas share a "
        "prior, so their similarity is not independent evidence.",
    ]
    return Section("Methods", [*paragraphs, Table("Models", models)], id="methods")

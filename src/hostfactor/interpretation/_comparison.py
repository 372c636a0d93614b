"""The matching of networks between fits.

Factors with the same atlas id are one network. The others are joined by average-linkage clustering of their
similarities, with at most one factor of each model in a cluster.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.serialization import MODEL_FILE_NAME, load_model
from hostfactor.interpretation._annotation_file import load_model_annotation
from hostfactor.interpretation._gene_sets import Annotation
from hostfactor.interpretation._names import make_names_distinct
from hostfactor.interpretation._networks import build_networks
from hostfactor.interpretation._similarity import MIN_SIMILARITY, NetworkProfiles, Similarity, compute_similarity

# Two models need this many genes in common.
MIN_SHARED_GENES = 20
N_LISTED_GENES = 8


class Study(NamedTuple):
    """One of the compared models, with the summary of its networks."""

    name: str
    model: FittedModel
    summary: pd.DataFrame
    profiles: NetworkProfiles


class Member(NamedTuple):
    """A factor of a study, by their indices."""

    study: int
    factor: int


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of a comparison.

    Attributes
    ----------
    studies : list of Study
    networks : DataFrame
        The table that `compare_networks` returns.
    pairs : DataFrame
        One row per network and pair of models that have it.
    clusters : list of list of Member
        The factors in each row of `networks`.
    similarities : dict
        The `Similarity` of each pair of indices into `studies`, the smaller first.
    """

    studies: list[Study]
    networks: pd.DataFrame
    pairs: pd.DataFrame
    clusters: list[list[Member]]
    similarities: dict[tuple[int, int], Similarity]

    def get_similarity(self, member: Member, other: Member) -> float:
        first, second = sorted([member, other])
        return float(self.similarities[first.study, second.study].values[first.factor, second.factor])

    def find_closest_factor(self, member: Member) -> Member | None:
        """Find the factor of another study that is most like `member`, if any is beyond chance."""
        candidates = []
        for (first, second), similarity in self.similarities.items():
            if member.study == first:
                candidates += [
                    Member(second, int(factor)) for factor in np.flatnonzero(similarity.is_significant[member.factor])
                ]
            elif member.study == second:
                candidates += [
                    Member(first, int(factor)) for factor in np.flatnonzero(similarity.is_significant[:, member.factor])
                ]
        strengths = [abs(self.get_similarity(member, other)) for other in candidates]
        return candidates[int(np.argmax(strengths))] if candidates else None


def count_shared_genes(similarities: dict[tuple[int, int], Similarity], study: int) -> list[int]:
    """Count the genes that a study shares with each other study."""
    return [len(similarity.genes) for pair, similarity in similarities.items() if study in pair]


def compare_networks(models: Sequence[Any] | Mapping[str, Any]) -> pd.DataFrame:
    """Match the networks of several fits to each other.

    Parameters
    ----------
    models : sequence, or mapping from names
        Two or more fitted estimators, model files or results directories. They may come from different platforms, have
        different kinds of gene id, and have been fitted with or without an atlas.

    Returns
    -------
    DataFrame
        One row per network, those that most models have first. `factor:MODEL` is its factor in each model, and is
        missing where the model has none. `sign:MODEL` is -1 if the factor has the opposite sign to the `name`.
        The other columns are `atlas_id`, `kind`, `n_models`, the mean `similarity` and the shared `top_genes`.
    """
    return compare_studies(load_studies(models)).networks


def load_studies(models: Sequence[Any] | Mapping[str, Any]) -> list[Study]:
    """Load and name the models, and name their networks as their own reports do."""
    if not isinstance(models, Iterable) or isinstance(models, str):
        raise InputError(f"models must be a list or a dict of two or more models; got {type(models).__name__}.")
    sources = list(models.values() if isinstance(models, Mapping) else models)
    if len(sources) < 2:
        raise InputError(f"A comparison needs two or more models; got {len(sources)}.")
    names = list(map(str, models)) if isinstance(models, Mapping) else _name_sources(sources)
    studies = []
    for name, source in zip(names, sources, strict=True):
        model, annotation = _load_source(name, source)
        if model.is_panel:
            raise InputError(f"Model {name!r} is a panel, which has no networks. Fit it without a panel size.")
        summary = build_networks(model, annotation).summary
        studies.append(Study(name, model, summary, NetworkProfiles.from_model(model, annotation.symbols)))
    return studies


def compare_studies(studies: list[Study]) -> Comparison:
    """Cluster the factors of `studies`, and tabulate the clusters."""
    similarities = {}
    for first, second in combinations(range(len(studies)), 2):
        similarities[first, second] = compute_similarity(studies[first].profiles, studies[second].profiles)
    _validate_shared_genes(studies, similarities)

    members = [Member(index, factor) for index, study in enumerate(studies) for factor in range(study.model.n_factors)]
    strength = _build_strength_matrix(studies, similarities)
    atlas_ids = [atlas_id for study in studies for atlas_id in study.model.atlas_ids]
    index_clusters = cluster_factors(strength, [member.study for member in members], atlas_ids)
    index_clusters.sort(key=lambda indices: (-len(indices), -strength[np.ix_(indices, indices)].sum()))
    clusters = [[members[index] for index in indices] for indices in index_clusters]

    records = [_describe_cluster(cluster, studies, similarities) for cluster in clusters]
    study_columns = [f"{prefix}:{study.name}" for prefix in ("factor", "sign") for study in studies]
    networks = pd.DataFrame(
        records, columns=["name", "atlas_id", "kind", "n_models", "similarity", "top_genes", *study_columns]
    )
    networks = networks.astype({f"sign:{study.name}": "Int64" for study in studies})
    top_genes = [genes.partition(",")[0] for genes in networks["top_genes"]]
    networks["name"] = make_names_distinct(networks["name"].tolist(), top_genes)
    networks.index = pd.RangeIndex(1, len(clusters) + 1, name="network")
    pairs = _build_pair_table(clusters, studies, similarities)
    return Comparison(studies=studies, networks=networks, pairs=pairs, clusters=clusters, similarities=similarities)


def cluster_factors(strength: FloatArray, studies: list[int], identities: list[str | None]) -> list[list[int]]:
    """Cluster factors by average linkage down to `MIN_SIMILARITY`, starting from those that share an identity.

    A cluster has at most one factor of each study, and at most one identity. `strength` is symmetric.
    """
    seeds: dict[str | int, list[int]] = {}
    for index, identity in enumerate(identities):
        seeds.setdefault(identity or index, []).append(index)
    clusters = list(seeds.values())
    membership = np.zeros((len(clusters), len(studies)))
    for row, cluster in enumerate(clusters):
        membership[row, cluster] = 1
    has_identity = np.array([isinstance(key, str) for key in seeds], bool)
    # A sum of minus infinity marks clusters that must stay apart, and carries over to the clusters that contain them.
    sums = membership @ strength @ membership.T
    sums[membership @ np.equal.outer(studies, studies) @ membership.T > 0] = -np.inf
    sums[np.outer(has_identity, has_identity)] = -np.inf
    sizes = membership.sum(axis=1)
    while sums.size:
        linkage = sums / np.outer(sizes, sizes)
        kept, absorbed = np.unravel_index(linkage.argmax(), linkage.shape)
        if linkage[kept, absorbed] < MIN_SIMILARITY:
            break
        clusters[kept] += clusters[absorbed]
        clusters[absorbed] = []
        sizes[kept] += sizes[absorbed]
        sums[kept] += sums[absorbed]
        sums[:, kept] = sums[kept]
        sums[absorbed] = -np.inf
        sums[:, absorbed] = -np.inf
    return [sorted(cluster) for cluster in clusters if cluster]


def _name_sources(sources: list[Any]) -> list[str]:
    """Name each path by the fewest trailing parts that tell the paths apart, and any other model by its number."""
    parts: list[tuple[str, ...]] = []
    for number, source in enumerate(sources, start=1):
        if isinstance(source, str | os.PathLike):
            path = Path(source).resolve()
            parts.append((path.parent if path.name == MODEL_FILE_NAME else path).parts)
        else:
            parts.append((f"model_{number}",))
    for length in range(1, max(map(len, parts)) + 1):
        names = [Path(*path_parts[-length:]).as_posix().removesuffix(".npz") for path_parts in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{path_parts[-1]}_{number}" for number, path_parts in enumerate(parts, start=1)]


def _load_source(name: str, source: Any) -> tuple[FittedModel, Annotation]:
    """Load a model, with the gene sets and the probes' symbols of its results directory if it has one."""
    if isinstance(source, str | os.PathLike):
        return load_model(Path(source)), load_model_annotation(source)
    model = getattr(source, "model_", source)
    if not isinstance(model, FittedModel):
        raise InputError(f"Model {name!r} is a {type(source).__name__}, and not a fitted estimator or a path to one.")
    return model, Annotation()


def _validate_shared_genes(studies: list[Study], similarities: dict[tuple[int, int], Similarity]) -> None:
    """Raise if a model shares too few genes with every other, or if unnamed columns cannot be the same genes."""
    layouts = {None if study.model.views[0].input_genes else study.model.views[0].n_inputs for study in studies}
    if len(layouts) > 1:
        unnamed = [study.name for study in studies if study.model.views[0].input_genes is None]
        raise InputError(f"The genes of {format_items(unnamed)} have no names to match. Fit on DataFrames instead.")
    for index, study in enumerate(studies):
        n_shared = max(count_shared_genes(similarities, index))
        if n_shared < min(MIN_SHARED_GENES, len(study.profiles.genes)):
            other = studies[index - 1]
            raise InputError(
                f"Model {study.name!r} shares only {n_shared} genes with another. It has "
                f"{format_items(study.profiles.genes, 3)}; {other.name!r} has {format_items(other.profiles.genes, 3)}. "
                "Map probes to symbols with `hostfactor report DIR --gene-table TABLE`, or fit with --platform."
            )


def _build_strength_matrix(studies: list[Study], similarities: dict[tuple[int, int], Similarity]) -> FloatArray:
    """Assemble the `Similarity.strength` of all pairs of factors."""
    offsets = np.cumsum([0, *(study.model.n_factors for study in studies)])
    strength = np.zeros((offsets[-1], offsets[-1]))
    for (first, second), similarity in similarities.items():
        strength[offsets[first] : offsets[first + 1], offsets[second] : offsets[second + 1]] = similarity.strength
    return strength + strength.T


def _describe_cluster(
    cluster: list[Member], studies: list[Study], similarities: dict[tuple[int, int], Similarity]
) -> dict[str, Any]:
    """Build a row of the table. The name is that of the most typical factor, among those that have an id or a kind."""
    values = np.eye(len(cluster))
    gene_weights = pd.Series(dtype=float)
    for (row, first), (column, second) in combinations(enumerate(cluster), 2):
        similarity = similarities[first.study, second.study]
        values[row, column] = values[column, row] = similarity.values[first.factor, second.factor]
        gene_weights = gene_weights.add(similarity.get_leading_terms(first.factor, second.factor), fill_value=0)

    rows = [studies[member.study].summary.iloc[member.factor] for member in cluster]
    priorities = [
        (pd.notna(row["atlas_id"]), pd.notna(row["kind"]), total)
        for row, total in zip(rows, np.abs(values).sum(axis=1), strict=True)
    ]
    typical = priorities.index(max(priorities))
    record = rows[typical][["name", "atlas_id", "kind", "top_genes"]].to_dict() | {"n_models": len(cluster)}
    if len(cluster) > 1:
        record["similarity"] = np.abs(values[np.triu_indices(len(cluster), 1)]).mean()
        record["top_genes"] = ",".join(gene_weights.nlargest(N_LISTED_GENES).index)
    for member, row, value in zip(cluster, rows, values[typical], strict=True):
        has_same_id = pd.notna(row["atlas_id"]) and row["atlas_id"] == record["atlas_id"]
        record[f"factor:{studies[member.study].name}"] = row.name
        record[f"sign:{studies[member.study].name}"] = 1 if has_same_id or value >= 0 else -1
    return record


def _build_pair_table(
    clusters: list[list[Member]], studies: list[Study], similarities: dict[tuple[int, int], Similarity]
) -> pd.DataFrame:
    records = []
    for network, cluster in enumerate(clusters, start=1):
        for first, second in combinations(cluster, 2):
            similarity = similarities[first.study, second.study]
            record: list[Any] = [network]
            for member in (first, second):
                row = studies[member.study].summary.iloc[member.factor]
                record += [studies[member.study].name, row.name, row["name"]]
            top_genes = similarity.get_leading_terms(first.factor, second.factor).index[:N_LISTED_GENES]
            records.append([*record, float(similarity.values[first.factor, second.factor]), ",".join(top_genes)])
    member_columns = [f"{column}_{number}" for number in (1, 2) for column in ("model", "factor", "name")]
    return pd.DataFrame(records, columns=["network", *member_columns, "similarity", "top_genes"])

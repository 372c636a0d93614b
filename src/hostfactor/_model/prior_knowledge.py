"""The atlas and the gene sets that the settings name, loaded and matched to the features of a fit."""

import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hostfactor._arrays import IndexArray
from hostfactor._data.gene_ids import match_genes
from hostfactor._data.gene_lookup import find_features
from hostfactor._data.name_matching import format_cell
from hostfactor._data.view import View
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._model.atlas import GENE_SET_KIND, Atlas, NetworkLabel
from hostfactor._model.blood_atlas import load_blood_atlas, read_atlas_file
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.serialization import load_model
from hostfactor._preprocessing.view_transform import ViewTransform
from hostfactor._settings import FactorSettings

# With fewer shared genes, the evidence for a network cannot be told from chance.
MIN_MATCHED_GENES = 20
# Two correlated genes are too common to count as support for a set.
MIN_SET_SIZE = 3

_ATLAS_CHOICES = "'auto', 'blood', None, a fitted model or the path of a saved one"


@dataclass(frozen=True)
class PriorKnowledge:
    """What is known about the networks before a fit, in terms of its P modeled features.

    Attributes
    ----------
    atlas : Atlas or None
        With one column per feature. It is None if too few genes match.
    gene_sets : dict
        The indices of each set's features, by its name. Sets with fewer than `MIN_SET_SIZE` are omitted.
    """

    atlas: Atlas | None
    gene_sets: dict[str, IndexArray]

    @classmethod
    def from_settings(cls, settings: FactorSettings, transforms: list[ViewTransform]) -> PriorKnowledge:
        """Match the atlas and the prior sets to the selected features of the views."""
        genes_by_view = {view.name: [view.genes[index] for index in view.selected_indices] for view in transforms}
        has_gene_names = any(view.input_genes is not None for view in transforms)
        atlas = load_atlas(settings.atlas) if has_gene_names or settings.atlas != "auto" else None
        symbols = settings.gene_symbols
        gene_sets = _match_gene_sets(settings.prior_sets, genes_by_view, symbols) if settings.prior_sets else {}
        return cls(atlas=None if atlas is None else _match_atlas(atlas, genes_by_view, symbols), gene_sets=gene_sets)


def validate_prior_knowledge(views: Sequence[View], settings: FactorSettings) -> None:
    """Raise an `InputError` if a requested atlas cannot be loaded, or if it or the prior sets match too few genes."""
    atlas = None if settings.atlas == "auto" else load_atlas(settings.atlas)
    if atlas is None and settings.prior_sets is None:
        return
    genes_by_view = {view.name: list(view.gene_names) for view in views}
    examples = format_items(genes_by_view[views[0].name], 3)
    symbols = settings.gene_symbols
    if atlas is not None and _match_atlas(atlas, genes_by_view, symbols) is None:
        raise InputError(
            f"The atlas shares fewer than {MIN_MATCHED_GENES} genes with the data. It has "
            f"{format_items(atlas.genes, 3)}, and the data have {examples}. Name the genes by symbol, Entrez id or "
            "Ensembl id, give their symbols in gene_symbols or --gene-table, or omit atlas."
        )
    if settings.prior_sets is not None and not _match_gene_sets(settings.prior_sets, genes_by_view, symbols):
        members = [gene for genes in settings.prior_sets.values() for gene in genes]
        raise InputError(
            f"No set of prior_sets has {MIN_SET_SIZE} genes in the data. The sets have {format_items(members, 3)}, "
            f"and the data have {examples}. Use the same type of gene id in both."
        )


def load_atlas(source: Any) -> Atlas | None:
    """Convert a value of the setting `atlas`, which may also be an `Atlas` or a `FittedModel`, to an atlas."""
    if source is None or isinstance(source, Atlas):
        return source
    if isinstance(source, str) and source in ("auto", "blood"):
        return load_blood_atlas()
    if isinstance(source, str | os.PathLike):
        if not Path(source).exists():
            raise InputError(f"atlas must be {_ATLAS_CHOICES}; got {str(source)!r}, which is no file or directory.")
        # The file is a rebuild of the blood atlas, or else a model, whose reader explains any error.
        with suppress(InputError):
            return read_atlas_file(Path(source)).atlas
        return convert_to_atlas(load_model(Path(source)))
    model = getattr(source, "model_", source)
    if not isinstance(model, FittedModel):
        description = f"an unfitted {type(source).__name__}" if hasattr(source, "fit") else repr(source)
        raise InputError(f"atlas must be {_ATLAS_CHOICES}; got {description}.")
    return convert_to_atlas(model)


def convert_to_atlas(model: FittedModel) -> Atlas:
    """Turn a fitted model's factors into the networks of an atlas.

    A factor that has an atlas id keeps it. Any other is identified by its name and a checksum of the model's loadings,
    so that the factors of different models never share an id.
    """
    if not model.n_factors:
        reason = "is a panel, which has" if model.is_panel else "has"
        raise InputError(f"The model given as atlas {reason} no factors. Give a model with networks, or omit atlas.")
    loadings = np.ascontiguousarray(model.factors.loadings, np.float32)
    checksum = zlib.crc32(loadings.tobytes())
    labels = []
    for factor_name, label in zip(model.factors.names, model.factors.get_labels(), strict=True):
        if label is None or label.kind == GENE_SET_KIND:
            label = NetworkLabel(id=f"{checksum:08x}:{factor_name}", name=None if label is None else label.name)
        labels.append(label)
    return Atlas(genes=model.modeled_genes, loadings=loadings, labels=labels)


def _match_atlas(
    atlas: Atlas, genes_by_view: Mapping[str, list[str]], symbols: Mapping[str, str] | None
) -> Atlas | None:
    """Match the atlas to one view by gene, and to the other views by the names "VIEW:gene" of a model with views."""
    indices_by_view = [atlas.find_genes(genes, symbols) for genes in genes_by_view.values()]
    main_view = _select_main_view([int(np.sum(indices >= 0)) for indices in indices_by_view])
    # Matching normalizes every candidate for each view, so only the names that can have a view's prefix are tried.
    prefixed_indices = [index for index, gene in enumerate(atlas.genes) if ":" in gene]
    prefixed_genes = [atlas.genes[index] for index in prefixed_indices]
    for view, (view_name, genes) in enumerate(genes_by_view.items()):
        if view != main_view:
            matches = match_genes([f"{view_name}:{gene}" for gene in genes], prefixed_genes)
            indices_by_view[view] = np.array([*prefixed_indices, -1])[matches]
    indices = np.concatenate(indices_by_view)
    if np.sum(indices >= 0) < MIN_MATCHED_GENES:
        return None
    return atlas.take_genes(indices, [gene for genes in genes_by_view.values() for gene in genes])


def _select_main_view(match_counts: list[int]) -> int:
    """Return the first view that matches at least half as many genes as any other.

    Views such as copy numbers also have gene names, and may have more of them than the expression, which comes first.
    """
    return int(np.argmax(2 * np.array(match_counts) >= max(match_counts)))


def _match_gene_sets(
    gene_sets: Mapping[Any, Any], genes_by_view: Mapping[str, list[str]], symbols: Mapping[str, str] | None
) -> dict[str, IndexArray]:
    """Find the features of each set in one view, as indices among the features of all views."""
    members = {str(name): [format_cell(gene) for gene in genes] for name, genes in gene_sets.items()}
    queries = sorted({gene for genes in members.values() for gene in genes})
    gene_lists = list(genes_by_view.values())
    matches = [find_features(queries, genes, symbols) for genes in gene_lists]
    view = _select_main_view([sum(map(bool, view_matches.values())) for view_matches in matches])
    index_by_feature = {
        feature: index for index, feature in enumerate(gene_lists[view], sum(map(len, gene_lists[:view])))
    }
    indices_by_set = {}
    for name, genes in members.items():
        indices = {index_by_feature[feature] for gene in genes for feature in matches[view][gene]}
        if len(indices) >= MIN_SET_SIZE:
            indices_by_set[name] = np.array(sorted(indices), np.intp)
    return indices_by_set

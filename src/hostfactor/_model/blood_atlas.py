"""The bundled atlas of human blood, and its file. `python -m atlas` in the repository builds it."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._atomic_files import write_atomically
from hostfactor._model.atlas import Atlas
from hostfactor._model.serialization import load_parts, save_parts
from hostfactor.bundled import BLOOD_ATLAS_PATH

CELL_TYPE_KIND = "cell type"
PROCESS_KIND = "process"
GENOTYPE_KIND = "genotype"
TECHNICAL_KIND = "technical"
NETWORK_KINDS = (CELL_TYPE_KIND, PROCESS_KIND, GENOTYPE_KIND, TECHNICAL_KIND)
# Saved loadings are multiples of this, which is below their standard errors, so that the file compresses well.
LOADING_RESOLUTION = 2**-8


@dataclass(frozen=True, kw_only=True)
class BloodAtlas:
    """An atlas, with what was learned about its K networks and G genes. It holds no sample's values.

    Attributes
    ----------
    atlas : Atlas
        Its genes are current human symbols, and it has gene statistics.
    markers : list of list of str
        The leading genes of each network.
    correlation : array of shape (K, K)
        The correlation of the networks' scores within a cohort.
    coherence : array of shape (K, len(platforms))
        The median over a platform's cohorts of the correlation between two halves of a network's markers, after the
        other networks are regressed out.
    platforms : list of str
    cohorts : list of str
        The cohorts that it was learned from.
    """

    atlas: Atlas
    markers: list[list[str]]
    correlation: FloatArray
    coherence: FloatArray
    platforms: list[str]
    cohorts: list[str]


def write_atlas_file(blood_atlas: BloodAtlas, path: Path | str) -> None:
    """Write an atlas in the format of a model file, with rounded loadings and compressed."""
    rounded = np.round(blood_atlas.atlas.loadings / LOADING_RESOLUTION) * LOADING_RESOLUTION
    with write_atomically(path) as temporary_path:
        save_parts(temporary_path, blood_atlas=replace(blood_atlas, atlas=replace(blood_atlas.atlas, loadings=rounded)))
        with np.load(temporary_path) as archive:
            arrays = dict(archive)
        with temporary_path.open("wb") as stream:
            np.savez_compressed(stream, **arrays)


def read_atlas_file(path: Path | str = BLOOD_ATLAS_PATH) -> BloodAtlas:
    """Read the bundled atlas, or a rebuild of it."""
    (blood_atlas,) = load_parts(Path(path), "blood atlas", blood_atlas=BloodAtlas)
    return blood_atlas


@cache
def load_bundled_atlas() -> BloodAtlas:
    """Read the bundled atlas once per process."""
    return read_atlas_file()


def load_blood_atlas() -> Atlas:
    """Return the part of the bundled atlas that a fit uses as its prior."""
    return load_bundled_atlas().atlas

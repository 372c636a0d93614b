"""What is known of the features' effects before any label is read: their relative sizes, and how they covary.

Among features that separate the training samples equally well, those that vary most on the log scale are furthest above
any platform's noise, so their effects replicate best. An atlas adds what other cohorts show: which features follow
biological networks, and which features change together.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hostfactor._arrays import FloatArray, to_float32
from hostfactor._model.atlas import Atlas
from hostfactor._model.blood_atlas import TECHNICAL_KIND

# A feature's standard deviation counts up to this ratio to the median, so that its unit cannot exclude all others.
MAX_SD_RATIO = 4
# This fraction of the median communality is added to each feature's, so that one that the atlas lacks can still enter.
COMMUNALITY_FLOOR = 0.1
# The part of a vector of estimated effects that lies outside the span of the atlas is mostly sampling error, and is
# multiplied by this.
RESIDUAL_EFFECT_FRACTION = 0.25


@dataclass(frozen=True)
class FeaturePrior:
    """The prior of the weights of P standardized features.

    Attributes
    ----------
    variance : array of shape (P,)
        The relative prior variances, which sum to 1.
    atlas_basis : array of shape (K, P)
        Orthonormal rows that span the atlas's biological networks. Without an atlas, K is 0.
    residual_fraction : array of shape (P,)
        RESIDUAL_EFFECT_FRACTION in a view that the atlas describes, and 1 in any other.
    """

    variance: FloatArray
    atlas_basis: FloatArray
    residual_fraction: FloatArray

    @classmethod
    def from_features(cls, sds: FloatArray, view_slices: Sequence[slice], atlas: Atlas | None) -> FeaturePrior:
        """Make the variances proportional to those before standardization, times the communalities in `atlas`.

        `atlas` must be matched to the features.
        """
        variance = np.clip(sds / np.median(sds), 1 / MAX_SD_RATIO, MAX_SD_RATIO) ** 2
        loadings: FloatArray = np.zeros((0, len(sds)), np.float32)
        if atlas is not None:
            loadings = atlas.loadings[[label.kind != TECHNICAL_KIND for label in atlas.labels]]
        residual_fraction = np.ones(len(sds), np.float32)
        for columns in view_slices:
            communality = np.sum(loadings[:, columns] ** 2, axis=0)
            if communality.any():
                communality += COMMUNALITY_FLOOR * np.median(communality[communality > 0])
                variance[columns] *= communality / communality.mean()
                residual_fraction[columns] = RESIDUAL_EFFECT_FRACTION
        return cls(to_float32(variance / variance.sum()), _orthonormalize_rows(loadings), residual_fraction)

    def shrink_effects(self, effects: FloatArray) -> FloatArray:
        """Shrink each row of estimated `effects` toward its projection on the span of the atlas."""
        projection = effects @ self.atlas_basis.T @ self.atlas_basis
        return projection + self.residual_fraction * (effects - projection)


def _orthonormalize_rows(matrix: FloatArray) -> FloatArray:
    """Return an orthonormal basis of the rows of `matrix`, which are dependent if there are few features."""
    eigenvalues, eigenvectors = np.linalg.eigh((matrix @ matrix.T).astype(float))
    is_independent = eigenvalues > 1e-5 * eigenvalues.max(initial=0)
    return to_float32(eigenvectors[:, is_independent] / np.sqrt(eigenvalues[is_independent])).T @ matrix

"""Distributions of a new factor's scores: their prior given the other factors, and a proposal from the residuals."""

import math
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.operator import DataOperator
from hostfactor._inference.initialization import compute_principal_components

# The Wishart prior of the scores' precision matrix has the weight of this many uncorrelated samples.
WISHART_PRIOR_SAMPLES = 50
# The residuals' components are sought among this many more principal components than there are factors.
N_EXTRA_COMPONENTS = 24
# The proposal is widened along this many of the residuals' components, because the leading ones are nearly tied.
N_PROPOSAL_AXES = 8
# The proposal's tails are heavy, because a death needs its density at scores that have moved away from its mean.
PROPOSAL_DEGREES_OF_FREEDOM = 50
# The relative standard deviation of the proposed scores' overall scale.
PROPOSAL_SCALE_SD = 0.15
# The component is taken to exceed the noise by at least this fraction, so that the proposal is always proper.
MIN_EXCESS_VARIANCE = 0.1
# This fraction is added to the diagonal of a covariance matrix that was rounded to float32.
COVARIANCE_JITTER = 1e-3
# With this many degrees of freedom, Student's t is normal to rounding error.
NORMAL_DEGREES_OF_FREEDOM = 1e9


class ScoreDistribution(NamedTuple):
    """A multivariate t distribution of N scores. Its scale matrix is D (I + `axes` `axes`ᵀ) D, for D = diag(`sds`)."""

    mean: FloatArray
    sds: FloatArray
    axes: FloatArray
    degrees_of_freedom: float

    def draw_scores(self, rng: np.random.Generator) -> FloatArray:
        n_samples, n_axes = self.axes.shape
        normals = rng.standard_normal(n_samples) + self.axes @ rng.standard_normal(n_axes)
        scale = math.sqrt(self.degrees_of_freedom / rng.chisquare(self.degrees_of_freedom))
        return self.mean + scale * self.sds * normals

    def compute_log_density(self, scores: FloatArray) -> FloatArray:
        """Evaluate one vector of scores, or each row of a matrix."""
        n_samples, n_axes = self.axes.shape
        gram = np.eye(n_axes) + self.axes.T @ self.axes
        standardized = (scores - self.mean) / self.sds
        products = standardized @ self.axes
        distance = np.vecdot(standardized, standardized) - np.vecdot(products, np.linalg.solve(gram, products.T).T)
        exponent = (self.degrees_of_freedom + n_samples) / 2
        log_normalizer = math.lgamma(exponent) - math.lgamma(self.degrees_of_freedom / 2) - np.log(self.sds).sum()
        log_normalizer -= (n_samples * math.log(self.degrees_of_freedom * math.pi) + np.linalg.slogdet(gram)[1]) / 2
        return log_normalizer - exponent * np.log1p(distance / self.degrees_of_freedom)


def build_wishart_predictive(other_scores: FloatArray) -> ScoreDistribution:
    """Build the prior of one factor's scores given the others', with their Wishart precision matrix integrated out."""
    n_samples, n_others = other_scores.shape
    degrees_of_freedom = WISHART_PRIOR_SAMPLES + n_others + 2
    return ScoreDistribution(
        mean=np.zeros(n_samples),
        sds=np.full(n_samples, math.sqrt(WISHART_PRIOR_SAMPLES / degrees_of_freedom)),
        axes=other_scores / math.sqrt(WISHART_PRIOR_SAMPLES),
        degrees_of_freedom=degrees_of_freedom,
    )


def build_normal_predictive(scores: FloatArray, covariance: FloatArray, factor: int) -> ScoreDistribution:
    """Build the prior of the column `factor` of `scores` given the others, if the rows have a known `covariance`."""
    precision_row = np.linalg.inv(covariance)[factor]
    variance = 1 / precision_row[factor]
    precision_row[factor] = 0
    return ScoreDistribution(
        mean=-variance * scores @ precision_row,
        sds=np.full(len(scores), math.sqrt(variance)),
        axes=scores[:, :0],
        degrees_of_freedom=NORMAL_DEGREES_OF_FREEDOM,
    )


class ViewSubspace(NamedTuple):
    """One view's projection on its leading principal components."""

    basis: FloatArray  # N x M, orthonormal. Samples without the view have 0.
    coordinates: FloatArray  # M x the view's genes, float32
    has_view: BoolArray  # N


def compute_view_subspaces(operator: DataOperator, precision: FloatArray, max_factors: int) -> list[ViewSubspace]:
    """Decompose each view once, weighted by the noise `precision`, so that no proposal iterates over the data."""
    subspaces = []
    for genes, has_view in zip(operator.layout.view_slices, operator.layout.presence.T, strict=True):
        values = operator.take_columns(genes)[has_view]
        weighted_values = np.multiply(values, np.sqrt(precision[genes]), dtype=np.float32, order="C")
        n_components = min(max_factors + N_EXTRA_COMPONENTS, len(values) - 1, values.shape[1])
        scores = compute_principal_components(DataOperator.from_dense(weighted_values), n_components).scores
        basis = np.zeros((len(has_view), scores.shape[1]))
        basis[has_view] = scores / np.sqrt(len(scores))
        subspaces.append(ViewSubspace(basis, basis[has_view].T.astype(np.float32) @ values, has_view))
    return subspaces


def build_residual_proposal(
    subspace: ViewSubspace,
    precision: FloatArray,
    other_scores: FloatArray,
    *,
    root_weights: FloatArray,
    score_sds: FloatArray,
    rank: int,
) -> ScoreDistribution:
    """Approximate the posterior of a factor that fits one component of what the others leave of a view.

    The moments are those of probabilistic PCA with the loadings integrated out, for the view's noise `precision` and
    scores with the prior `score_sds`. `rank` is the component's index by decreasing variance. The sign of the mean is
    arbitrary.
    """
    n_others = other_scores.shape[1]
    n_components = n_others + N_EXTRA_COMPONENTS
    coordinates = subspace.coordinates[:n_components] * np.sqrt(precision / len(precision), dtype=np.float32)
    covariance = (coordinates @ coordinates.T).astype(float)
    covariance[np.diag_indices_from(covariance)] *= 1 + COVARIANCE_JITTER
    components = subspace.basis[:, :n_components] @ np.linalg.cholesky(covariance)

    root_weights = root_weights * subspace.has_view[:, None]
    design = other_scores * root_weights
    residuals = components - design @ np.linalg.solve(design.T @ design + np.eye(n_others), design.T @ components)
    eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
    eigenvalues = np.maximum(eigenvalues[::-1][:N_PROPOSAL_AXES], 1e-12)  # Their mean is 1 for noise.
    directions = residuals @ eigenvectors[:, ::-1][:, :N_PROPOSAL_AXES] / np.sqrt(eigenvalues)

    n_samples = int(subspace.has_view.sum())
    is_selected = np.arange(len(eigenvalues)) == min(rank, len(eigenvalues) - 1)
    eigenvalue = eigenvalues @ is_selected
    excess = max(eigenvalue - 1, MIN_EXCESS_VARIANCE)
    concentration = len(precision) * excess / (1 + excess)
    signal = concentration * excess / n_samples
    variances = 1 / (1 + signal * root_weights**2)
    means = variances * signal * root_weights * directions * math.sqrt(n_samples)
    axis_sds = np.where(is_selected, PROPOSAL_SCALE_SD, (1 + concentration * np.abs(eigenvalue - eigenvalues)) ** -0.5)
    return ScoreDistribution(
        mean=score_sds * (means @ is_selected),
        sds=score_sds * np.sqrt(variances[:, 0]),
        axes=means * axis_sds / np.sqrt(variances),
        degrees_of_freedom=PROPOSAL_DEGREES_OF_FREEDOM,
    )

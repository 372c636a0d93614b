"""The data and the state of a chain, and the full conditionals that are the same under every prior."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._compilation import compile_kernel
from hostfactor._data.operator import DataOperator
from hostfactor._data.operator_chunks import OperatorChunk
from hostfactor._data.view import group_rows_by_pattern, sum_by_view
from hostfactor._inference.gibbs.outcome_sampler import OutcomeSampler, TaskState
from hostfactor._inference.gibbs.rank_likelihood import LatentState, RankView
from hostfactor._inference.gibbs.score_proposals import WISHART_PRIOR_SAMPLES, ViewSubspace
from hostfactor._likelihoods import GaussianMessage
from hostfactor._priors.loading_draws import GeneRegressions
from hostfactor._priors.variates import draw_normals

# The degrees of freedom of the inverse gamma prior on each gene's bulk multiplier g. With few, a gene that is in
# several networks would be explained by a large g instead.
GENE_BULK_DEGREES_OF_FREEDOM = 100


class ChainData(NamedTuple):
    """The inputs that all chains share.

    A sample's noise variance is divided by its weight, so its row of `operator` is multiplied by the root weight.
    """

    operator: DataOperator
    root_weights: FloatArray  # N x 1
    imputed_operator: DataOperator  # unweighted, with missing values and views imputed once
    center: FloatArray  # P: the weighted means, which have been subtracted in `operator`
    outcome_samplers: Sequence[OutcomeSampler]  # one per task
    joint: bool  # if False, the outcomes depend on the factors but do not influence them
    rank_views: Sequence[RankView] = ()
    subspaces: Sequence[ViewSubspace] = ()  # one per view, for the proposals of new factors
    # The intercept and covariates have been regressed out, so X has no noise in this many directions. If those counted
    # as degrees of freedom, many weak factors in all other directions would fit better than the noise does.
    n_removed: int = 0

    def has_free_noise(self, view_index: int) -> bool:
        """Return whether a view's noise precisions are sampled. They are fixed under the rank likelihood."""
        return all(rank_view.view_index != view_index for rank_view in self.rank_views)


@dataclass
class ChainState:
    """The current parameters of a chain.

    A prior's subclass adds fields. To be saved in a checkpoint, they must be arrays, numbers, or dataclasses of those.
    """

    scores: FloatArray  # N x K
    score_precision: FloatArray  # K x K, of the scores' prior
    loadings: FloatArray  # K x P, float32
    network_loadings: FloatArray  # K x P, float32: the loadings without their bulk parts
    bulk: FloatArray  # V x K: a loading's bulk part is N(0, bulk × gene_bulk)
    gene_bulk: FloatArray  # P, float32
    precision: FloatArray  # P, of the noise
    tasks: list[TaskState]
    home_views: IndexArray  # K: the view whose prior odds and limit apply to each factor
    latent: list[LatentState]  # one per rank view

    @property
    def weights(self) -> FloatArray:
        """A T x K copy of the tasks' weights on the factors."""
        return np.reshape([task.weights for task in self.tasks], (len(self.tasks), len(self.loadings)))

    @weights.setter
    def weights(self, weights: FloatArray) -> None:
        for task, task_weights in zip(self.tasks, weights, strict=True):
            task.weights = task_weights.copy()

    def compute_weight_precision(self, joint: bool) -> FloatArray:
        """Compute the T x K prior precisions of the weights, or zeros unless `joint` lets them affect the factors."""
        shape = (len(self.tasks), len(self.loadings))
        if not joint:
            return np.zeros(shape)
        return np.reshape([task.weight_precision for task in self.tasks], shape)

    def take_factors(self, indices: IndexArray) -> Self:
        """Return a state with copies of these factors. It shares the other variables, including the scores' prior."""
        return replace(
            self,
            scores=self.scores.take(indices, axis=1),
            loadings=self.loadings[indices],
            network_loadings=self.network_loadings[indices],
            bulk=self.bulk.take(indices, axis=1),
            home_views=self.home_views[indices],
            tasks=[task.take_factors(indices) for task in self.tasks],
        )

    def rescale_factors(self, multipliers: FloatArray) -> None:
        """Multiply each factor's scores and divide their coefficients, so that no likelihood changes."""
        self.scores *= multipliers
        self.loadings /= multipliers[:, None].astype(np.float32)
        self.network_loadings /= multipliers[:, None].astype(np.float32)
        self.bulk /= multipliers**2
        self.weights /= multipliers


class ScoreStatistics(NamedTuple):
    """By-products of drawing the scores."""

    information: FloatArray  # W Ψ Wᵀ
    log_likelihood: float  # of the genes, with the scores integrated out


class NoisePosterior(NamedTuple):
    """The gamma conditional of each gene's noise precision. Its rate includes half of the residual sum of squares."""

    shape: FloatArray
    rate: FloatArray
    is_free: BoolArray  # False where the precision is fixed

    def draw_precision(self, current: FloatArray, rng: np.random.Generator) -> FloatArray:
        return np.where(self.is_free, rng.standard_gamma(self.shape) / self.rate, current)


def augment_data(
    state: ChainState, data: ChainData, narrow_bulk_variance: FloatArray, rng: np.random.Generator
) -> tuple[list[GeneRegressions], FloatArray]:
    """Draw the missing values, and compute the sufficient statistics of the completed data.

    A checkpoint does not store the missing values, so this precedes every step of a sweep that reads them.
    Returns each view's regressions, over the samples that have the view, and each gene's Σ x².
    """
    has_missing = data.operator.n_missing.any()
    weighted_scores = state.scores * data.root_weights

    def compute_chunk_statistics(chunk: OperatorChunk) -> tuple[FloatArray, FloatArray]:
        chunk_scores = weighted_scores[chunk.rows]
        if has_missing:
            noise_sd = (np.ones(len(chunk_scores)), state.precision**-0.5)
            chunk.sample_missing(chunk_scores, state.loadings, noise_sd, rng)
        return chunk.rmatmat(chunk_scores).T, chunk.sum_feature_squares()

    cross_products, square_sums = data.operator.sum_chunks(compute_chunk_statistics)
    substitute_latent_products(cross_products, state, data, weighted_scores)

    layout = data.operator.layout
    regressions = []
    for view_index, genes in enumerate(layout.view_slices):
        view_scores = weighted_scores[layout.presence[:, view_index]]
        regressions.append(
            GeneRegressions(
                cross_products=np.ascontiguousarray(cross_products[:, genes], np.float32),
                gram=np.ascontiguousarray(view_scores.T @ view_scores, np.float32),
                noise_variance=np.ascontiguousarray(1 / state.precision[genes], np.float32),
                gene_bulk=np.ascontiguousarray(state.gene_bulk[genes], np.float32),
                narrow_bulk_variance=float(narrow_bulk_variance[view_index]),
            )
        )
    return regressions, square_sums


def substitute_latent_products(
    cross_products: FloatArray, state: ChainState, data: ChainData, weighted_scores: FloatArray
) -> None:
    """Overwrite the rank views' columns of SᵀX with the products of their latent values."""
    for rank_view, latent in zip(data.rank_views, state.latent, strict=True):
        cross_products[:, rank_view.genes] = rank_view.compute_cross_products(latent, weighted_scores)


def compute_residual_squares(loadings: FloatArray, regressions: GeneRegressions, square_sums: FloatArray) -> FloatArray:
    """Compute the residual sum of squares of each gene of one view."""
    cross_products = regressions.cross_products
    change = np.einsum("kp,kp->p", loadings, regressions.gram @ loadings - cross_products - cross_products)
    return np.maximum(square_sums + change, 0)


def draw_loading_split(
    state: ChainState,
    bulk_variance: FloatArray,
    network_variance: FloatArray,
    gene_bulk_scale: FloatArray,
    rng: np.random.Generator,
) -> None:
    """Split each loading into network and bulk parts, and then draw each gene's bulk multiplier g from the latter."""
    normals = draw_normals(bulk_variance.shape, rng)
    standardized = _split_loadings(state.network_loadings, state.loadings, bulk_variance, network_variance, normals)
    square_sums = state.gene_bulk * standardized
    gammas = rng.standard_gamma((GENE_BULK_DEGREES_OF_FREEDOM + len(bulk_variance)) / 2, len(square_sums))
    gene_bulk = (GENE_BULK_DEGREES_OF_FREEDOM * gene_bulk_scale + square_sums) / (2 * gammas)
    state.gene_bulk = gene_bulk.astype(np.float32)


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def _split_loadings(
    network_loadings: FloatArray,
    loadings: FloatArray,
    bulk_variance: FloatArray,
    network_variance: FloatArray,
    normals: FloatArray,
) -> FloatArray:
    """Overwrite `network_loadings`, and return each gene's sum of squared standardized bulk parts."""
    square_sums = np.zeros(loadings.shape[1], np.float32)
    for k in range(len(loadings)):
        for p in range(len(square_sums)):
            bulk_sd = np.sqrt(bulk_variance[k, p])
            total_precision = np.float32(1) / (network_variance[k, p] + bulk_variance[k, p])
            network_fraction = network_variance[k, p] * total_precision
            deviation = np.sqrt(network_fraction) * normals[k, p]
            network_loadings[k, p] = network_fraction * loadings[k, p] + bulk_sd * deviation
            square_sums[p] += (bulk_sd * total_precision * loadings[k, p] - deviation) ** 2
    return square_sums


def draw_score_precision(state: ChainState, rng: np.random.Generator) -> None:
    """Draw the scores' precision matrix by the Bartlett decomposition."""
    n_samples, n_factors = state.scores.shape
    degrees_of_freedom = WISHART_PRIOR_SAMPLES + n_factors + 1 + n_samples - np.arange(n_factors)
    off_diagonal = np.tril(rng.standard_normal((n_factors, n_factors)), -1)
    bartlett_factor = off_diagonal + np.diag(np.sqrt(rng.chisquare(degrees_of_freedom)))
    scatter_root = np.linalg.cholesky(state.scores.T @ state.scores + WISHART_PRIOR_SAMPLES * np.eye(n_factors))
    precision_root = np.linalg.solve(scatter_root.T, bartlett_factor)
    state.score_precision = precision_root @ precision_root.T


def draw_scores(
    state: ChainState,
    prior_precision: FloatArray,
    data: ChainData,
    messages: list[GaussianMessage],
    overrelaxation: float,
    rng: np.random.Generator,
) -> ScoreStatistics:
    """Draw the scores given their `prior_precision`, the genes and one message per task.

    Under Adler's overrelaxation, the old and new deviations from the conditional mean have a correlation of
    −`overrelaxation`. For the samples that have the same views, one generalized eigendecomposition diagonalizes every
    conditional covariance.
    """
    view_slices, presence = data.operator.layout
    noise_scale = np.sqrt((1 - overrelaxation) / (1 + overrelaxation))
    root_precision = np.sqrt(state.precision).astype(np.float32)
    weighted_loadings = state.loadings * root_precision
    view_information = np.array(
        [weighted_loadings[:, genes] @ weighted_loadings[:, genes].T for genes in view_slices], float
    )
    weighted_loadings *= root_precision
    projections, square_sums = _project_data(state, data, weighted_loadings)

    prior_root = np.linalg.inv(np.linalg.cholesky(prior_precision))
    log_normalizers = sum_by_view(np.log(state.precision / (2 * np.pi)), view_slices)
    twice_log_likelihood = presence.sum(axis=0) @ log_normalizers - state.precision @ square_sums
    scores = np.empty_like(state.scores)
    for present_views, rows in group_rows_by_pattern(presence):
        information = view_information[present_views].sum(axis=0)
        eigenvalues, eigenvectors = np.linalg.eigh(prior_root @ information @ prior_root.T)
        basis = prior_root.T @ eigenvectors
        linear_terms = data.root_weights[rows] * projections[rows] @ basis
        variance = 1 / (1 + data.root_weights[rows] ** 2 * np.maximum(eigenvalues, 0))
        mean = linear_terms * variance
        coordinates = mean + noise_scale * np.sqrt(variance) * rng.standard_normal(mean.shape)
        if messages:
            kappa, omega = np.transpose(messages, (1, 2, 0))
            message = GaussianMessage(kappa[rows], omega[rows])
            noise = noise_scale * rng.standard_normal(message.kappa.shape)
            coordinates = _condition_on_labels(coordinates, variance, state.weights @ basis, message, noise)
        scores[rows] = coordinates @ basis.T
        twice_log_likelihood += np.log(variance).sum() + np.vdot(mean, linear_terms)
    state.scores = (1 + overrelaxation) * scores - overrelaxation * state.scores
    return ScoreStatistics(view_information.sum(axis=0), float(twice_log_likelihood) / 2)


def _project_data(state: ChainState, data: ChainData, feature_weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Compute X `feature_weights`ᵀ and each gene's Σ x², using the latent values of the rank views.

    `feature_weights` is overwritten.
    """
    projections = np.zeros_like(state.scores)
    square_sums = data.operator.sum_feature_squares().copy()
    for rank_view, latent in zip(data.rank_views, state.latent, strict=True):
        projections += rank_view.project_samples(latent, feature_weights[:, rank_view.genes], len(projections))
        feature_weights[:, rank_view.genes] = 0
        square_sums[rank_view.genes] = rank_view.sum_feature_squares(latent)
    return projections + data.operator.matmat(feature_weights.T), square_sums


def _condition_on_labels(
    scores: FloatArray, variance: FloatArray, weights: FloatArray, message: GaussianMessage, noise: FloatArray
) -> FloatArray:
    """Condition draws of independent scores on N x T messages about `weights` · s, by Matheron's rule.

    `noise` holds N x T normal variates.
    """
    kappa, omega = message
    eta_covariance = variance[:, None, :] * weights  # N x T x K: the covariance of η with the scores
    residual = kappa - omega * (scores @ weights.T) + np.sqrt(omega) * noise
    system = np.eye(len(weights)) + omega[:, :, None] * (eta_covariance @ weights.T)
    dual_coefficients = np.linalg.solve(system, residual[:, :, None])[:, :, 0]
    return scores + np.einsum("nt,ntk->nk", dual_coefficients, eta_covariance)

"""The last step of a variational fit, which turns factors into networks: their views, loadings and members.

In real data most features follow each factor weakly, and little of this bulk replicates in new samples. So the
loadings are shrunk once more with the bulk counted as error, and each is tested against it. The step needs only the
statistics of the last sweep, so it is the same on every backend.
"""

import numpy as np

from hostfactor._arrays import (
    BoolArray,
    FloatArray,
    cast_like,
    copy_array,
    get_namespace,
    matmul_float32,
    sum_weighted_squares,
    take_along,
    to_device,
    to_host,
)
from hostfactor._data.view import expand_to_features
from hostfactor._inference.empirical_null import estimate_bulk_variance, select_significant_loadings
from hostfactor._inference.least_squares import (
    BulkEstimate,
    FeatureRegressions,
    LeastSquaresFit,
    fit_mixing,
    solve_least_squares,
)
from hostfactor._inference.start import FULL_LIMITS, InitialFactors
from hostfactor._inference.sweep import MIN_SIGNAL, VariationalState, initialize_log_scale
from hostfactor._model.posterior import FactorPosterior
from hostfactor._priors import CoefficientUpdate, LoadingPrior

# The number of shrinkage rounds, and their limit if the rotation changes before or between them.
N_SHRINKAGE_ROUNDS = 2
MAX_SHRINKAGE_ROUNDS = 8
# The shrinkage rounds stop when no log scale changes by the first tolerance, and no off-diagonal entry of the rotation
# reaches the second.
LOG_SCALE_TOLERANCE = 0.1
ROTATION_TOLERANCE = 0.002
# A mixing matrix with a larger condition number comes from collinear loadings, which identify no rotation.
MAX_MIXING_CONDITION = 1e3
# The log Bayes factor above which a factor is active in a view. Noise gives about 0.5, as the view's scale is fitted.
MIN_VIEW_EVIDENCE = 4.0


def fit_networks(
    state: VariationalState,
    regressions: FeatureRegressions,
    feature_sds: FloatArray,
    *,
    needs_rotation: bool,
    lkj_power: float,
) -> FactorPosterior:
    """Shrink the loadings, assign the factors to views, and test each feature's membership.

    Parameters
    ----------
    state : VariationalState
        The result of the sweeps. Its loadings and their variances may be overwritten.
    regressions : FeatureRegressions
        The statistics of the last sweep, for scores with unit variance.
    feature_sds : array of shape (P,)
        The standard deviations before standardization.
    needs_rotation : bool
        Whether the start left out the oblique rotation. It is then fitted here, unless the loadings are exactly sparse.
    lkj_power : float
        The strength of that rotation's prior against correlated scores.
    """
    if not state.n_factors:
        return FactorPosterior.from_estimates(
            loadings=state.loadings,
            variance=state.variance,
            support=np.zeros(state.loadings.shape, bool),
            precision=state.precision.astype(np.float32),
            correlation=np.eye(0),
            evidence=np.zeros(0),
        )
    estimates = solve_least_squares(regressions.cross_products, regressions.view_grams, state.views)
    least_squares = LeastSquaresFit(regressions, estimates, state.precision, state.views, feature_sds)
    bulk = least_squares.estimate_bulk()
    loadings = state.loadings
    log_scale = state.log_scale
    max_rounds = MAX_SHRINKAGE_ROUNDS if bulk.is_negligible else N_SHRINKAGE_ROUNDS
    if needs_rotation and not bulk.is_negligible:
        is_strong = sum_weighted_squares(loadings, least_squares.precision) >= MIN_SIGNAL
        rotation = least_squares.fit_sparse_rotation(
            is_strong, FULL_LIMITS.oblique_steps, varimax_iterations=0, lkj_power=lkj_power
        )
        loadings = matmul_float32(least_squares.rotate(rotation), loadings)
        log_scale = initialize_log_scale(loadings, state.views)
        bulk = least_squares.estimate_bulk()
        max_rounds = MAX_SHRINKAGE_ROUNDS
    networks = _NetworkFit(least_squares, bulk, loadings, state.prior)
    update = networks.shrink_loadings(log_scale, max_rounds)

    n_present = least_squares.n_samples * least_squares.view_fractions
    absorbed = state.observations.compute_noise_absorption(
        networks.loadings, networks.precision, n_present, state.views
    )
    view_evidence = update.log_bayes_factor - absorbed
    is_active = select_active_views(view_evidence)
    networks.restrict_to_views(is_active)
    return FactorPosterior.from_estimates(
        loadings=networks.loadings,
        variance=networks.variance,
        support=networks.select_members(is_active),
        precision=least_squares.precision,
        correlation=networks.correlation,
        evidence=np.sum(view_evidence * is_active, axis=0) - networks.compute_score_divergence(),
    )


def select_active_views(view_evidence: FloatArray) -> BoolArray:
    """Return the V x K mask of each factor's best view, and of the others whose log Bayes factor is high enough."""
    return (view_evidence > MIN_VIEW_EVIDENCE) | (view_evidence == view_evidence.max(axis=0))


def approximate_network_loadings(start: InitialFactors, prior: LoadingPrior) -> FloatArray:
    """Shrink the loadings of the `start` without any sweep, which is accurate enough to match the networks."""
    least_squares = start.least_squares
    if not least_squares.estimates.shape[0]:
        return to_host(least_squares.estimates)
    networks = _NetworkFit(least_squares, start.bulk, copy_array(least_squares.estimates), prior)
    networks.shrink_loadings(initialize_log_scale(networks.loadings, least_squares.views), max_rounds=1)
    return to_host(networks.loadings)


class _NetworkFit:
    """The shrinkage of least-squares loadings, starting from `loadings`, which are overwritten.

    Attributes
    ----------
    loadings, variance : arrays of shape (K, P)
    precision : array of shape (P,)
        The noise precisions, with each feature's typical bulk counted as error. It counts for at most as much as the
        sampling error, so that dense factors keep their loadings.
    """

    def __init__(
        self, least_squares: LeastSquaresFit, bulk: BulkEstimate, loadings: FloatArray, prior: LoadingPrior
    ) -> None:
        self.loadings = loadings
        self.variance = get_namespace(loadings).zeros_like(loadings)
        self._least_squares = least_squares
        self._views = least_squares.views
        self._bulk = bulk
        self._prior = prior
        n_present = expand_to_features(least_squares.n_samples * least_squares.view_fractions, self._views)
        bulk_to_error_ratio = n_present.astype(np.float32) * bulk.typical_variance * least_squares.precision
        self.precision = least_squares.precision / (1 + np.minimum(bulk_to_error_ratio, 1))

    @property
    def correlation(self) -> FloatArray:
        return self._least_squares.gram / self._least_squares.n_samples

    def shrink_loadings(self, log_scale: FloatArray, max_rounds: int) -> CoefficientUpdate:
        """Alternate between the loadings, their prior's scales, and the rotation of the exactly sparse factors."""
        is_identified = self._bulk.is_identified
        for round_index in range(max_rounds):
            max_mixing = self._unmix_factors(is_identified) if round_index and is_identified.any() else 0.0
            regressions = self._least_squares.regressions
            update = self._prior.update_loadings(
                self.loadings,
                self.variance,
                cross_products=regressions.cross_products,
                view_grams=regressions.view_grams,
                precision=self.precision,
                log_scale=log_scale,
                views=self._views,
            )
            step = update.compute_scale_step()
            log_scale = log_scale + step
            if round_index and max_mixing < ROTATION_TOLERANCE and np.abs(step).max() < LOG_SCALE_TOLERANCE:
                break
        return update

    def restrict_to_views(self, is_active: BoolArray) -> None:
        """Set each factor's loadings to zero in the views where the V x K mask `is_active` is false."""
        if not is_active.all():
            mask = cast_like(expand_to_features(is_active.T, self._views), like=self.loadings)
            self.loadings *= mask
            self.variance *= mask

    def select_members(self, is_active: BoolArray) -> BoolArray:
        """Test every loading of the active factors against the empirical null, view by view."""
        support = np.zeros(self.loadings.shape, bool)
        error_variance = self._least_squares.compute_error_variance()
        for view_index, (view, factor_mask) in enumerate(zip(self._views, is_active, strict=True)):
            estimates, variance = self._compute_test_estimates(view_index, error_variance[:, view])
            feature_sds = self._least_squares.feature_sds[view]
            bulk_variance = estimate_bulk_variance(estimates, variance, feature_sds, includes_leakage=True)
            tested = [estimates, variance, bulk_variance]
            if not factor_mask.all():
                tested = [take_along(array, factor_mask) for array in tested]
            support[factor_mask, view] = select_significant_loadings(*tested)
        return support

    def compute_score_divergence(self) -> FloatArray:
        """Approximate the KL divergence of each factor's scores from their prior, given the other factors' scores."""
        observed_fractions = expand_to_features(self._least_squares.view_fractions, self._views).astype(np.float32)
        precision = self.precision * observed_fractions
        information = sum_weighted_squares(self.loadings, precision) + to_host(matmul_float32(self.variance, precision))
        return self._least_squares.n_samples / 2 * np.log1p(information / np.linalg.inv(self.correlation).diagonal())

    def _unmix_factors(self, is_identified: BoolArray) -> float:
        """Rotate the other factors' shrunk loadings out of each exactly sparse factor, and return the largest change.

        A factor with a bulk is left unchanged, because the horseshoe would rotate it to make the bulk appear sparse.
        """
        least_squares = self._least_squares
        mixing = fit_mixing(
            self.loadings, self.variance, least_squares.precision, least_squares.regressions, self._views
        )
        mixing = np.where(is_identified[:, None], mixing, np.eye(len(mixing)))
        if np.linalg.cond(mixing) > MAX_MIXING_CONDITION:
            return 0.0
        rotation = np.linalg.inv(mixing)
        self.loadings = matmul_float32(least_squares.rotate(rotation), self.loadings)
        return float(np.abs(rotation - np.diag(rotation.diagonal())).max())

    def _compute_test_estimates(self, view_index: int, error_variance: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Compute one view's estimates for the membership tests, and their variances from those of least squares.

        A sparse factor's estimates are conditional on the other factors' shrunk loadings, which lowers their variance.
        """
        view = self._views[view_index]
        estimates = self._least_squares.estimates[:, view]
        if not self._bulk.is_sparse[view_index].any():
            return estimates, error_variance
        xp = get_namespace(estimates)
        gram = self._least_squares.view_grams[view_index]
        loadings = self.loadings[:, view]
        is_sparse = to_device(self._bulk.is_sparse[view_index, :, None], like=estimates)
        score_squares = cast_like(gram.diagonal()[:, None].copy(), like=estimates)
        conditional_estimates = loadings + matmul_float32(gram, estimates - loadings) / score_squares
        conditional_variance = 1 / (score_squares * cast_like(self._least_squares.precision[view], like=estimates))
        return xp.where(is_sparse, conditional_estimates, estimates), xp.where(
            is_sparse, conditional_variance, error_variance
        )

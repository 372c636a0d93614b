"""Stochastic variational inference (SVI): global steps from a moving average of the minibatches' statistics."""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray, matmul_float32
from hostfactor._data.chunks import tree_map, tree_sum
from hostfactor._data.operator import DataOperator
from hostfactor._inference.sweep import PROGRESS_STAGE, SufficientStatistics
from hostfactor._progress import ProgressCallback, ignore_progress
from hostfactor._settings import FactorSettings

if TYPE_CHECKING:
    from hostfactor._inference.variational import VariationalFit

# The limits of the default minibatch size, which is a quarter of the samples.
MIN_BATCH_SIZE = 32
MAX_BATCH_SIZE = 2048
# The default schedule has at least this many steps, about twice the number of batch sweeps on real data.
MIN_STOCHASTIC_STEPS = 40
DEFAULT_STEP_DECAY = 0.5
# The convergence test compares the objective in two windows of at least this many steps.
MIN_WINDOW_STEPS = 3


class StepSchedule(NamedTuple):
    """The minibatches and the Robbins-Monro step sizes of SVI. Step l has the size (delay + l)^(−decay)."""

    n_samples: int
    batches_per_epoch: int
    n_epochs: int
    delay: float
    decay: float

    @classmethod
    def from_settings(cls, settings: FactorSettings, n_samples: int, n_initial_samples: int) -> StepSchedule:
        """Fill in the defaults, for a fit that was initialized on `n_initial_samples` of the `n_samples`."""
        default_batch_size = min(max(n_samples // 4, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        batch_size = min(settings.batch_size or default_batch_size, n_samples)
        batches_per_epoch = math.ceil(n_samples / batch_size)
        decay = settings.step_decay or DEFAULT_STEP_DECAY
        # By default, the first minibatch and the initial statistics are weighted by their numbers of samples.
        delay = settings.step_delay or max(n_initial_samples / batch_size, 1) ** (1 / decay)
        return cls(
            n_samples=n_samples,
            batches_per_epoch=batches_per_epoch,
            n_epochs=settings.n_epochs or math.ceil(MIN_STOCHASTIC_STEPS / batches_per_epoch),
            delay=delay,
            decay=decay,
        )

    def iter_minibatches(self, rng: np.random.Generator) -> Iterator[IndexArray]:
        """Yield each minibatch's sorted rows. Every epoch is shuffled, so the order of a file does not matter."""
        for _ in range(self.n_epochs):
            for rows in np.array_split(rng.permutation(self.n_samples), self.batches_per_epoch):
                yield np.sort(rows)


class StochasticVI:
    """Updates a fit from a moving average of the minibatches' per-sample statistics.

    `targets` are those of the samples that `fit` was initialized on.
    """

    def __init__(self, fit: VariationalFit, targets: FloatArray) -> None:
        operator = fit.weighting.operator
        statistics = fit.compute_statistics(operator, targets)
        self.fit = fit
        self._average = _scale_statistics(statistics, 1 / operator.n_samples)
        # The variance that the average would have if each sample's statistics had unit variance.
        self._average_variance = 1 / operator.n_samples

    def update(self, minibatch: DataOperator, targets: FloatArray, step_size: float, n_samples: int) -> None:
        """Take one step. `n_samples` is the size of the data set that `minibatch` was drawn from."""
        statistics = self.fit.compute_statistics(minibatch, targets)
        statistics = _scale_statistics(statistics, step_size / minibatch.n_samples)
        self._average = tree_sum([_scale_statistics(self._average, 1 - step_size), statistics])

        # The average is scaled to its effective sample size. Scaled to all samples, its noise would count as evidence
        # for loadings and factors.
        inherited_variance = (1 - step_size) ** 2 * max(self._average_variance - 1 / n_samples, 0)
        minibatch_variance = step_size**2 * (1 / minibatch.n_samples - 1 / n_samples)
        self._average_variance = 1 / n_samples + inherited_variance + minibatch_variance
        factors = self.fit.update(_scale_statistics(self._average, 1 / self._average_variance))
        self.fit.objective[-1] *= self._average_variance * n_samples

        # The update has rescaled the scores to unit second moment, and may have pruned some.
        score_scale = np.sqrt(np.diag(self._average.scores.gram))
        self._average = _transform_statistics(self._average, np.diag(1 / score_scale)[factors])


def run_stochastic(
    svi: StochasticVI,
    minibatches: Iterable[tuple[DataOperator, FloatArray]],
    schedule: StepSchedule,
    progress: ProgressCallback = ignore_progress,
) -> bool:
    """Take one step per minibatch and its targets. Returns whether the objective had converged by the end."""
    for step, (minibatch, targets) in enumerate(minibatches, start=1):
        step_size = (schedule.delay + step) ** -schedule.decay
        svi.update(minibatch, targets, step_size, schedule.n_samples)
        progress(PROGRESS_STAGE, step, schedule.n_epochs * schedule.batches_per_epoch)
    tolerance = svi.fit.settings.tol * schedule.n_samples * svi.fit.weighting.operator.n_features
    return _has_plateaued(np.array(svi.fit.objective), tolerance)


def _has_plateaued(objective: FloatArray, tolerance: float) -> bool:
    """Test whether the last quarter of the steps gained at most `tolerance` each, beyond the minibatch noise."""
    window_size = len(objective) // 4
    if window_size < MIN_WINDOW_STEPS:
        return False
    earlier = objective[-2 * window_size : -window_size]
    later = objective[-window_size:]
    return bool(later.mean() - earlier.mean() <= window_size * tolerance + 3 * np.diff(later).std())


def _scale_statistics(statistics: SufficientStatistics, multiplier: float) -> SufficientStatistics:
    return tree_map(lambda leaf: leaf * float(multiplier), statistics)


def _transform_statistics(statistics: SufficientStatistics, transform: FloatArray) -> SufficientStatistics:
    """Convert per-sample statistics to those of the scores `transform @ s`, a rescaled subset of the scores s."""
    n_new_factors, n_factors = transform.shape
    scores = statistics.scores
    design_transform = np.block([[1, np.zeros(n_factors)], [np.zeros((n_new_factors, 1)), transform]])
    outcomes = scores.outcomes._replace(
        cross_products=scores.outcomes.cross_products @ design_transform.T,
        gram=design_transform @ scores.outcomes.gram @ design_transform.T,
    )
    covariance = transform @ scores.covariance @ transform.T
    log_determinant = scores.log_determinant + np.linalg.slogdet(covariance).logabsdet
    log_determinant -= np.linalg.slogdet(scores.covariance).logabsdet
    return statistics._replace(
        cross_products=matmul_float32(transform, statistics.cross_products),
        scores=scores._replace(
            gram=transform @ scores.gram @ transform.T,
            covariance=covariance,
            log_determinant=log_determinant,
            outcomes=outcomes,
        ),
        absent_grams=transform @ statistics.absent_grams @ transform.T,
        log_variance_gap=(transform != 0) @ statistics.log_variance_gap,
    )

"""The Gibbs updates of one task's linear predictor, η = nuisance · c + h · s + β · x + the subject's random effect.

Data augmentation, such as Pólya-Gamma augmentation for the logistic likelihood, turns every likelihood into a Gaussian
message about η. All outcome types are therefore sampled by the same code.

In this module, a design matrix has one row per effect and one column per observation.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.groups import encode_groups
from hostfactor._data.operator import DataOperator
from hostfactor._inference.gibbs import gene_effects
from hostfactor._inference.gibbs.gene_effects import PolygenicBasis
from hostfactor._inference.gibbs.marginal_covariance import MarginalCovariance
from hostfactor._likelihoods import NUISANCE_PRIOR_SD, GaussianMessage, Likelihood
from hostfactor._priors.tpbn_draws import draw_local_precisions, draw_prior_precisions
from hostfactor._priors.variates import draw_acceptance
from hostfactor._settings import Hyperparameters

# The prior of the factor weights is multiplied by a normal density with this standard deviation. If the classes are
# separable, the horseshoe's tails otherwise allow log odds in the hundreds (Piironen and Vehtari 2017).
SLAB_SD = 3.0
# The standard deviation of the subject effects is half-normal with this scale, in log odds.
SUBJECT_SCALE = 3.0
# A direct effect has Student's t distribution with this scale, in log odds. A larger scale separates the classes with
# many large effects, which predicts no better and mixes several times more slowly.
DIRECT_SCALE = 0.45
DIRECT_DEGREES_OF_FREEDOM = 4.0
# The scale of the polygenic effects is log-normal, with this median in log odds and this standard deviation of its log.
POLYGENIC_MEDIAN_SCALE = 2.5
POLYGENIC_LOG_SD = 0.3
N_UPDATES_PER_SWEEP = 2
# The number of direct genes that are proposed in each update.
N_GENE_PROPOSALS = 128

# Indices into `TaskState.scales`.
WEIGHT_SCALE_INDEX = 0
SUBJECT_SCALE_INDEX = 1
POLYGENIC_SCALE_INDEX = 2


@dataclass
class TaskState:
    """The current parameters of one task."""

    intercepts: FloatArray  # 1 + C: the coefficients of the nuisance columns
    weights: FloatArray  # K: each is N(0, scale² / local_precision), times the slab
    local_precision: FloatArray  # K, float32
    subject_effects: FloatArray
    direct_genes: IndexArray
    direct_effects: FloatArray
    polygenic_coefficients: FloatArray
    scales: FloatArray  # of the priors of the weights, the subject effects and the polygenic effects; 0 if absent

    @property
    def weight_precision(self) -> FloatArray:
        """The prior precision of each weight, including the slab."""
        return self.local_precision / self.scales[WEIGHT_SCALE_INDEX] ** 2 + SLAB_SD**-2

    def take_factors(self, indices: IndexArray) -> TaskState:
        return replace(self, weights=self.weights[indices], local_precision=self.local_precision[indices])


class GeneEffectInputs(NamedTuple):
    """The inputs that direct and polygenic effects require."""

    operator: DataOperator  # with missing values imputed once
    scores: FloatArray  # approximate ones
    polygenic_basis: PolygenicBasis | None


class PredictiveCalibration(NamedTuple):
    """A draw's η for one sample of a new subject is `shift` + `slope` × the η that the draw's effects give."""

    shift: float
    slope: float
    noise_variance: float  # of a continuous target around that η


class ObservationUnits:
    """The units to which one task's labels belong: samples, or whole subjects.

    If labels vary within a subject, each labeled sample is an observation, and the subject has a random effect. If they
    never do, as when the label says who will fall ill, such an effect could explain every label. Each subject is then
    one observation, of the mean η of its samples.
    """

    def __init__(self, targets: FloatArray, groups: IndexArray | None) -> None:
        labeled_rows = np.flatnonzero(~np.isnan(targets))
        subjects = np.arange(len(labeled_rows)) if groups is None else encode_groups(groups[labeled_rows])
        order = np.argsort(subjects, kind="stable")
        subjects = subjects[order]
        self._n_samples = len(targets)
        self._rows = labeled_rows[order]

        labels = targets[self._rows]
        subject_starts = np.unique(subjects, return_index=True)[1]
        is_constant_within_subjects = np.array_equal(labels, labels[subject_starts[subjects]])
        self._starts = subject_starts if is_constant_within_subjects else np.arange(len(labels))
        self._sizes = np.diff(self._starts, append=len(labels))
        self.y = labels[self._starts]
        self.subjects = subjects[self._starts]
        self.n_subjects = len(subject_starts)
        self.is_aggregated = len(self.y) < len(labels)

    def average_samples(self, values: FloatArray) -> FloatArray:
        """Reduce one column per sample to one column per observation."""
        values = values.take(self._rows, axis=-1)
        if not self.is_aggregated:
            return values
        return np.add.reduceat(values, self._starts, axis=-1) / self._sizes

    def broadcast_to_samples(self, values: FloatArray) -> FloatArray:
        """Copy each observation's value to its samples. Unlabeled samples get 0."""
        sample_values = np.zeros(self._n_samples)
        sample_values[self._rows] = np.repeat(values, self._sizes)
        return sample_values

    def divide_among_samples(self, values: FloatArray) -> FloatArray:
        """Divide each observation's value equally among its samples. Unlabeled samples get 0."""
        return self.broadcast_to_samples(values / self._sizes)


class _MarginalFit(NamedTuple):
    """The collapsed posterior at one value of the scales."""

    log_density: float
    covariance: MarginalCovariance
    whitened_residual: FloatArray


class OutcomeSampler:
    """The conditional draws of one task. All chains share it, and keep their parameters in a `TaskState`.

    If `gene_inputs` is None, β is 0 and the weights h have the horseshoe prior of the variational fit.

    Otherwise the direct genes provide the sparsity, and the weights have a normal prior, as in the variational
    predictor. A prediction then hardly depends on how a chain has arranged the weak factors. In views of full rank, β
    also has a normal, polygenic part.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        targets: FloatArray,
        *,
        nuisance: FloatArray,
        groups: IndexArray | None,
        gene_inputs: GeneEffectInputs | None,
        hyperparameters: Hyperparameters,
    ) -> None:
        self.likelihood = likelihood
        self.units = ObservationUnits(targets, groups)
        self.has_direct_genes = gene_inputs is not None
        self.polygenic_basis = None if gene_inputs is None else gene_inputs.polygenic_basis
        self._hyperparameters = hyperparameters
        self._nuisance_design = self.units.average_samples(nuisance.T)
        n_observations = len(self.units.y)
        zeros = np.zeros(n_observations)

        self._polygenic_design: FloatArray = np.zeros((0, n_observations))
        if self.polygenic_basis is not None:
            self._polygenic_design = self.units.average_samples(self.polygenic_basis.projections)
        if gene_inputs is not None:
            self._prepare_gene_proposals(gene_inputs)

        has_subject_effects = self.units.n_subjects < n_observations
        has_polygenic_effects = self.polygenic_basis is not None
        is_weight_scale_free = hyperparameters.shrinkage is None
        self._has_scale = np.array([True, has_subject_effects, has_polygenic_effects])
        self._free_scale_indices = np.flatnonzero([is_weight_scale_free, has_subject_effects, has_polygenic_effects])
        # A likelihood that has parameters cannot be evaluated until it has drawn them.
        self._can_rescale = is_weight_scale_free and not likelihood.compute_statistics(self.units.y, zeros, zeros).size
        self._direct_prior_squares = DIRECT_DEGREES_OF_FREEDOM * (DIRECT_SCALE * likelihood.eta_scale) ** 2

    def _prepare_gene_proposals(self, gene_inputs: GeneEffectInputs) -> None:
        """Compute the proposal distribution of the direct genes, from the likelihood's gradient at η = 0."""
        units = self.units
        zeros = np.zeros(len(units.y))
        gradient = self.likelihood.compute_message(units.y, zeros, zeros + 1).kappa
        gradient = gradient - np.linalg.lstsq(self._nuisance_design.T, gradient)[0] @ self._nuisance_design

        self._operator = gene_inputs.operator
        probabilities = gene_effects.compute_proposal_probabilities(
            gene_inputs.operator, gene_inputs.scores, units.divide_among_samples(gradient)
        )
        self._proposal_cdf = np.cumsum(probabilities)[:-1]
        self._log_importance_weights = -np.log(probabilities * len(probabilities))

    def initialize_state(self, n_factors: int, rng: np.random.Generator) -> TaskState:
        """Draw a random initial state."""
        scales = np.where(self._has_scale, self.likelihood.eta_scale * rng.lognormal([-2, 0, 0], 1), 0.0)
        if self._hyperparameters.shrinkage:
            scales[WEIGHT_SCALE_INDEX] = np.sqrt(self._hyperparameters.shrinkage)
        return TaskState(
            intercepts=rng.normal(0, 0.5, len(self._nuisance_design)),
            weights=rng.normal(0, scales[WEIGHT_SCALE_INDEX], n_factors),
            local_precision=np.ones(n_factors, np.float32),
            subject_effects=np.zeros(self.units.n_subjects),
            direct_genes=np.zeros(0, np.intp),
            direct_effects=np.zeros(0),
            polygenic_coefficients=np.zeros(len(self._polygenic_design)),
            scales=scales,
        )

    def draw_prior_local_precision(self, rng: np.random.Generator) -> float:
        """Draw the local precision of a new factor's weight."""
        return 1.0 if self.has_direct_genes else float(draw_prior_precisions((1,), self._hyperparameters, rng)[0])

    def compute_eta(self, task: TaskState, scores: FloatArray) -> FloatArray:
        """Compute η for each observation."""
        normal_part = self._sum_normal_effects(task, self.units.average_samples(scores.T))
        return normal_part + task.direct_effects @ self._take_gene_values(task.direct_genes)

    def compute_omitted_variance(self, task: TaskState) -> float:
        """Compute the variance that polygenic effects outside the sampled directions add to a new sample's η."""
        if self.polygenic_basis is None:
            return 0.0
        return task.scales[POLYGENIC_SCALE_INDEX] ** 2 * self.polygenic_basis.omitted_variance

    def update_state(self, task: TaskState, scores: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Update all of `task` given the scores, and return the new η."""
        eta = self.compute_eta(task, scores)
        score_design = self.units.average_samples(scores.T)
        for _ in range(N_UPDATES_PER_SWEEP):
            eta = self._draw_effects(task, score_design, eta, rng)
            if not self.has_direct_genes:
                weight_scale = task.scales[[WEIGHT_SCALE_INDEX]]
                draw_local_precisions(
                    task.local_precision[None], task.weights[None], weight_scale, self._hyperparameters, rng
                )
            if self._can_rescale:
                eta = self.rescale_effects(task, eta, rng)
        return eta

    def draw_score_message(
        self, task: TaskState, scores: FloatArray, eta: FloatArray, rng: np.random.Generator
    ) -> GaussianMessage:
        """Draw the labels' message about each sample's h · s. The message of an unlabeled sample is zero.

        A message about a subject's mean is factorized over its samples by an auxiliary variable: a noisy observation
        of their deviations from that mean.
        """
        units = self.units
        factor_part = scores @ task.weights
        message = self.likelihood.sample_message(units.y, eta, rng)
        other_parts = eta - units.average_samples(factor_part)
        kappa = units.divide_among_samples(message.kappa - message.omega * other_parts)
        omega = units.divide_among_samples(message.omega)
        if units.is_aggregated:
            auxiliary = omega * factor_part + np.sqrt(omega) * rng.standard_normal(len(factor_part))
            kappa += auxiliary - units.broadcast_to_samples(units.average_samples(auxiliary))
        return GaussianMessage(kappa, omega)

    def rescale_effects(self, task: TaskState, eta: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Propose to multiply all effects and their scales by one number, and return the resulting η.

        Well separated classes hardly constrain this direction, so the conditional draws move slowly along it.
        """
        step = 0.25 * rng.standard_normal()
        multiplier = np.exp(step)
        bounds = self.likelihood.compute_bound(self.units.y, np.outer([1, multiplier], eta), np.zeros(1))
        log_likelihood, proposed_log_likelihood = bounds.sum(axis=1)
        log_jacobian = (len(task.intercepts) + len(task.direct_effects)) * step
        intercept_squares = task.intercepts @ task.intercepts / NUISANCE_PRIOR_SD**2
        normal_squares = intercept_squares + task.weights @ task.weights / SLAB_SD**2
        log_ratio = proposed_log_likelihood - log_likelihood + log_jacobian - normal_squares * (multiplier**2 - 1) / 2

        t_kernels = np.log(self._direct_prior_squares + np.outer([1, multiplier], task.direct_effects) ** 2)
        t_kernel, proposed_t_kernel = t_kernels.sum(axis=1)
        log_ratio -= (DIRECT_DEGREES_OF_FREEDOM + 1) / 2 * (proposed_t_kernel - t_kernel)
        for index in np.flatnonzero(self._has_scale).tolist():
            proposed_log_prior = self._compute_scale_log_prior(index, multiplier * task.scales[index])
            log_ratio += proposed_log_prior - self._compute_scale_log_prior(index, task.scales[index])

        if not draw_acceptance(log_ratio, rng):
            return eta
        task.intercepts *= multiplier
        task.weights *= multiplier
        task.subject_effects *= multiplier
        task.direct_effects *= multiplier
        task.polygenic_coefficients *= multiplier
        task.scales *= multiplier
        return multiplier * eta

    def draw_predictive_calibration(
        self, task: TaskState, scores: FloatArray, sample_eta: FloatArray, rng: np.random.Generator
    ) -> PredictiveCalibration:
        """Marginalize a draw's prediction over the random effect of a new subject.

        `sample_eta` is the η that the genes give for each training sample. If subjects' means were fitted, one sample
        is a noisy measurement of such a mean, and is shrunk toward the overall mean.
        """
        reliability = 1.0
        overall_mean = 0.0
        unexplained_variance = task.scales[SUBJECT_SCALE_INDEX] ** 2
        if self.units.is_aggregated:
            means, mean_squares = self.units.average_samples(np.stack([sample_eta, sample_eta**2]))
            overall_mean = means.mean()
            reliability = (means.var() + 1e-12) / (mean_squares.mean() - overall_mean**2 + 1e-12)
            unexplained_variance += means.var() * max(1 - reliability, 0)

        noise_variance = 0.0
        if self.likelihood.has_noise:
            message = self.likelihood.sample_message(self.units.y, self.compute_eta(task, scores), rng)
            noise_variance = unexplained_variance + 1 / message.omega[0]
        attenuation = float(self.likelihood.compute_attenuation(np.asarray(unexplained_variance)))
        return PredictiveCalibration(
            shift=attenuation * (1 - reliability) * overall_mean,
            slope=attenuation * reliability,
            noise_variance=noise_variance,
        )

    def _draw_effects(
        self, task: TaskState, score_design: FloatArray, eta: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        """Draw one scale and the direct effects with the normal effects integrated out, then those. Return η."""
        kappa, omega = self.likelihood.sample_message(self.units.y, eta, rng)
        root_omega = np.sqrt(omega)
        pseudo_observations = kappa / np.maximum(root_omega, 1e-150)

        n_active = len(task.direct_genes)
        candidates = task.direct_genes
        if self.has_direct_genes:
            candidates = np.append(candidates, np.searchsorted(self._proposal_cdf, rng.random(N_GENE_PROPOSALS)))
        values = self._take_gene_values(candidates)
        effects = np.append(task.direct_effects, np.zeros(len(candidates) - n_active))
        residual = pseudo_observations - root_omega * (effects @ values)
        marginal = self._update_one_scale(task, score_design, root_omega, residual, rng)

        if self.has_direct_genes:
            # Student's t is a scale mixture of normals. A proposed gene's variance is drawn from the prior.
            is_active = np.arange(len(candidates)) < n_active
            chi_squares = rng.chisquare(DIRECT_DEGREES_OF_FREEDOM + is_active)
            prior_variances = (self._direct_prior_squares + effects**2) / chi_squares
            active = gene_effects.draw_direct_genes(
                np.ascontiguousarray(marginal.covariance.whiten(values * root_omega)),
                candidates,
                self._log_importance_weights[candidates],
                marginal.whitened_residual,
                effects,
                prior_variances,
                n_active,
                rng,
            )
            task.direct_genes = candidates[active]
            task.direct_effects = effects[active]
            values = values[active]
        direct_part = task.direct_effects @ values

        # Matheron's rule: draw from the prior, and correct by the residual of the messages, with simulated noise.
        normal_effects = [task.intercepts, task.weights, task.subject_effects, task.polygenic_coefficients]
        subject_variance, polygenic_variance = task.scales[[SUBJECT_SCALE_INDEX, POLYGENIC_SCALE_INDEX]] ** 2
        variances: list[FloatArray | float] = [
            NUISANCE_PRIOR_SD**2,
            1 / task.weight_precision,
            subject_variance,
            polygenic_variance,
        ]
        for effect, variance in zip(normal_effects, variances, strict=True):
            effect[:] = variance**0.5 * rng.standard_normal(len(effect))
        prior_eta = direct_part + self._sum_normal_effects(task, score_design)
        simulated = root_omega * prior_eta + rng.standard_normal(len(root_omega))
        dual_coefficients = root_omega * marginal.covariance.solve(pseudo_observations - simulated)
        gradients = [
            self._nuisance_design @ dual_coefficients,
            score_design @ dual_coefficients,
            np.bincount(self.units.subjects, dual_coefficients),
            self._polygenic_design @ dual_coefficients,
        ]
        for effect, variance, gradient in zip(normal_effects, variances, gradients, strict=True):
            effect += variance * gradient
        return direct_part + self._sum_normal_effects(task, score_design)

    def _update_one_scale(
        self,
        task: TaskState,
        score_design: FloatArray,
        root_omega: FloatArray,
        residual: FloatArray,
        rng: np.random.Generator,
    ) -> _MarginalFit:
        """Take a collapsed Metropolis step on a random free scale, and return the fit at the resulting scales."""

        def evaluate_marginal(index: int) -> _MarginalFit:
            precision = task.weight_precision
            design = np.concatenate(
                [
                    NUISANCE_PRIOR_SD * self._nuisance_design,
                    score_design * precision[:, None] ** -0.5,
                    task.scales[POLYGENIC_SCALE_INDEX] * self._polygenic_design,
                ]
            )
            subject_variance = task.scales[SUBJECT_SCALE_INDEX] ** 2
            covariance = MarginalCovariance(design, self.units.subjects, subject_variance, root_omega)
            whitened = covariance.whiten(residual[None])[0]
            # The slab reduces the mass of the weights' prior by a factor that depends on their scale.
            slab_penalty = np.log(precision).sum() / 2 + len(precision) * np.log(task.scales[WEIGHT_SCALE_INDEX])
            loss = covariance.half_log_determinant + whitened @ whitened / 2 + slab_penalty
            return _MarginalFit(self._compute_scale_log_prior(index, task.scales[index]) - loss, covariance, whitened)

        if not len(self._free_scale_indices):
            return evaluate_marginal(WEIGHT_SCALE_INDEX)
        index = int(self._free_scale_indices[int(rng.random() * len(self._free_scale_indices))])
        current = evaluate_marginal(index)
        current_scale = task.scales[index]
        task.scales[index] *= np.exp(rng.standard_normal() * (0.4 if rng.random() < 0.5 else 1.5))
        proposed = evaluate_marginal(index)
        if draw_acceptance(proposed.log_density - current.log_density, rng):
            return proposed
        task.scales[index] = current_scale
        return current

    def _compute_scale_log_prior(self, index: int, scale: float) -> float:
        """Compute the log prior density of log(`scale`). The weights' scale is half-Cauchy, as in a variational fit."""
        if index == WEIGHT_SCALE_INDEX:
            return np.log(scale / (1 + scale**2))
        if index == POLYGENIC_SCALE_INDEX:
            median = POLYGENIC_MEDIAN_SCALE * self.likelihood.eta_scale
            return -((np.log(scale / median) / POLYGENIC_LOG_SD) ** 2) / 2
        return np.log(scale) - (scale / (SUBJECT_SCALE * self.likelihood.eta_scale)) ** 2 / 2

    def _sum_normal_effects(self, task: TaskState, score_design: FloatArray) -> FloatArray:
        """Compute η without the direct effects."""
        return (
            task.intercepts @ self._nuisance_design
            + task.weights @ score_design
            + task.polygenic_coefficients @ self._polygenic_design
            + task.subject_effects[self.units.subjects]
        )

    def _take_gene_values(self, genes: IndexArray) -> FloatArray:
        """Return the design matrix of `genes`."""
        if not len(genes):
            return np.zeros((0, len(self.units.y)))
        return self.units.average_samples(self._operator.take_columns(genes).T.astype(float))

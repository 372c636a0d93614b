"""The Indian buffet process (IBP) prior on network membership, and its Gibbs conditionals (Rai and Daumé 2008).

In the IBP's terms, genes are the customers, and the factors that have members are the dishes. A factor without members
has only bulk loadings, and belongs to the background. It becomes a network when it gains its first gene.
"""

import math
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._compilation import compile_kernel, compile_subroutine
from hostfactor._priors import loading_draws
from hostfactor._priors.loading_draws import GeneRegressions, RowWorkspace
from hostfactor._priors.variates import compute_log32

# Constants in the kernels are cast, because a Python float would promote their loops to float64.
f32 = np.float32

# The number of Metropolis steps on the shape of the noise prior, per update.
N_NOISE_SHAPE_STEPS = 10


class GammaPrior(NamedTuple):
    """A conjugate gamma prior."""

    shape: float
    rate: float

    def draw_posterior(self, added_shape: float, added_rate: float, rng: np.random.Generator) -> float:
        """Draw from the posterior, given what the data add to the shape and to the rate."""
        return rng.gamma(self.shape + added_shape) / (self.rate + added_rate)


class IBPHyperprior(NamedTuple):
    """The constants of one view's IBP model."""

    beta: float  # β of the two-parameter IBP: the larger it is, the fewer genes share a factor
    selection: str  # whether the a of ρ ~ Beta(1, a) is "fixed" or "sampled"; "off" sets ρ = 1
    selection_a: float  # a, or its prior mean
    likelihood_power: float = 1.0  # tempers the genes' likelihood
    # A member's variance includes this multiple of its bulk variance, so that it is distinguishable from the bulk.
    bulk_inflation: float = 100.0
    concentration: GammaPrior = GammaPrior(1, 1)
    slab_precision: GammaPrior = GammaPrior(2, 1)
    noise_rate: GammaPrior = GammaPrior(1, 1)
    # Without this bound, two identical genes drive their noise variance to 0.
    min_noise_rate: float = 0.02
    log_noise_shape: tuple[float, float] = (1.0, 1.0)  # mean and standard deviation
    log_decay: tuple[float, float] = (3.0, 2.0)  # the same, for the coalescent's decay rate

    def compute_tempering_exponent(self, n_observed: FloatArray) -> FloatArray:
        """Compute each gene's exponent e, from its number of observed values.

        Raising the likelihood to a power ζ equals multiplying it by ψ^−e, if ψ denotes ζ times the noise precision.
        """
        return (1 - self.likelihood_power) * n_observed / 2


class IBPParameters(NamedTuple):
    """The parameters that control how many genes are selected, and how many networks each one joins."""

    concentration: float  # α
    beta: float
    selection_rate: float  # ρ


def draw_noise_prior(
    shape: float, rate: float, precision: FloatArray, hyperprior: IBPHyperprior, rng: np.random.Generator
) -> tuple[float, float]:
    """Update the shape and rate of the gamma prior on the genes' noise precisions.

    If they were fixed at vague values, additional factors would be created to fit the noise.
    """
    n_genes = len(precision)
    precision_sum = float(precision.sum())
    log_precision_sum = float(np.log(precision).sum())
    prior_mean, prior_sd = hyperprior.log_noise_shape

    def compute_log_density(candidate: float) -> float:
        """Compute the density of the log of the shape, with the rate integrated out."""
        posterior_shape = hyperprior.noise_rate.shape + n_genes * candidate
        posterior_rate = hyperprior.noise_rate.rate + precision_sum
        log_normalizer = math.lgamma(posterior_shape) - posterior_shape * math.log(posterior_rate)
        log_evidence = log_normalizer - n_genes * math.lgamma(candidate) + candidate * log_precision_sum
        return log_evidence - ((math.log(candidate) - prior_mean) / prior_sd) ** 2 / 2

    new_shape = shape
    log_density = compute_log_density(shape)
    for ratio in rng.lognormal(0, 2 / math.sqrt(n_genes), N_NOISE_SHAPE_STEPS).tolist():
        proposed_log_density = compute_log_density(new_shape * ratio)
        if proposed_log_density > log_density - rng.standard_exponential():
            new_shape *= ratio
            log_density = proposed_log_density
    new_rate = hyperprior.noise_rate.draw_posterior(n_genes * new_shape, precision_sum, rng)
    if new_rate >= hyperprior.min_noise_rate:
        return new_shape, new_rate
    return shape, rate


def draw_concentration(n_networks: int, n_selected: int, hyperprior: IBPHyperprior, rng: np.random.Generator) -> float:
    """Draw the concentration α, given the numbers of non-empty factors and of selected genes."""
    return hyperprior.concentration.draw_posterior(n_networks, compute_harmonic_sum(n_selected, hyperprior.beta), rng)


def compute_harmonic_sum(n_selected: int, beta: float) -> float:
    """Compute the expected number of non-empty factors per unit of concentration."""
    return float(np.sum(beta / (beta + np.arange(n_selected))))


def draw_prior_network(is_selected: BoolArray, beta: float, rng: np.random.Generator) -> BoolArray:
    """Draw the members of one non-empty factor from the prior: the first gene, then its stick, then the later genes."""
    members = np.zeros(len(is_selected), bool)
    genes = np.flatnonzero(is_selected)
    if len(genes):
        rates = 1 / (beta + np.arange(len(genes)))
        first = rng.choice(len(genes), p=rates / rates.sum())
        members[genes[first:]] = rng.random(len(genes) - first) < rng.beta(1, beta + first)
        members[genes[first]] = True
    return members


def draw_selection_prior(
    a: float, n_selected: int, n_genes: int, hyperprior: IBPHyperprior, rng: np.random.Generator
) -> tuple[float, float]:
    """Draw ρ, the probability that a gene is selected, and the parameter `a` of its Beta(1, a) prior."""
    if hyperprior.selection == "off":
        return 1.0, a
    # ρ is drawn as a ratio of two gamma variates, so that log(1 − ρ) stays finite when ρ rounds to 1.
    selected_gamma = rng.gamma(1 + n_selected)
    unselected_gamma = max(rng.gamma(a + n_genes - n_selected), 1e-300)
    if hyperprior.selection == "sampled":
        exponential_prior = GammaPrior(1, 1 / hyperprior.selection_a)
        a = exponential_prior.draw_posterior(1, math.log1p(selected_gamma / unselected_gamma), rng)
    return selected_gamma / (selected_gamma + unselected_gamma), a


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def draw_loadings(
    loadings: FloatArray,
    bulk: FloatArray,
    members: BoolArray,
    selected_genes: IndexArray,
    slab_variance: float,
    bulk_inflation: float,
    parameters: IBPParameters,
    use_sticks: bool,
    regressions: GeneRegressions,
    normals: FloatArray,
    uniform_odds: FloatArray,
    overrelaxation: float,
    rng: np.random.Generator,
) -> None:
    """Overwrite each factor's `bulk` and `members` with its loadings integrated out, and then its `loadings`.

    A member's variance exceeds a non-member's by `slab_variance` plus `bulk_inflation` times its bulk variance.
    `normals` and `uniform_odds` hold one variate per loading.
    """
    row = loading_draws.allocate_workspace(loadings.shape[1])
    sizes = count_members(members)
    thresholds = np.empty(loadings.shape[1], f32)
    for k in range(len(loadings)):
        loading_draws.regress_row(row, k, loadings, regressions)
        _set_multipliers(row, members[k], regressions.gene_bulk, bulk_inflation)
        bulk[k] = loading_draws.draw_bulk(row, bulk[k], regressions.narrow_bulk_variance, 0.0, slab_variance, rng)

        _set_thresholds(thresholds, row, bulk[k], regressions.gene_bulk, slab_variance, bulk_inflation, uniform_odds[k])
        # The last gene's Poisson rate of new networks is divided equally among the empty factors.
        n_empty = 1 + np.sum(sizes == 0) - int(sizes[k] == 0)
        beta = parameters.beta
        birth_rate = parameters.concentration * beta / (beta + max(len(selected_genes) - 1, 0))
        birth_log_odds = np.log(birth_rate / n_empty)
        if use_sticks:
            sizes[k] = draw_members_given_stick(
                members[k], sizes[k], selected_genes, thresholds, birth_log_odds, beta, rng
            )
        else:
            sizes[k] = draw_members_collapsed(members[k], sizes[k], selected_genes, thresholds, birth_log_odds, beta)

        _set_multipliers(row, members[k], regressions.gene_bulk, bulk_inflation)
        loading_draws.set_variance(row.variance, row, bulk[k], slab_variance)
        loading_draws.draw_row(row, loadings[k], normals[k], overrelaxation)


@compile_subroutine(fastmath=True, error_model="numpy")
def _set_multipliers(row: RowWorkspace, members: BoolArray, gene_bulk: FloatArray, bulk_inflation: float) -> None:
    network_multiplier = row.network_multiplier
    bulk_multiplier = row.bulk_multiplier
    for p in range(len(network_multiplier)):
        network_multiplier[p] = f32(members[p])
        bulk_multiplier[p] = gene_bulk[p] * (f32(1) + f32(bulk_inflation) * network_multiplier[p])


@compile_subroutine(fastmath=True, error_model="numpy")
def _set_thresholds(
    thresholds: FloatArray,
    row: RowWorkspace,
    bulk: float,
    gene_bulk: FloatArray,
    slab_variance: float,
    bulk_inflation: float,
    uniform_odds: FloatArray,
) -> None:
    """Write the prior log odds above which each gene is a member: a logistic variate minus its log Bayes factor."""
    estimate = row.estimate
    error_variance = row.error_variance
    for p in range(len(thresholds)):
        bulk_variance = f32(bulk) * gene_bulk[p]
        null_variance = error_variance[p] + bulk_variance
        ratio = f32(1) + (f32(slab_variance) + f32(bulk_inflation) * bulk_variance) / null_variance
        offset = compute_log32(uniform_odds[p] * np.sqrt(ratio))
        thresholds[p] = offset - estimate[p] ** 2 / null_variance * (f32(0.5) - f32(0.5) / ratio)


@compile_subroutine(error_model="numpy")
def draw_members_collapsed(
    members: BoolArray,
    size: int,
    selected_genes: IndexArray,
    thresholds: FloatArray,
    birth_log_odds: float,
    beta: float,
) -> int:
    """Update one factor's `members` by collapsed Gibbs sampling, and return its new size.

    By exchangeability, each gene in turn is treated as the last one to arrive. `birth_log_odds` is the prior log odds
    of a first member.
    """
    cached_size = -1
    log_odds = np.zeros(2)  # for a current non-member, and for a current member
    for p in selected_genes:
        if size != cached_size:  # rare, because most genes keep their membership
            cached_size = size
            for is_member in range(2):
                n_others = size - is_member
                if n_others > 0:
                    log_odds[is_member] = np.log(n_others / (beta + len(selected_genes) - 1 - n_others))
                else:
                    log_odds[is_member] = birth_log_odds
        was_member = members[p]
        members[p] = log_odds[int(was_member)] > thresholds[p]
        size += int(members[p]) - int(was_member)
    return size


@compile_subroutine(error_model="numpy")
def draw_members_given_stick(
    members: BoolArray,
    size: int,
    selected_genes: IndexArray,
    thresholds: FloatArray,
    birth_log_odds: float,
    beta: float,
    rng: np.random.Generator,
) -> int:
    """Update one factor's `members` given a draw of its inclusion probability (its stick), and return its new size.

    The stick is integrated out only for a first or last member.
    """
    log_odds = 0.0
    if size:
        log_odds = np.log(rng.standard_gamma(size) / rng.standard_gamma(beta + len(selected_genes) - size))
    for p in selected_genes:
        n_others = size - int(members[p])
        members[p] = (log_odds if n_others else birth_log_odds) > thresholds[p]
        size = n_others + int(members[p])
        if members[p] and not n_others:
            log_odds = np.log(rng.standard_exponential() / rng.standard_gamma(beta + len(selected_genes) - 1))
    return size


@compile_kernel(nogil=True)
def count_members(members: BoolArray) -> IndexArray:
    """Count the members of each factor."""
    sizes = np.empty(len(members), np.intp)
    for k in range(len(members)):
        size = 0
        for p in range(members.shape[1]):
            size += int(members[k, p])
        sizes[k] = size
    return sizes


@compile_kernel(nogil=True, error_model="numpy")
def draw_gene_selection(
    is_selected: BoolArray,
    unassigned_genes: IndexArray,
    sizes: IndexArray,
    parameters: IBPParameters,
    uniforms: FloatArray,
) -> None:
    """Redraw `is_selected` for each of the `unassigned_genes` in turn. These are the genes that are in no network."""
    n_selected = 0
    for flag in is_selected:
        n_selected += int(flag)
    # The probability depends only on the number of other selected genes, so it is cached by that number.
    probabilities = np.full(len(is_selected), -1.0)
    for index, p in enumerate(unassigned_genes):
        n_selected -= int(is_selected[p])
        if probabilities[n_selected] < 0:
            fraction = 1 / (parameters.beta + n_selected)
            no_network_probability = np.exp(-parameters.concentration * parameters.beta * fraction)
            for size in sizes:
                no_network_probability *= 1 - size * fraction
            selected_weight = parameters.selection_rate * no_network_probability + 1e-300
            probabilities[n_selected] = selected_weight / (selected_weight + (1 - parameters.selection_rate))
        is_selected[p] = uniforms[index] < probabilities[n_selected]
        n_selected += int(is_selected[p])

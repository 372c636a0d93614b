"""The warm-up in which an IBP chain's births and deaths find the number of factors.

A factor that has been rotated into a network is hard to remove. So the chain starts from `n_initial_factors` unrotated
principal components, and proposes many births and deaths per sweep until their number is stationary. It then restarts
from that many components, rotated to sparse loadings. Births and deaths continue in every later sweep.
"""

from typing import TYPE_CHECKING

import numpy as np

from hostfactor._arrays import IndexArray
from hostfactor._inference.gibbs.birth_death import step_factor_count
from hostfactor._inference.gibbs.conditionals import ChainData
from hostfactor._inference.gibbs.initialization import build_base_state
from hostfactor._inference.initialization import sort_views_by_width

if TYPE_CHECKING:
    from hostfactor._inference.gibbs.ibp_sampler import IBPSampler, IBPState

DEFAULT_INITIAL_FACTORS = 10
# The number of proposals of births and deaths in each sweep of the warm-up.
N_WARMUP_PROPOSALS = 16
# A view's number is stationary when it has reached no new minimum or maximum in this many sweeps per factor.
# With many factors, the next few components gain almost the same, and one that is accepted takes longer to find.
STATIONARY_SWEEPS_PER_FACTOR = 0.15
MIN_STATIONARY_SWEEPS = 4
# A factor with less than this fraction of the signal threshold is inactive, and does not count toward the restart.
MIN_RELATIVE_SIGNAL = 0.5


def sample_factor_counts(sampler: IBPSampler, data: ChainData, rng: np.random.Generator) -> IndexArray:
    """Run the warm-up, and return each view's number of active factors. The widest view has all initial factors."""
    view_order = sort_views_by_width(sampler.layout.view_slices)
    no_factors = np.zeros(len(view_order), np.intp)
    initial_counts = no_factors.copy()
    initial_counts[view_order[0]] = sampler.settings.n_initial_factors or DEFAULT_INITIAL_FACTORS
    initial_counts = sampler.add_factor_counts(no_factors, initial_counts)
    base_state, members = build_base_state(sampler, data, rng, rotated_counts=no_factors, total_counts=initial_counts)
    state = sampler.redraw_initial_state(sampler.add_prior_variables(base_state, members, rng), data, rng)
    for view_index in view_order.tolist():
        trace = [len(state.loadings)]
        while not _is_stationary(trace):
            sampler.draw_latent_values(state, data, rng)
            noise = sampler.draw_gene_parameters(state, data, rng)
            for _ in range(N_WARMUP_PROPOSALS):
                step_factor_count(sampler, state, data, noise, view_index, rng)
            sampler.finish_sweep(state, data, rng, n_partners=0)
            trace.append(len(state.loadings))
    return sampler.add_factor_counts(no_factors, _count_active_factors(sampler, state))


def _count_active_factors(sampler: IBPSampler, state: IBPState) -> IndexArray:
    """Count each active factor in the widest view in which it exceeds the signal threshold, or else in the closest."""
    view_order = sort_views_by_width(sampler.layout.view_slices)
    relative_signals = sampler.compute_signals(state, state.loadings**2) / sampler.signal_thresholds
    is_active = (relative_signals.max(axis=1) > MIN_RELATIVE_SIGNAL) | sampler.is_mostly_bulk[state.home_views]
    main_views = view_order[np.minimum(relative_signals[:, view_order], 1).argmax(axis=1)]
    return np.bincount(main_views[is_active], minlength=len(view_order))


def _is_stationary(count_trace: list[int]) -> bool:
    """Return whether the number of factors has stayed within its earlier range for enough sweeps."""
    n_sweeps = max(MIN_STATIONARY_SWEEPS, round(STATIONARY_SWEEPS_PER_FACTOR * count_trace[-1]))
    return len(count_trace) > n_sweeps and bool(np.ptp(count_trace) == np.ptp(count_trace[:-n_sweeps]))

"""Geweke's (2004) joint-distribution test, for any sampler.

Each of many short chains starts from an exact draw of the prior, and alternates simulated data with one transition. A
correct transition preserves the joint distribution, so no statistic drifts. The chains are independent, so the standard
errors are exact.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# A test fails if the drift of any statistic exceeds this many standard errors.
MAX_Z_SCORE = 4.0
# A test of an injected fault may stop after any multiple of this many chains, at a stricter threshold.
CHAINS_PER_CHECK = 30
EARLY_STOP_Z_SCORE = 6.0


def compute_drift(draw_prior, simulate, transition, compute_statistics, *, n_chains, n_steps, stops_early=False):
    """Compute each statistic's z-score: its mean change over a chain, in standard errors.

    `draw_prior(rng)` returns a state, and `simulate(state, rng)` returns data. `transition(state, data, rng)` updates
    the state in place. `compute_statistics(state, data)` returns a dict of numbers, preferably with light tails.
    With `stops_early`, no more chains are run once a drift is beyond doubt.
    """
    rng = np.random.default_rng(0)
    changes = []
    while len(changes) < n_chains:
        state = draw_prior(rng)
        data = simulate(state, rng)
        initial = compute_statistics(state, data)
        for step in range(n_steps):
            if step > 0:
                data = simulate(state, rng)
            transition(state, data, rng)
        changes.append([value - initial[name] for name, value in compute_statistics(state, data).items()])
        is_check_due = stops_early and len(changes) % CHAINS_PER_CHECK == 0
        if is_check_due and np.abs(_compute_z_scores(changes)).max() > EARLY_STOP_Z_SCORE:
            break
    return dict(zip(initial, _compute_z_scores(changes), strict=True))


def _compute_z_scores(changes):
    standard_errors = np.maximum(np.std(changes, axis=0) / np.sqrt(len(changes)), 1e-6)
    return np.mean(changes, axis=0) / standard_errors


def get_max_z_score(z_scores):
    return np.max(np.abs(list(z_scores.values())))


def draw_coefficients(design, message, prior_precision, rng):
    """Draw the coefficients of a linear regression given a likelihood's message, to test that likelihood alone."""
    covariance = np.linalg.inv((design.T * message.omega) @ design + prior_precision * np.eye(design.shape[1]))
    return message.kappa @ design @ covariance + np.linalg.cholesky(covariance) @ rng.standard_normal(len(covariance))


class GewekeCase(NamedTuple):
    """A `GewekeModel`, and the step of its sampler that is tested. Without a `step`, the whole sweep is tested."""

    model: Any
    step: Callable | None = None  # takes the sampler, the state, the data and the generator

    def compute_drift(self, n_chains, n_steps, stops_early=False):
        model = self.model

        def apply_transition(state, simulation, rng):
            if self.step is None:
                model.run_sweep(state, simulation.data, rng)
            else:
                self.step(model.sampler, state, simulation.data, rng)

        return compute_drift(
            model.draw_prior,
            model.simulate,
            apply_transition,
            model.compute_statistics,
            n_chains=n_chains,
            n_steps=n_steps,
            stops_early=stops_early,
        )


def inject_fault(monkeypatch, owner, name, fault):
    """Replace the function `name` of `owner` by `fault`, which receives the original as its first argument."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: fault(original, *arguments))


def negate_log_ratio(original, *arguments):
    """A fault that gives one term of an acceptance ratio the wrong sign."""
    return -original(*arguments)


def print_long_runs(cases):
    """Run each case with many more chains than the tests use, and print its largest z-score."""
    for name, case in cases.items():
        z_scores = case.compute_drift(1500, 5)
        statistic = max(z_scores, key=lambda key: abs(z_scores[key]))
        print(f"{name}: largest |z| {get_max_z_score(z_scores):.2f} ({statistic})", flush=True)

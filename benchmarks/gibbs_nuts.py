"""Effective samples per CPU second against NumPyro's NUTS on the same model: `python -m benchmarks.gibbs_nuts`.

Both start at the same point. The time includes warm-up and excludes compilation. NUTS uses the non-centered horseshoe.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_value

from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.view import View
from hostfactor._inference.gibbs import build_sampler
from hostfactor._inference.gibbs.chains import SamplingSchedule, compute_convergence_statistics, run_chains
from hostfactor._inference.gibbs.conditionals import GENE_BULK_DEGREES_OF_FREEDOM
from hostfactor._inference.gibbs.history import SCALAR_NAMES
from hostfactor._inference.gibbs.outcome_sampler import SLAB_SD
from hostfactor._inference.gibbs.score_proposals import WISHART_PRIOR_SAMPLES
from hostfactor._likelihoods import NUISANCE_PRIOR_SD
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._priors.loading_draws import BULK_SD
from hostfactor._regression.screened_priors import compute_polygenic_variances
from hostfactor._settings import Settings
from hostfactor._simulation import make_factor_data

N_SAMPLES = 100
N_GENES = 200
N_FACTORS = 4
N_BURNIN = 500
N_DRAWS = 1000
SETTINGS = Settings(inference="gibbs", n_factors=N_FACTORS, direct_genes=False, scale="log")


def sample_site(name, distribution, *shape):
    return numpyro.sample(name, distribution.expand(shape))


def define_model(X, y, center, root_weights, gene_bulk_scale):
    """Define the horseshoe factor model with a logistic outcome, for NumPyro."""
    delta_shapes = jnp.array([SETTINGS.mgp_a1] + [SETTINGS.mgp_a2] * (N_FACTORS - 1))
    delta = sample_site("delta", dist.Gamma(delta_shapes), N_FACTORS)
    phi = sample_site("phi", dist.Gamma(0.5, sample_site("rate", dist.Gamma(0.5))), N_FACTORS)
    scale = sample_site("lambda", dist.HalfNormal(jnp.cumprod(delta) ** -0.5), N_FACTORS) * jnp.sqrt(phi)
    chi_squares = sample_site("gene_bulk", dist.Chi2(GENE_BULK_DEGREES_OF_FREEDOM), N_GENES)
    gene_bulk = gene_bulk_scale * GENE_BULK_DEGREES_OF_FREEDOM / chi_squares
    variance = jnp.outer(sample_site("bulk", dist.HalfNormal(BULK_SD), N_FACTORS) ** 2, gene_bulk)
    variance += (scale[:, None] * sample_site("local", dist.HalfCauchy(), N_FACTORS, N_GENES)) ** 2
    loadings = jnp.sqrt(variance) * sample_site("standardized", dist.Normal(), N_FACTORS, N_GENES)
    precision = sample_site("precision", dist.Gamma(SETTINGS.noise_shape, SETTINGS.noise_rate), N_GENES)
    wishart = dist.Wishart(WISHART_PRIOR_SAMPLES + N_FACTORS + 1.0, jnp.eye(N_FACTORS) / WISHART_PRIOR_SAMPLES)
    score_precision = numpyro.sample("score_precision", wishart)
    scores = sample_site("scores", dist.MultivariateNormal(precision_matrix=score_precision), N_SAMPLES)
    numpyro.sample("X", dist.Normal(center + scores @ loadings, precision**-0.5 / root_weights), obs=X)
    # Centering has removed one degree of freedom from each gene's residuals.
    numpyro.factor("centering", -jnp.sum(jnp.log(precision)) / 2)

    weights = sample_site("head_local", dist.HalfCauchy(), N_FACTORS)
    weights *= sample_site("head_standardized", dist.Normal(), N_FACTORS)
    weights *= sample_site("head_scale", dist.HalfCauchy())
    numpyro.factor("slab", -jnp.sum(weights**2) / (2 * SLAB_SD**2))
    intercept = sample_site("intercept", dist.Normal(0, NUISANCE_PRIOR_SD))
    numpyro.sample("y", dist.Bernoulli(logits=intercept + scores @ weights), obs=y)

    weighted_loadings = loadings * precision
    posterior_precision = score_precision + weighted_loadings @ loadings.T
    eta = intercept + (X - center) @ weighted_loadings.T @ jnp.linalg.solve(posterior_precision, weights)
    numpyro.deterministic("quantities", jnp.append(jnp.mean(1 / precision), eta))


def run_gibbs(sampler, data):
    """Return the CPU seconds, and the draws of the mean noise variance and of each sample's logit."""
    run_chains(sampler, data, SamplingSchedule(n_burnin=1, n_draws=1, max_draws=1, n_chains=1, seed=0))
    schedule = SamplingSchedule(n_burnin=N_BURNIN, n_draws=N_DRAWS, max_draws=N_DRAWS, n_chains=1, seed=0)
    start_time = time.process_time()
    (chain,) = run_chains(sampler, data, schedule)
    seconds = time.process_time() - start_time
    noise_variance = chain.history.scalars[:, SCALAR_NAMES.index("mean noise variance")]
    return seconds, np.column_stack([noise_variance, chain.history.predictors.eta[:, :, 0]])


def run_nuts(model_arguments, state):
    """Return the same as `run_gibbs`, starting from the Gibbs sampler's `state`."""
    initial_values = {
        "scores": state.scores,
        "precision": state.precision,
        "local": state.local_precision**-0.5,
        "standardized": state.loadings / np.sqrt(state.bulk.T + state.scale.T**2 / state.local_precision),
        "bulk": np.sqrt(state.bulk[0]),
        "score_precision": state.score_precision,
        "lambda": np.ones(N_FACTORS),
        "phi": state.scale[0] ** 2,
    }
    initial_values = {name: jnp.array(value, jnp.float32) for name, value in initial_values.items()}
    kernel = NUTS(define_model, init_strategy=init_to_value(values=initial_values))
    mcmc = MCMC(kernel, num_warmup=N_BURNIN, num_samples=N_DRAWS, progress_bar=False)
    compile_seconds = []

    def record_compile_time(event, seconds, **_):
        if "/compile/" in event:
            compile_seconds.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(record_compile_time)
    start_time = time.process_time()
    mcmc.run(jax.random.key(0), **model_arguments)
    draws = np.array(mcmc.get_samples()["quantities"])
    # JAX reports compilation in wall time, so the difference is valid only on an idle machine.
    return time.process_time() - start_time - sum(compile_seconds), draws


def main():
    X, scores, _ = make_factor_data(N_SAMPLES, N_GENES, N_FACTORS, density=0.15, size=(0.5, 1.2))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    rng = np.random.default_rng(1)
    y = 1.0 * (1.5 * scores[:, 0] - scores[:, 1] + rng.logistic(size=N_SAMPLES) > 0)
    dataset = Dataset([View(X)], outcomes=[MetadataColumn.from_values("y", np.where(y, "b", "a").tolist())])
    sampler, data, _ = build_sampler(
        Preprocessor.fit_transform(dataset, SETTINGS), SETTINGS, compute_polygenic_variances
    )
    model_arguments = {
        "X": data.imputed_operator.take_columns(np.arange(N_GENES)),
        "y": y,
        "center": data.center,
        "root_weights": data.root_weights,
        "gene_bulk_scale": sampler.gene_bulk_scale,
    }
    results = {
        "Gibbs": run_gibbs(sampler, data),
        "NUTS": run_nuts(model_arguments, sampler.initialize_state(data, rng)),
    }
    for name, (seconds, draws) in results.items():
        ess_rate = compute_convergence_statistics(draws[None]).ess / seconds
        print(
            f"{name}: {seconds:.1f} s. ESS per second: mean noise variance {ess_rate[0]:.1f}; "
            f"predicted logits, median {np.median(ess_rate[1:]):.1f} and least {ess_rate[1:].min():.1f}"
        )

    _, gibbs_draws = results["Gibbs"]
    _, nuts_draws = results["NUTS"]
    mean_differences = np.abs(gibbs_draws.mean(axis=0) - nuts_draws.mean(axis=0)) / nuts_draws.std(axis=0)
    sd_ratios = gibbs_draws.std(axis=0) / nuts_draws.std(axis=0)
    print(
        f"Means differ by at most {mean_differences.max():.2f} sd; "
        f"the ratio of sds is {sd_ratios.min():.2f} to {sd_ratios.max():.2f}"
    )


if __name__ == "__main__":
    main()

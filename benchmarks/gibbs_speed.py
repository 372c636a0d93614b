"""The CPU time of one chain of 3,000 sweeps: `python -m benchmarks.gibbs_speed`."""

import time
import warnings

import numpy as np

from hostfactor import FactorClassifier, FactorModel
from hostfactor._simulation import compute_recovery, make_factor_data


def main():
    warnings.simplefilter("ignore")
    X, scores, loadings = make_factor_data(280, 5569, 20)
    y = scores[:, 0] - scores[:, 1] + np.random.default_rng(1).logistic(size=len(X)) > 0
    FactorClassifier(inference="gibbs", n_burnin=0, n_draws=8, n_jobs=1).fit(X[:, :300], y)  # Compile the kernels.
    for estimator_type in (FactorModel, FactorClassifier):
        start_time = time.process_time()
        model = estimator_type(inference="gibbs", n_burnin=2000, n_draws=1000, n_chains=1, max_factors=50).fit(X, y)
        seconds = time.process_time() - start_time
        recovery = compute_recovery(loadings, model.components_, model.support_)
        print(f"{estimator_type.__name__}: {seconds:.1f} s, {recovery}", flush=True)


if __name__ == "__main__":
    main()

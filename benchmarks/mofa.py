"""An adapter that runs mofapy2 with its fastest settings."""

import contextlib
import io
import time

import numpy as np


def fit_mofa(X, max_factors, drop=0.001):
    """Fit one view. Return the CPU seconds, the K x P loadings, and the support under MOFA's spike-and-slab prior."""
    seconds, model = run_mofa([X], max_factors, ["gaussian"], drop)
    expectations = model.nodes["W"].getExpectations()[0]
    return seconds, expectations["E"].T, expectations["EB"].T > 0.5


def run_mofa(views, n_factors, likelihoods, drop=None):
    """Fit views of the same samples, with NaN for missing values. Return the CPU seconds and MOFA's model.

    Factors that explain less than `drop` of the variance are removed during training.
    """
    from mofapy2.run.entry_point import entry_point

    with contextlib.redirect_stdout(io.StringIO()):
        mofa = entry_point()
        mofa.set_data_options(use_float32=True)
        mofa.set_data_matrix([[np.array(view)] for view in views], likelihoods=likelihoods)
        mofa.set_model_options(factors=n_factors, spikeslab_weights=True, ard_weights=True)
        mofa.set_train_options(convergence_mode="fast", dropR2=drop, seed=0, quiet=True)
        start = time.process_time()
        mofa.build()
        mofa.run()
        return time.process_time() - start, mofa.model

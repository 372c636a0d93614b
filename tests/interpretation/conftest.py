"""Synthetic blood cohorts, drawn from some of the bundled atlas's networks."""

import numpy as np
import pandas as pd
import pytest

from hostfactor._model.blood_atlas import load_bundled_atlas


@pytest.fixture(scope="session")
def simulate_blood():
    """Return a function of the networks' names, which gives log values and the true scores."""
    blood_atlas = load_bundled_atlas()
    atlas = blood_atlas.atlas
    names = [label.name for label in atlas.labels]

    def simulate(network_names, *, seed, n_samples=60, n_genes=1500):
        rng = np.random.default_rng(seed)
        loadings = atlas.loadings[[names.index(name) for name in network_names]]
        # Every cohort has most of the networks' leading genes, and otherwise genes of its own.
        priority = np.abs(loadings).max(axis=0) + rng.uniform(0, 0.2, len(atlas.genes))
        genes = np.sort(np.argsort(-priority)[:n_genes])
        scores = rng.normal(size=(n_samples, len(network_names)))
        values = scores @ loadings[:, genes] + rng.normal(0, 0.4, (n_samples, n_genes))
        logs = pd.DataFrame(values + 4 + 8 * atlas.gene_statistics.level[genes], columns=np.array(atlas.genes)[genes])
        logs.index = [f"s{row}" for row in range(n_samples)]
        return logs, pd.DataFrame(scores, logs.index, network_names)

    return simulate

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier
from hostfactor.bundled import GENE_IDS_DIRECTORY

N_GENES = 300
N_FACTORS = 4


class CohortSimulator:
    """A population in which a disease shifts the first of four networks, and the platforms that measure it."""

    def __init__(self):
        gene_ids = pd.read_csv(GENE_IDS_DIRECTORY / "human_ids.tsv.gz", sep="\t", dtype=str).dropna(subset="ensembl")
        gene_ids = gene_ids[~gene_ids["ensembl"].str.contains("|", regex=False)]
        gene_ids = gene_ids.drop_duplicates("ensembl", keep=False).drop_duplicates("symbol", keep=False)
        self.gene_ids = gene_ids.sample(N_GENES, random_state=0).reset_index(drop=True)
        rng = np.random.default_rng(0)
        # Each network is a block of a sixth of the genes.
        self.loadings = np.repeat(np.eye(N_FACTORS, 6), N_GENES // 6, axis=1) * rng.uniform(0.3, 0.6, N_GENES)
        self.loadings *= rng.choice([-1, 1], N_GENES)
        self.gene_means = rng.uniform(5, 12, N_GENES)

    def draw_cohort(self, n_samples, seed, prevalence=0.5, platform=0, offset_sd=1.0):
        """Draw log values and labels. Each platform but 0 has its own offset and gain for every gene."""
        rng = np.random.default_rng(seed)
        is_sick = rng.permutation(n_samples) < prevalence * n_samples
        scores = rng.standard_normal((n_samples, N_FACTORS)) + np.outer(is_sick, [3, 0, 0, 0])
        deviations = scores @ self.loadings + rng.normal(0, 0.3, (n_samples, N_GENES))
        offsets = 0
        gains = 1
        if platform:
            platform_rng = np.random.default_rng(1000 + platform)
            offsets = platform_rng.normal(0, offset_sd, N_GENES)
            gains = platform_rng.uniform(0.7, 1.4, N_GENES)
        sample_ids = [f"p{seed}_{row}" for row in range(n_samples)]
        X = pd.DataFrame(self.gene_means + offsets + gains * deviations, sample_ids, self.gene_ids["symbol"].tolist())
        return X, pd.Series(np.where(is_sick, "sick", "healthy"), X.index, name="status")

    def draw_noisy_cohort(self, n_samples, seed, **options):
        """Draw a cohort whose classes overlap, because the disease's network has additional variance."""
        X, y = self.draw_cohort(n_samples, seed, **options)
        return X + np.outer(np.random.default_rng(seed).normal(0, 2, n_samples), self.loadings[0]), y

    @staticmethod
    def draw_counts(X, seed=0):
        """Draw Poisson counts from log values, with a random sequencing depth per sample."""
        rng = np.random.default_rng(seed)
        return pd.DataFrame(rng.poisson(2**X * rng.uniform(0.5, 4, (len(X), 1))), X.index, X.columns)


@pytest.fixture(scope="session")
def simulator():
    return CohortSimulator()


@pytest.fixture(scope="session")
def model(simulator):
    X, y = simulator.draw_cohort(120, 1)
    return FactorClassifier().fit(X, y)


@pytest.fixture(scope="session")
def panel(simulator):
    X, y = simulator.draw_cohort(120, 1)
    return FactorClassifier(panel_size=10).fit(X, y)


@pytest.fixture(params=["model", "panel"])
def model_or_panel(request):
    return request.getfixturevalue(request.param)

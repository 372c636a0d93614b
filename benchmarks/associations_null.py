"""The fraction of fits to random labels in which any network or gene passes the association test.

python -m benchmarks.associations_null SETS_DIRECTORY [--runs 20] [--seed 0] [--designs NAME ...]

Each run draws new labels and a new subset of a real cohort's genes, and fits the factors jointly with those labels.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from benchmarks.datasets import read_views
from hostfactor import FactorClassifier, FactorOrdinal, FactorRegressor, FactorSurvival, compute_associations

# Genes are drawn from this many of the best expressed.
N_CANDIDATE_GENES = 6000
MAX_Q_VALUE = 0.05


def flip_coins(metadata, subjects, rng):
    return rng.choice(["A", "B"], subjects.max() + 1)[subjects]


def draw_normal_values(metadata, subjects, rng):
    return rng.standard_normal(subjects.max() + 1)[subjects]


def draw_grades(metadata, subjects, rng):
    return rng.integers(1, 5, subjects.max() + 1)[subjects]


def draw_survival_times(metadata, subjects, rng):
    event_times, censoring_times = rng.exponential(size=(2, subjects.max() + 1))[:, subjects]
    return {"time": np.minimum(event_times, censoring_times), "event": event_times < censoring_times}


def permute_labels(metadata, subjects, rng):
    """Permute the labels among the subjects, which keeps the classes as unbalanced as they are."""
    return rng.permutation(metadata["label"].groupby(subjects).first().to_numpy())[subjects]


def permute_labels_within_subjects(metadata, subjects, rng):
    return metadata["label"].groupby(subjects).transform(rng.permutation).to_numpy()


def permute_labels_within_cohorts(metadata, subjects, rng):
    return metadata["label"].groupby(metadata["cohort"]).transform(rng.permutation).to_numpy()


class Design(NamedTuple):
    """A cohort, the way in which its labels are drawn, and the arguments of the fit and the test."""

    cohort: str
    draw_labels: Callable
    estimator: type = FactorClassifier
    n_genes: int = 1000
    time: str | None = None
    covariate: str | None = None
    settings: tuple = ()


GIBBS_SETTINGS = (("inference", "gibbs"), ("n_chains", 1), ("n_burnin", 40), ("n_draws", 40))
DESIGNS = {
    "15 visits": Design("flu_gse30550", flip_coins, n_genes=600),
    "15 visits, by time": Design("flu_gse30550", flip_coins, n_genes=600, time="hours"),
    "15 visits, survival": Design("flu_gse30550", draw_survival_times, FactorSurvival, n_genes=400),
    "3 visits, by time": Design("fluvaccine_gse29619", flip_coins, n_genes=600, time="day"),
    "3 visits, permuted within subjects": Design("fluvaccine_gse29619", permute_labels_within_subjects, n_genes=600),
    "pairs, permuted within subjects": Design("tb_gse89403", permute_labels_within_subjects, n_genes=600),
    "unequal repeats, continuous": Design("tb_tornheim", draw_normal_values, FactorRegressor, covariate="sex"),
    "two classes": Design("covid_gse172114", flip_coins, n_genes=2000),
    "8 against 29": Design("rsv_gse155925", permute_labels, n_genes=2000),
    "three classes": Design("tb_gse19439", permute_labels, n_genes=2000),
    "ordinal": Design("tb_gse56153", draw_grades, FactorOrdinal, n_genes=2000),
    "survival": Design("lung_beer_3y", draw_survival_times, FactorSurvival),
    "60 genes, continuous": Design("tb_gse37250", draw_normal_values, FactorRegressor, n_genes=60),
    "four cohorts": Design("tb_rnaseq_4cohorts", permute_labels_within_cohorts, n_genes=600),
    "Gibbs, continuous": Design("tb_gse41055", draw_normal_values, FactorRegressor, 300, settings=GIBBS_SETTINGS),
}


def run_design(directory, design, n_runs, rng):
    """Return, per run, whether a network passes, whether one would by its own p-value, and whether a gene passes."""
    views, metadata = read_views(directory / design.cohort)
    candidates = views["expression"].loc[metadata.index]
    candidates = candidates.iloc[:, np.argsort(-candidates.median().to_numpy())[:N_CANDIDATE_GENES]]
    subjects = pd.factorize(metadata.get("subject", metadata.index))[0]
    roles = {"groups": subjects, "covariates": design.covariate and metadata[[design.covariate]]}
    if design.draw_labels is permute_labels_within_cohorts:
        roles["cohorts"] = metadata["cohort"]
    time = design.time and metadata[design.time]
    for _ in range(n_runs):
        X = candidates.sample(design.n_genes, axis=1, random_state=rng)
        y = design.draw_labels(metadata, subjects, rng)
        # The direct gene effects are fitted after the factors, and take most of the time.
        model = design.estimator(direct_genes=False, **dict(design.settings)).fit(X, y, **roles)
        networks = compute_associations(model, X, y, time=time, **roles)
        genes = compute_associations(model, X, y, time=time, features="genes", **roles)
        yield {
            "networks": (networks["q"] <= MAX_Q_VALUE).any(),
            "without the genes' bound": (false_discovery_control(networks["p"].dropna()) <= MAX_Q_VALUE).any(),
            "genes": (genes["q"] <= MAX_Q_VALUE).any(),
            "p ≤ 0.05": (networks["p"] <= 0.05).mean(),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS)
    options = parser.parse_args()
    results = []
    for name in options.designs:
        rng = np.random.default_rng([options.seed, list(DESIGNS).index(name)])
        results.append(pd.DataFrame(run_design(options.directory, DESIGNS[name], options.runs, rng)))
        print(f"{name}: {results[-1].mean().round(3).to_dict()}", flush=True)
    runs = pd.concat(results)
    print(f"All {len(runs)} runs: {runs.mean().round(3).to_dict()}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

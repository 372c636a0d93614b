"""What an atlas and prior sets add to the networks. Each atlas is rebuilt without the cohorts that it is tested on.

python -m benchmarks.atlas DATA_DIRECTORY [--parts identity prediction modules replicability null speed sets]
"""

import argparse
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from threadpoolctl import threadpool_limits

from atlas.build import build_blood_atlas
from benchmarks.networks import correlate_factors, load_cohort, load_reference_sets, score_fast_ica, score_networks
from benchmarks.timing import measure_cpu_seconds
from hostfactor import FactorModel
from hostfactor._model.posterior import MIN_REPLICABILITY, FactorScorer
from hostfactor._simulation import make_factor_data

# One atlas is built without each group. The first group guided the design. The second showed one fault in how the
# atlas merges the plasma cells' networks, and guided nothing else.
COHORT_GROUPS = (
    ("covid_gse152641", "tb_gse37250", "staph_gse30119", "lupus_gse65391", "sepsis_gse69528"),
    ("covid_gse172114", "tb_gse34608", "tb_gse19439", "sepsis_gse13904", "rsv_gse17156", "ari_gse161731"),
)
OTHER_COHORTS = ["p53_subramanian", "ovarian_partheen", "surv_ovarian_karlan", "asthma_pandey", "ecoli_precise"]

# Textbook markers of five modules, by the id of the network that they should be assigned to.
MODULE_MARKERS = {
    "blood_018": ("interferon", "IFIT1 IFI44L IFI44 RSAD2 ISG15 MX1 OAS3 HERC5"),
    "blood_009": ("platelets", "PPBP PF4 ITGA2B GP9 TUBB1 GNG11 SPARC CLU"),
    "blood_017": ("granules", "DEFA4 ELANE MPO CEACAM8 LTF BPI CTSG AZU1"),
    "blood_010": ("red cells", "ALAS2 SLC4A1 EPB42 CA1 AHSP SELENBP1 HBD GYPB"),
    "blood_008": ("plasma cells", "JCHAIN IGJ MZB1 TNFRSF17 TXNDC5 DERL3 POU2AF1 ITM2C"),
}
# A module is identified only if its factor's scores have this correlation with the mean of its markers.
MIN_MARKER_CORRELATION = 0.7
N_IDENTITY_SAMPLES = 30
N_TRAINING_SAMPLES = 24
SUBSAMPLE_SEEDS = (1, 2, 3)
MIN_REGULON_SIZE = 6
N_RANDOM_SETS = 1000


@cache
def load_expression(data_directory, name):
    X, _ = load_cohort(data_directory, name)
    return X.loc[:, ~X.columns.duplicated()]


@cache
def build_atlas(data_directory, group):
    return build_blood_atlas(data_directory / "sets", excluded=group).atlas


def iterate_blood_cohorts(data_directory):
    """Yield each cohort's name and expression, and an atlas that has not seen it."""
    for group in COHORT_GROUPS:
        for name in group:
            yield name, load_expression(data_directory, name), build_atlas(data_directory, group)


def add_mean_row(table):
    return pd.concat([table, table.agg(["mean"])])


def standardize_samples(model, X):
    return np.nan_to_num(model.model_.views[0].transform(X.to_numpy(float)))


def identify_modules(model, X):
    """Check per module that the factor on which its markers load most has its id, and scores that follow them."""
    values = standardize_samples(model, X)
    scores = model.transform(X)
    results = {}
    for atlas_id, (module, markers) in MODULE_MARKERS.items():
        is_marker = np.isin(model.model_.modeled_genes, markers.split())
        factor = model.model_.factors.loadings[:, is_marker].sum(axis=1).argmax()
        correlation = np.corrcoef(scores[:, factor], values[:, is_marker].sum(axis=1))[0, 1]
        results[module] = model.atlas_ids_[factor] == atlas_id and correlation >= MIN_MARKER_CORRELATION
    return results


def measure_identity(data_directory):
    rows = {}
    for name, X, atlas in iterate_blood_cohorts(data_directory):
        subsamples = [X.sample(N_IDENTITY_SAMPLES, random_state=seed) for seed in SUBSAMPLE_SEEDS]
        results = [identify_modules(FactorModel(atlas=atlas).fit(subsample), subsample) for subsample in subsamples]
        rows[name] = pd.DataFrame(results).mean()
    return add_mean_row(pd.DataFrame(rows).T)


def predict_half_of_genes(model, X_test):
    """Compute the R² of every other modeled gene, from the scores that the remaining genes give."""
    values = standardize_samples(model, X_test)
    factors = model.model_.factors
    is_given = np.arange(values.shape[1]) % 2 == 0
    scores = values @ FactorScorer.from_posterior(factors).compute_weights(is_given).T
    residuals = values - scores @ factors.loadings
    return 1 - np.sum(residuals[:, ~is_given] ** 2) / np.sum(values[:, ~is_given] ** 2)


def measure_prediction(data_directory):
    rows = {}
    for name, X, atlas in iterate_blood_cohorts(data_directory):
        X_train = X.sample(N_TRAINING_SAMPLES, random_state=SUBSAMPLE_SEEDS[0])
        X_test = X.drop(X_train.index)
        rows[name] = {
            "R² without": predict_half_of_genes(FactorModel(atlas=None).fit(X_train), X_test),
            "R² with": predict_half_of_genes(FactorModel(atlas=atlas).fit(X_train), X_test),
        }
    return add_mean_row(pd.DataFrame(rows).T)


def measure_modules(data_directory):
    """Compare with FastICA at the numbers of factors of both fits, as far as the samples allow."""
    rows = {}
    for name, X, atlas in iterate_blood_cohorts(data_directory):
        models = {"without": FactorModel(atlas=None).fit(X), "with": FactorModel(atlas=atlas).fit(X)}
        genes = models["with"].model_.modeled_genes
        sets = load_reference_sets(data_directory / "genesets" / "btm_li.gmt", genes)
        row = {"samples": len(X)}
        for label, model in models.items():
            factors = model.model_.factors
            row[f"factors {label}"] = model.n_factors_
            row[f"F1 {label}"] = score_networks(sets, factors.loadings, factors.support)["F1"]
            n_components = min(model.n_factors_, len(X) - 2)
            row[f"FastICA {label}"] = score_fast_ica(model.model_.views[0], X, sets, n_components)["F1"]
        rows[name] = row
    return add_mean_row(pd.DataFrame(rows).T)


def measure_replicability(data_directory):
    """Check that a guided factor's replicability predicts its recurrence in other subjects, fitted without an atlas."""
    rows = []
    for name, X, atlas in iterate_blood_cohorts(data_directory):
        _, groups = load_cohort(data_directory, name)
        in_first_half = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % 2 == 0
        model = FactorModel(atlas=atlas).fit(X[in_first_half], groups=groups[in_first_half])
        agreement = correlate_factors(model, FactorModel(atlas=None).fit(X[~in_first_half])).max(axis=1)
        columns = {"guided": model.model_.factors.is_guided, "replicability": model.replicability_}
        rows.append(pd.DataFrame(columns | {"agreement": agreement}))
    summaries = {}
    for is_guided, table in pd.concat(rows).dropna().groupby("guided"):
        is_replicable = table["replicability"] >= MIN_REPLICABILITY
        summaries["guided" if is_guided else "new"] = {
            "factors": len(table),
            "replicable": is_replicable.sum(),
            "rank correlation": spearmanr(table["replicability"], table["agreement"])[0],
            "replicable, recur at 0.5": np.mean(table["agreement"][is_replicable] >= 0.5),
            "others, recur at 0.5": np.mean(table["agreement"][~is_replicable] >= 0.5),
        }
    return pd.DataFrame(summaries).T


def measure_null(data_directory):
    """Count the factors in shuffled blood, and check that the default atlas leaves the fits of other tissues alone."""
    rng = np.random.default_rng(0)
    rows = {}
    for name, X, atlas in iterate_blood_cohorts(data_directory):
        shuffled = pd.DataFrame(rng.permuted(X.to_numpy(), axis=0), columns=X.columns)
        renamed = X.set_axis(rng.permutation(X.columns), axis=1)
        rows[name] = {
            "factors, shuffled values": FactorModel(atlas=atlas).fit(shuffled).n_factors_,
            "ids, shuffled names": sum(map(bool, FactorModel(atlas=atlas).fit(renamed).atlas_ids_)),
        }
    for name in OTHER_COHORTS:
        rows[name] = {
            "ids, default": sum(map(bool, FactorModel().fit(load_expression(data_directory, name)).atlas_ids_))
        }
    return pd.DataFrame(rows).T


def measure_speed(data_directory):
    rows = {}
    for name, X, atlas in iterate_blood_cohorts(data_directory):
        rows[name] = {
            f"seconds {label}": measure_cpu_seconds(lambda X=X, prior=prior: FactorModel(atlas=prior).fit(X), repeats=1)
            for label, prior in (("without", None), ("with", atlas))
        }
    return add_mean_row(pd.DataFrame(rows).T)


def score_hidden_halves(model, genes, halves):
    """Score each hidden half in the factor that its given half loads on most, among the genes that were not given."""
    squares = model.components_**2
    rows = []
    for given_genes, hidden_genes in halves.values():
        is_given = genes.isin(given_genes)
        factor = np.argmax(squares[:, is_given].sum(axis=1) / squares.sum(axis=1), keepdims=True)
        selection = np.ix_(factor, ~is_given)
        is_hidden = genes[~is_given].isin(hidden_genes)[None]
        rows.append(score_networks(is_hidden, model.components_[selection], model.support_[selection]))
    return pd.DataFrame(rows).agg({"recovered": "sum", "F1": "mean", "precision": "mean"})


def measure_prior_sets(data_directory):
    X_all = load_expression(data_directory, "ecoli_precise")
    genes = X_all.columns
    rng = np.random.default_rng(SUBSAMPLE_SEEDS[0])
    regulons = load_reference_sets(data_directory / "sets" / "ecoli_precise" / "regulons.gmt", genes)
    halves = {
        f"regulon {index}": np.array_split(rng.permutation(genes[members]), 2)
        for index, members in enumerate(regulons)
        if members.sum() >= MIN_REGULON_SIZE
    }
    given_sets = {name: list(given) for name, (given, _) in halves.items()}
    sizes = rng.choice([len(given) for given in given_sets.values()], N_RANDOM_SETS)
    random_sets = {f"random {index}": list(rng.choice(genes, size, replace=False)) for index, size in enumerate(sizes)}
    rows = {}
    for X in (X_all.sample(30, random_state=1), X_all.sample(80, random_state=1), X_all):
        for label, prior_sets in (("no sets", None), ("half regulons", given_sets), ("random sets", random_sets)):
            model = FactorModel(prior_sets=prior_sets).fit(X)
            counts = {"factors": model.n_factors_, "guided": model.model_.factors.is_guided.sum()}
            rows[len(X), label] = counts | score_hidden_halves(model, genes, halves).to_dict()
    return pd.DataFrame(rows).T


PARTS = {
    "identity": measure_identity,
    "prediction": measure_prediction,
    "modules": measure_modules,
    "replicability": measure_replicability,
    "null": measure_null,
    "speed": measure_speed,
    "sets": measure_prior_sets,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    FactorModel().fit(make_factor_data(40, 100, 2, density=0.3).X)  # Load the kernels before timing.
    with threadpool_limits(1):
        for part in arguments.parts:
            table = PARTS[part](arguments.directory)
            print(f"\n{part}\n{table.astype(float).round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()

"""Agreement of the networks with known regulons and blood modules, compared with FastICA, and their replicability.

python -m benchmarks.networks DATA_DIRECTORY [--parts regulons orders subsamples blood halves planted]
The fits use no atlas, as FastICA has none.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.stats import median_abs_deviation, rankdata, spearmanr
from sklearn.decomposition import FastICA
from threadpoolctl import threadpool_limits

from benchmarks.timing import time_call
from hostfactor import FactorModel
from hostfactor._io.gene_sets import read_gene_sets
from hostfactor._model.posterior import MIN_REPLICABILITY
from hostfactor._simulation import (
    OUTLIER_PERTURBATIONS,
    compute_recovery,
    make_factor_data,
    make_factor_data_with_background,
)

# The first eleven cohorts guided the design, and the last six did not.
BLOOD_COHORTS = [
    *("flu_gse30550", "tb_gse94438", "tb_rnaseq_4cohorts", "covid_gse152641", "sepsis_gse13904"),
    *("covid_gse172114", "tb_gse37250", "tb_tornheim", "staph_gse30119", "rsv_gse17156", "tb_gse34608"),
    *("tb_gse19439", "tb_gse42825", "tb_gse56153", "tb_gse41055", "rsv_gse155925", "tb_hiv"),
]
SPLIT_HALF_COHORTS = [
    *("tb_gse94438", "flu_gse30550", "ecoli_precise", "tb_rnaseq_4cohorts", "asthma_pandey", "prostate_singh"),
]
# The design was chosen on the splits of seeds 0, 1 and 2.
SPLIT_SEEDS = (10, 11, 12)
# The design was chosen on the subsamples of seeds 1 to 10.
SUBSAMPLE_SEEDS = range(20, 30)
SUBSAMPLE_FRACTION = 0.93
MIN_SET_SIZE = 5
MAX_SET_SIZE = 300
# A gene is a member of an independent component if it lies this many robust standard deviations from the median.
ICA_MEMBER_THRESHOLD = 5


def load_cohort(data_directory, name):
    """Return the expression with samples in rows, and an integer code per subject or condition."""
    directory = data_directory / "sets" / name
    expression = pd.read_csv(directory / "expression.tsv.gz", sep="\t", index_col=0)
    metadata = pd.read_csv(directory / "samples.tsv", sep="\t", index_col=0).loc[expression.columns]
    groups = next((metadata[column] for column in ("subject", "condition") if column in metadata), metadata.index)
    return expression.T.astype(np.float32), pd.factorize(groups)[0]


def load_reference_sets(path, genes):
    """Return a boolean matrix of gene sets by `genes`, for the sets within the size limits."""
    sets = np.array([pd.Index(genes).isin(members) for members in read_gene_sets([path])[0].members])
    sizes = sets.sum(axis=1)
    return sets[(sizes >= MIN_SET_SIZE) & (sizes <= MAX_SET_SIZE)]


def score_networks(sets, loadings, members):
    """Score each gene set by its best match among the factors' positive members, negative members, and all members."""
    gene_lists = np.vstack([members, members & (loadings > 0), members & (loadings < 0)]).astype(np.float32)
    f1 = (2 * sets @ gene_lists.T / (sets.sum(axis=1)[:, None] + gene_lists.sum(axis=1))).max(axis=1)
    ranks = rankdata(np.vstack([loadings, -loadings, -np.abs(loadings)]), "ordinal", axis=1)
    average_precisions = []
    for in_set in sets:
        precisions = np.arange(1, in_set.sum() + 1) / np.sort(ranks[:, in_set])
        average_precisions.append(precisions.mean(axis=1).max())
    return {"recovered": np.sum(f1 >= 0.5), "F1": f1.mean(), "precision": np.mean(average_precisions)}


def correlate_factors(first, second):
    """Return the absolute correlations between the loadings of two fits, over the genes that both model."""
    is_shared = first.components_.any(axis=0) & second.components_.any(axis=0)
    correlation = np.corrcoef(first.components_[:, is_shared], second.components_[:, is_shared])
    return np.abs(correlation[: first.n_factors_, first.n_factors_ :])


def select_best_results(results):
    """Return the shortest time, and the highest value of every other metric, among a peer's runs."""
    table = pd.DataFrame(results)
    best = table.max()
    best["seconds"] = table["seconds"].min()
    return best


def score_fast_ica(transform, X, sets, n_components):
    """Run FastICA on the modeled genes, both centered and standardized, and keep the better value of each metric."""
    standardized = np.nan_to_num(transform.transform(X.to_numpy(float)))
    results = []
    for values in (standardized, standardized * transform.sd):
        ica = FastICA(n_components, whiten_solver="eigh", random_state=0, max_iter=500)
        sources, seconds = time_call(ica.fit_transform, values.T.astype(np.float32))
        sources = (sources - np.median(sources, axis=0)).T
        robust_sds = median_abs_deviation(sources, axis=1, scale="normal")
        members = np.abs(sources) > ICA_MEMBER_THRESHOLD * robust_sds[:, None]
        results.append(score_networks(sets, sources, members) | {"seconds": seconds})
    return select_best_results(results)


def find_reproduced_factors(model, X):
    """Return whether each factor of `model` recurs in a fit of `X` with another seed."""
    return correlate_factors(model, FactorModel(atlas=None, random_state=1).fit(X)).max(axis=1) >= 0.9


def compare_with_ica(data_directory, name, sets_path):
    """Score one cohort's networks, and those of FastICA with the same number of components."""
    X, _ = load_cohort(data_directory, name)
    model, seconds = time_call(FactorModel(atlas=None).fit, X)
    genes = model.model_.modeled_genes
    sets = load_reference_sets(sets_path, genes)
    columns = X.columns.get_indexer_for(genes)
    row = score_networks(sets, model.components_[:, columns], model.support_[:, columns]) | {"seconds": seconds}
    row |= score_fast_ica(model.model_.views[0], X, sets, model.n_factors_).add_prefix("ICA ").to_dict()
    recurs_when_reversed = find_reproduced_factors(model, X[::-1])
    network_sizes = model.support_.sum(axis=1)[~model.model_.factors.is_broad]
    return row | {
        "factors": model.n_factors_,
        "median size": np.median(network_sizes),
        "other seed": find_reproduced_factors(model, X).mean(),
        "other order": recurs_when_reversed.mean(),
        "if replicating": recurs_when_reversed[model.replicability_ >= MIN_REPLICABILITY].mean(),
    }


def measure_regulons(data_directory):
    name = "ecoli_precise"
    row = compare_with_ica(data_directory, name, data_directory / "sets" / name / "regulons.gmt")
    return pd.DataFrame([row], [name])


def score_regulons(data_directory, X):
    model = FactorModel(atlas=None).fit(X)
    genes = model.model_.modeled_genes
    sets = load_reference_sets(data_directory / "sets" / "ecoli_precise" / "regulons.gmt", genes)
    columns = X.columns.get_indexer_for(genes)
    return score_networks(sets, model.components_[:, columns], model.support_[:, columns])


def measure_regulons_by_sample_order(data_directory):
    """Score the regulons with the samples shuffled, which changes only the rounding."""
    X, _ = load_cohort(data_directory, "ecoli_precise")
    rows = [score_regulons(data_directory, X.sample(frac=1, random_state=seed)) for seed in SUBSAMPLE_SEEDS]
    return pd.DataFrame(rows).agg(["mean", "std", "min", "max"])


def measure_regulons_in_subsamples(data_directory):
    """Score the regulons without a few samples, because one fit's count of regulons varies by several."""
    X, _ = load_cohort(data_directory, "ecoli_precise")
    masks = [np.random.default_rng(seed).random(len(X)) < SUBSAMPLE_FRACTION for seed in SUBSAMPLE_SEEDS]
    rows = [score_regulons(data_directory, X[mask]) for mask in masks]
    return pd.DataFrame(rows).agg(["mean", "std", "min", "max"])


def measure_blood_modules(data_directory):
    sets_path = data_directory / "genesets" / "btm_li.gmt"
    table = pd.DataFrame([compare_with_ica(data_directory, name, sets_path) for name in BLOOD_COHORTS], BLOOD_COHORTS)
    return pd.concat([table, table.agg(["mean"])])


def compare_halves(X, groups, seed):
    """Fit two halves of the subjects, and yield for each how well its replicability predicts the other half."""
    in_first_half = np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % 2 == 0
    first = FactorModel(atlas=None).fit(X[in_first_half], groups=groups[in_first_half])
    second = FactorModel(atlas=None).fit(X[~in_first_half], groups=groups[~in_first_half])
    correlation = correlate_factors(first, second)
    n_matched = np.sum(correlation[linear_sum_assignment(-correlation)] >= 0.7)
    for model, agreement in ((first, correlation.max(axis=1)), (second, correlation.max(axis=0))):
        is_replicable = model.replicability_ >= MIN_REPLICABILITY
        yield {
            "agree at 0.7": n_matched,
            "rank correlation": spearmanr(model.replicability_, agreement)[0],
            "replicable, recur at 0.5": np.mean(agreement[is_replicable] >= 0.5),
            "others, recur at 0.5": np.mean(agreement[~is_replicable] >= 0.5),
        }


def measure_split_halves(data_directory):
    rows = {}
    for name in SPLIT_HALF_COHORTS:
        X, groups = load_cohort(data_directory, name)
        rows[name] = pd.DataFrame([row for seed in SPLIT_SEEDS for row in compare_halves(X, groups, seed)]).mean()
    table = pd.DataFrame(rows).T
    return pd.concat([table, table.agg(["mean"])])


def score_recovery(X, true_loadings):
    model = FactorModel(scale="log").fit(X)
    correlation = np.corrcoef(model.components_, true_loadings)[: model.n_factors_, model.n_factors_ :]
    matched_loadings = true_loadings[np.abs(correlation).argmax(axis=1)]
    recovery = compute_recovery(true_loadings, model.components_, model.support_)
    return recovery._asdict() | {"false members": np.mean(matched_loadings[model.support_] == 0)}


def measure_synthetic_recovery(data_directory):
    shape = {"n_samples": 280, "n_genes": 5569, "n_factors": 20}
    rows = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        plain = make_factor_data(**shape, seed=seed)
        with_background = make_factor_data_with_background(
            **shape, background_sd=0.05, density=0.02, size=(0.8, 1.2), correlation=0.3, seed=seed
        )
        gene_scales = rng.lognormal(0, 0.4, shape["n_genes"])
        designs = {
            "plain": plain,
            "correlated": make_factor_data(**shape, correlation=0.6, seed=seed),
            "dense background": with_background,
            "background and uneven genes": with_background._replace(X=with_background.X * gene_scales),
        }
        for name, data in designs.items():
            rows.append({"design": name} | score_recovery(data.X, data.loadings))
        for name, make_perturbation in OUTLIER_PERTURBATIONS.items():
            X = plain.X.copy()
            X[:2] += make_perturbation(X, rng)
            rows.append({"design": f"two outliers, {name}"} | score_recovery(X, plain.loadings))
        for size in ((280, 5569), (100, 1000), (40, 5000), (1000, 500)):
            rows.append({"design": "noise", "n_factors": FactorModel(atlas=None).fit(rng.normal(size=size)).n_factors_})
    return pd.DataFrame(rows).groupby("design", sort=False).agg(["min", "max"])


PARTS = {
    "regulons": measure_regulons,
    "orders": measure_regulons_by_sample_order,
    "subsamples": measure_regulons_in_subsamples,
    "blood": measure_blood_modules,
    "halves": measure_split_halves,
    "planted": measure_synthetic_recovery,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    FactorModel(atlas=None).fit(make_factor_data(40, 100, 2, density=0.3).X)  # Load the kernels before timing.
    with threadpool_limits(1):
        for part in arguments.parts:
            table = PARTS[part](arguments.directory)
            print(f"\n{part}\n{table.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()

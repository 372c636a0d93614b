"""The time of a fit of real blood cohorts, compared with mofapy2 and FastICA on the same genes and number of factors.

python -m benchmarks.peers_speed DATA_DIRECTORY [--sets NAME ...] [--no-mofa]
The fits use no atlas, as the peers have none.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.mofa import fit_mofa
from benchmarks.networks import load_cohort, load_reference_sets, score_fast_ica, score_networks, select_best_results
from benchmarks.timing import measure_cpu_seconds
from hostfactor import FactorModel
from hostfactor._data.dataset import Dataset
from hostfactor._data.view import View
from hostfactor._settings import Settings
from hostfactor.pipeline import fit_model

# The last three cohorts did not guide the design.
COHORTS = [
    *("tb_gse94438", "flu_gse30550", "tb_rnaseq_4cohorts", "covid_gse152641", "sepsis_gse13904"),
    *("tb_gse19439", "tb_gse42825", "rsv_gse155925"),
]


def score_mofa(standardized, sds, n_factors, sets):
    """Run mofapy2 on both centered and standardized genes, and keep the better value of each metric."""
    results = []
    for values in (standardized, standardized * sds):
        seconds, loadings, support = fit_mofa(values, n_factors, drop=None)
        results.append(score_networks(sets, loadings, support) | {"seconds": seconds})
    return select_best_results(results)


def compare_with_peers(data_directory, name, runs_mofa):
    X, _ = load_cohort(data_directory, name)
    model = FactorModel(atlas=None)
    fit_seconds = measure_cpu_seconds(lambda: model.fit(X), repeats=3)
    transform = model.model_.views[0]
    genes = model.model_.modeled_genes

    standardized = np.nan_to_num(transform.transform(X.to_numpy(float)))
    centered = Dataset([View((standardized * transform.sd).astype(np.float32))])
    network_seconds = measure_cpu_seconds(
        lambda: fit_model(centered, Settings(scale="log", atlas=None), measure_replicability=False), repeats=3
    )
    matrix = standardized.astype(np.float32)
    weights = np.ones((model.n_factors_, len(genes)), np.float32)
    product_pair_seconds = measure_cpu_seconds(lambda: (matrix @ weights.T).T @ matrix)

    sets = load_reference_sets(data_directory / "genesets" / "btm_li.gmt", genes)
    columns = X.columns.get_indexer_for(genes)
    metrics = score_networks(sets, model.components_[:, columns], model.support_[:, columns])
    mofa = dict.fromkeys(["seconds", "F1", "precision"], np.nan)
    if runs_mofa:
        mofa = score_mofa(standardized, transform.sd, model.n_factors_, sets)
    ica = score_fast_ica(transform, X, sets, model.n_factors_)
    row = {
        "samples": len(X),
        "factors": model.n_factors_,
        "sweeps": model.n_iter_,
        "seconds": fit_seconds,
        "pairs": fit_seconds / product_pair_seconds,
        "MOFA / ours": mofa["seconds"] / fit_seconds,
        "fit / ICA": fit_seconds / ica["seconds"],
        "networks / ICA": network_seconds / ica["seconds"],
    }
    for metric in ("F1", "precision"):
        row |= {metric: metrics[metric], f"MOFA {metric}": mofa[metric], f"ICA {metric}": ica[metric]}
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", default=COHORTS)
    parser.add_argument("--no-mofa", action="store_true", help="skip mofapy2, which takes minutes per large cohort")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = []
    with threadpool_limits(1):
        for name in arguments.sets:
            rows.append(compare_with_peers(arguments.directory, name, not arguments.no_mofa))
            print(name, pd.Series(rows[-1]).round(3).to_dict(), file=sys.stderr)
    table = pd.DataFrame(rows, arguments.sets)
    print(pd.concat([table, table.agg(["median", "mean"])]).round(3).to_string())


if __name__ == "__main__":
    main()

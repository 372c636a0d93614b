"""The IBP on real data: `python -m benchmarks.buffet_real regulons|tree|starts [SET]... [NAME=VALUE]...`."""

import sys
import time

import numpy as np

from benchmarks.buffet_planted import parse_arguments
from benchmarks.gibbs_real import COHORT_DIRECTORY
from benchmarks.networks import load_cohort, load_reference_sets, score_fast_ica, score_networks
from hostfactor import FactorModel
from hostfactor._diagnostics import Severity, get_messages
from hostfactor.interpretation import find_networks

MAX_PRINTED_CLADE_SIZE = 6


def fit_cohort(name, options):
    """Fit the IBP model, print a summary of the run, and return the expression and the model."""
    X, _ = load_cohort(COHORT_DIRECTORY.parent, name)
    start_time = time.process_time()
    model = FactorModel(**{"prior": "ibp", "n_jobs": 1} | options).fit(X)
    seconds = time.process_time() - start_time
    warning_messages = get_messages(model.model_.fit_record.diagnostics, Severity.WARNING)
    print(f"{model.n_factors_} factors in {seconds:.0f} s of CPU", *warning_messages)

    sizes = model.support_.sum(axis=1)
    print(f"{np.sum(sizes >= 3)} networks, of a median {np.median(sizes[sizes >= 3])} and at most {sizes.max()} genes")
    halves = np.array_split(model.model_.ibp.factor_counts, 2, axis=1)
    early_counts, late_counts = (half.mean(axis=1).round(1).tolist() for half in halves)
    print(f"networks per draw in each chain: {early_counts}, and later {late_counts}")
    print("posterior of their number:", model.n_factors_posterior_.round(2).to_dict())
    traces = model.model_.traces
    print("factors per draw in each chain:", traces.values[:, :, traces.names.index("number of factors")].mean(axis=1))
    correlations = np.abs(model.factor_correlation_[np.triu_indices(model.n_factors_, 1)])
    print(f"median absolute correlation {np.median(correlations):.3f}")
    print(model.diagnostics_.round(3).to_string(), f"\nafter {model.model_.traces.n_draws} draws", flush=True)
    return X, model


def print_regulon_scores(X, model, *, include_ica=False):
    """Score the networks against the known regulons. FastICA gets the model's number of factors."""
    genes = model.model_.modeled_genes
    regulons = load_reference_sets(COHORT_DIRECTORY / "ecoli_precise" / "regulons.gmt", genes)
    columns = X.columns.get_indexer_for(genes)
    print("regulons", score_networks(regulons, model.components_[:, columns], model.support_[:, columns]), flush=True)
    if include_ica:
        print("FastICA", score_fast_ica(model.model_.views[0], X, regulons, model.n_factors_).round(3).to_dict())


def compare_regulons(names, options):
    X, model = fit_cohort("ecoli_precise", options)
    print_regulon_scores(X, model, include_ica=True)


def print_clades(names, options):
    _, model = fit_cohort(names[0] if names else "flu_gse30550", {"tree": True} | options)
    summary = find_networks(model).summary
    for clade in model.model_.ibp.tree.list_clades():
        if len(clade.factors) <= MAX_PRINTED_CLADE_SIZE:
            print(f"support {clade.support:.2f}, correlation {1 - clade.height:.2f}")
            for network in summary.iloc[clade.factors].itertuples():
                print(f"    {network.name} ({network.n_up + network.n_down} genes: {network.top_genes})")


def compare_starts(names, options):
    for name in names or ("flu_gse30550", "ecoli_precise"):
        for n_initial_factors in (1, 30):
            print(name, "from", n_initial_factors)
            X, model = fit_cohort(name, {"n_initial_factors": n_initial_factors} | options)
            if name == "ecoli_precise":
                print_regulon_scores(X, model)


def main():
    (task, *names), options = parse_arguments(sys.argv[1:])
    tasks = {"regulons": compare_regulons, "tree": print_clades, "starts": compare_starts}
    tasks[task](names, options)


if __name__ == "__main__":
    main()

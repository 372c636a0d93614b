"""Mixing and accuracy on real cohorts: `python -m benchmarks.gibbs_real rhat|auc [SET]... [NAME=VALUE]...`."""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.buffet_planted import format_metrics, parse_arguments
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.view import View
from hostfactor._evaluation.cross_validation import cross_validate_dataset
from hostfactor._settings import Settings
from hostfactor.pipeline import fit_model

COHORT_DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "sets"
MIXING_COHORTS = ["riboflavin", "tb_gse19491", "flu_gse30550", "tb_gse94438"]
ACCURACY_COHORTS = [
    "breast_nki",
    "covid_gse152641",
    "leukemia_golub",
    "autism_luo",
    "tb_gse19439",
    "tb_gse94438",
    "asthma_pandey",
    "breast_gravier",
    "tb_tornheim",
    "flu_gse30550",
    "prostate_singh",
    "tb_gse19491",
]


def read_dataset(name):
    expression = pd.read_csv(COHORT_DIRECTORY / name / "expression.tsv.gz", sep="\t", index_col=0).T
    metadata = pd.read_csv(COHORT_DIRECTORY / name / "samples.tsv", sep="\t", index_col=0).loc[expression.index]
    view = View(expression.to_numpy(np.float32), genes=list(expression.columns), sample_ids=list(expression.index))
    outcome = MetadataColumn.from_values("label", metadata["label"].tolist())
    groups = metadata["subject"].tolist() if "subject" in metadata else None
    return Dataset([view], outcomes=[outcome], groups=groups)


def measure_mixing(name, options):
    """Fit with default settings. The figures for predictions are the worst over all training samples."""
    dataset = read_dataset(name)
    start_time = time.process_time()
    model = fit_model(dataset, Settings(**{"inference": "gibbs", "n_jobs": 1} | options))
    traces = model.traces
    r_hat = traces.r_hat[traces.must_converge]
    ess = traces.ess[traces.must_converge]
    active_counts = traces.values[:, :, traces.names.index("number of active factors")].mean(axis=1)
    return {
        "seconds": time.process_time() - start_time,
        "draws": traces.n_draws,
        "factors": model.n_factors,
        "fewest active": active_counts.min(),
        "most active": active_counts.max(),
        "columns": traces.values[:, :, traces.names.index("number of factors")].max(),
        "chains differ": traces.has_chain_disagreement.sum(),
        "likelihood R-hat": r_hat[0],
        "ESS": ess[0],
        "predictions R-hat": r_hat[1:].max(),
        "least ESS": ess[1:].min(),
    }


def measure_accuracy(name, options):
    """Cross-validate variational inference and one short chain on the same folds."""
    dataset = read_dataset(name)
    gibbs_options = {"inference": "gibbs", "n_chains": 1, "n_burnin": 100, "n_draws": 600} | options
    n_folds = gibbs_options.pop("folds", 5)
    metrics = {
        method: cross_validate_dataset(dataset, settings, n_folds=n_folds, jobs=1).metrics["label"]
        for method, settings in {"variational": Settings(), "Gibbs": Settings(**gibbs_options)}.items()
    }
    return {f"{method} {metric}": 100 * metrics[method][metric] for metric in ("auc", "brier") for method in metrics}


def main():
    (task, *names), options = parse_arguments(sys.argv[1:])
    tasks = {"rhat": (measure_mixing, MIXING_COHORTS), "auc": (measure_accuracy, ACCURACY_COHORTS)}
    measure_cohort, default_names = tasks[task]
    measure_mixing(
        "ecoli_kao", {"prior": options.get("prior", "horseshoe"), "n_burnin": 2, "n_draws": 8}
    )  # Load the kernels.
    rows = []
    for name in names or default_names:
        metrics = measure_cohort(name, options)
        print(name, format_metrics(metrics, 4), flush=True)
        rows.append(metrics)
    print(pd.DataFrame(rows).mean().round(2).to_string())


if __name__ == "__main__":
    main()

"""Growth of a classifier's time with the number of classes, and cell typing compared with logistic regression.

python -m benchmarks.classes SETS_DIRECTORY [--parts growth cells atlas]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from benchmarks.timing import time_call
from hostfactor import FactorClassifier
from hostfactor._simulation import make_factor_data

N_LINEAGES = 6
N_PROGRAMS = 10


def make_multiclass_data(n_samples, n_genes, n_classes):
    """Generate ten factors, and classes that each shift 2% of the genes."""
    rng = np.random.default_rng(1)
    y = rng.permutation(n_samples) % n_classes
    shifts = rng.normal(size=(n_classes, n_genes))
    shifts *= rng.random(shifts.shape) < 0.02
    return make_factor_data(n_samples, n_genes, 10, seed=1).X + shifts[y], y


def make_cell_atlas(n_cells, n_genes=2000, n_types=30):
    """Generate sparse counts of cell types in lineages. The rarest type has 1/30 of the cells of the most common."""
    rng = np.random.default_rng(1)

    def draw_sparse_effects(n_rows, sd, density):
        return rng.normal(0, sd, (n_rows, n_genes)) * (rng.random((n_rows, n_genes)) < density)

    type_means = (
        rng.normal(-2.6, 1.3, n_genes) + draw_sparse_effects(N_LINEAGES, 1, 0.1)[np.arange(n_types) % N_LINEAGES]
    )
    type_means += draw_sparse_effects(n_types, 1, 0.03)
    programs = draw_sparse_effects(N_PROGRAMS, 0.5, 0.05)
    abundances = np.geomspace(30, 1, n_types)
    y = rng.choice(n_types, n_cells, p=abundances / abundances.sum())
    chunks = []
    for types in np.array_split(y, 20):
        log_rates = type_means[types] + rng.normal(size=(len(types), N_PROGRAMS)) @ programs
        log_rates += rng.normal(0, 0.4, (len(types), 1))
        chunks.append(sparse.csr_array(rng.poisson(np.exp(log_rates)).astype(np.float32)))
    return sparse.vstack(chunks, format="csr"), y


def compare_with_logistic_regression(X, y, n_test):
    """Print time and accuracy. Logistic regression gets log counts at the median depth, and three penalties."""
    depths = X.sum(axis=1)
    log_counts = (sparse.diags_array(np.median(depths) / depths) @ X).astype(np.float32).log1p()
    train, test = train_test_split(np.arange(len(y)), test_size=n_test, random_state=0, stratify=y)
    methods = {"hostfactor": (FactorClassifier(), X)}
    for alpha in (100, 10, 1):
        methods[f"logistic, alpha {alpha}"] = (LogisticRegression(alpha=alpha, max_iter=1000), log_counts)
    for name, (model, values) in methods.items():
        _, seconds = time_call(model.fit, values[train], y[train])
        print(f"  {name}: {seconds:.2f} s, accuracy {model.score(values[test], y[test]):.4f}", flush=True)


def measure_growth(sets_directory):
    for n_classes in (2, 10, 40, 80):
        X, y = make_multiclass_data(1000, 2000, n_classes)
        _, seconds = time_call(FactorClassifier().fit, X, y)
        print(f"  {n_classes}: {seconds:.2f} s")


def measure_sorted_cells(sets_directory):
    import anndata

    cells = anndata.read_h5ad(sets_directory / "sc_pbmc_facs" / "pbmc_facs.h5ad")
    compare_with_logistic_regression(sparse.csr_array(cells.X), np.asarray(cells.obs["label"]), cells.n_obs // 4)


def measure_cell_atlas(sets_directory):
    X, y = make_cell_atlas(210_000)
    compare_with_logistic_regression(X, y, n_test=10_000)


PARTS = {"growth": measure_growth, "cells": measure_sorted_cells, "atlas": measure_cell_atlas}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    FactorClassifier().fit(*make_multiclass_data(60, 200, 3))  # Load the kernels before timing.
    with threadpool_limits(1):
        for part in arguments.parts:
            print(part)
            PARTS[part](arguments.directory)


if __name__ == "__main__":
    main()

"""The detection of related samples: the fraction that it groups in each cohort, and leakage of per-subject labels.

python -m benchmarks.repeats SETS_DIRECTORY
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.accuracy import CLASSIFICATION_SETS
from benchmarks.datasets import encode_subjects, read_cohort
from hostfactor import FactorClassifier, cross_validate
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._io.metadata import get_column_names, parse_column
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._settings import Settings

N_LABELINGS = 6
# The AUC of one labeling is noisy in a cohort with fewer samples than this, so it gets more labelings.
SMALL_COHORT_SAMPLES = 100
N_SMALL_COHORT_LABELINGS = 32
LEAKAGE_COHORTS = ("flu_gse30550", "tb_tornheim", "tb_gse89403", "tb_gse94438", "ari_gse161731", "multi_pregnancy")


def compute_grouped_fraction(dataset):
    columns = {
        name: MetadataColumn.from_values_lenient(name, parse_column(dataset, name))
        for name in get_column_names(dataset)
    }
    outcome = columns.pop("label")
    with_roles = Dataset(dataset.views, outcomes=[outcome], annotations=list(columns.values()))
    groups = Preprocessor.fit_transform(with_roles, Settings()).groups
    return 0.0 if groups is None else np.mean(np.bincount(groups)[groups] > 1)


def measure_leakage(dataset):
    """Compute the mean AUC of random labels per subject, which is 0.5 unless a subject's samples span folds."""
    X = dataset.views[0].values
    subjects = encode_subjects(dataset)
    rng = np.random.default_rng(0)
    n_labelings = N_SMALL_COHORT_LABELINGS if dataset.n_samples < SMALL_COHORT_SAMPLES else N_LABELINGS
    labelings = [rng.permutation(np.arange(subjects.max() + 1) % 2)[subjects] for _ in range(n_labelings)]
    designs = {
        "declared": (X, {"groups": subjects}),
        "any column name": (X, {"sheet": {"x": subjects}}),
        "sample ids": (pd.DataFrame(X, dataset.get_sample_ids()), {}),
        "values alone": (X, {}),
        "no detection": (X, {"groups": np.arange(len(subjects))}),
    }
    mean_aucs = {}
    for name, (table, options) in designs.items():
        validations = [cross_validate(FactorClassifier(), table, y, n_folds=4, jobs=1, **options) for y in labelings]
        mean_aucs[name] = round(np.mean([validation.metrics["y"]["auc"] for validation in validations]).item(), 2)
    return mean_aucs


def main(sets_directory):
    for name in dict.fromkeys([*CLASSIFICATION_SETS, *LEAKAGE_COHORTS]):
        dataset = read_cohort(Path(sets_directory) / name)
        leakage = measure_leakage(dataset) if name in LEAKAGE_COHORTS else ""
        fraction = compute_grouped_fraction(dataset)
        print(f"{name}: {fraction:.1%} of {dataset.n_samples} samples grouped", leakage, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])

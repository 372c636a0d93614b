"""Prediction in other cohorts, with and without the atlas, compared with ridge regression and R's glmnet.

python -m benchmarks.transfer SETS_DIRECTORY [--parts one many] [--groups GROUP...] [--methods METHOD...]
    [--cache DIRECTORY]

"one" trains on each cohort of a group and tests on each other one. "many" trains on all the others. The atlas is
rebuilt without any cohort of the group's disease. Only the groups "tb" and "sepsis death" guided the design.
"""

import argparse
import functools
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from atlas.build import build_blood_atlas
from atlas.cohorts import COHORT_TABLE_PATH
from benchmarks.cohorts import COHORTS_BY_DISEASE, OVERLAPPING_PAIRS, encode_cases, get_expression, load_cohort
from benchmarks.datasets import get_metadata
from benchmarks.glmnet import ALPHAS, fit_glmnet
from hostfactor import FactorClassifier, InputError
from hostfactor._data.dataset import Dataset
from hostfactor._data.groups import assign_folds
from hostfactor._io.merging import concatenate_cohorts
from hostfactor._preprocessing.view_transform import fit_view_transform
from hostfactor._settings import Settings

DEATH_COHORTS = ["sepsis_gse65682", "sepsis_gse185263", "sepsis_earli", "sepsis_gse63042"]
PAIR_GROUPS = {
    "tb": [name for name in COHORTS_BY_DISEASE["tb"] if name != "tb_tornheim"],
    "sepsis death": DEATH_COHORTS,
    "other tb": ["tb_tornheim", "tb_gse39941_malawi", "tb_gse94438", "tb_gse89403"],
    "lupus": COHORTS_BY_DISEASE["lupus"],
    "infection": [*COHORTS_BY_DISEASE["infection"], "sepsis_gse69528"],
    "severity": ["covid_gse172114", "covid_gse157103", "rsv_gse155925"],
    "breast": COHORTS_BY_DISEASE["breast"],
}
GROUPS_BY_PART = {"one": PAIR_GROUPS, "many": {name: COHORTS_BY_DISEASE[name] for name in ("tb", "lupus")}}
# A group's atlas omits every cohort whose name has a prefix in the same tuple as the group's first cohort.
ATLAS_EXCLUSIONS = [
    ("tb_",),
    tuple(DEATH_COHORTS),
    ("lupus", "covid", "rsv", "staph", "sepsis_gse13", "sepsis_gse69", "breast"),
]
# For the cohorts that `encode_cases` does not cover: queries on the metadata that select the samples, and the cases.
TASK_QUERIES = {
    "sepsis_gse65682": ("label == 'sepsis'", "event == '1'"),
    "sepsis_gse185263": ("label == 'sepsis' and death.notna()", "death == '1'"),
    "sepsis_earli": ("label == 'sepsis'", "death == '1'"),
    "sepsis_gse63042": ("label == 'Sepsis'", "outcome == 'sepsis death'"),
    "tb_gse94438": ("~subject.duplicated()", "label == 'progressor'"),
    "tb_gse89403": ("label.notna()", "label == 'diagnosis'"),
    "sepsis_gse69528": ("label.notna()", "label != 'healthy'"),
    "covid_gse172114": ("label.notna()", "label == 'critical'"),
    "covid_gse157103": ("label == 'COVID-19'", "icu == 'yes'"),
    "rsv_gse155925": ("label.notna()", "label == 'severe'"),
}
THREE_GENE_WEIGHTS = pd.Series({"GBP5": 0.5, "DUSP3": 0.5, "KLF2": -1})
# The sum of the ridge's prior variances. Of 1, 12 and 100, this is its best over "tb" and "sepsis death".
RIDGE_TOTAL_VARIANCE = 12
METHODS = ["atlas", "no atlas", "ridge", "glmnet"]


@dataclass
class Cohort:
    name: str
    dataset: Dataset
    y: np.ndarray

    @functools.cached_property
    def logs(self):
        """The normalized log values of all usable genes."""
        view_fit = fit_view_transform(self.dataset.views[0], Settings(max_genes=None))
        transform = view_fit.transform
        genes = [transform.genes[index] for index in transform.selected_indices]
        return pd.DataFrame(transform.compute_logs(view_fit.view.load_values()), columns=genes)


@functools.cache
def load_task(sets_directory, name):
    dataset = load_cohort(sets_directory, name)
    if name not in TASK_QUERIES:
        return Cohort(name, dataset, encode_cases(dataset))
    sample_query, case_query = TASK_QUERIES[name]
    metadata = get_metadata(dataset).query(sample_query)
    return Cohort(name, dataset.take_rows(metadata.index.to_numpy()), metadata.eval(case_query).to_numpy(int))


@functools.cache
def build_atlas_without(sets_directory, prefixes):
    names = pd.read_csv(COHORT_TABLE_PATH, sep="\t")["directory"]
    return build_blood_atlas(sets_directory, excluded=set(names[names.str.startswith(prefixes)])).atlas


def build_group_atlas(sets_directory, names):
    """Build the atlas for the cohorts `names`. Tumors get the default, which must reject the atlas of blood."""
    if names == COHORTS_BY_DISEASE["breast"]:
        return "auto"
    (prefixes,) = [prefixes for prefixes in ATLAS_EXCLUSIONS if names[0].startswith(prefixes)]
    return build_atlas_without(sets_directory, prefixes)


def standardize_shared_genes(cohorts, sd_floor=0.0, limit=np.inf):
    """Standardize the shared genes in each cohort, with `sd_floor` times the median sd added to each gene's."""
    genes = sorted(set.intersection(*(set(cohort.logs) for cohort in cohorts)))
    matrices = {}
    for cohort in cohorts:
        sds = cohort.logs.std()
        centered = cohort.logs[genes] - cohort.logs[genes].mean()
        matrices[cohort.name] = (centered / (sds[genes] + sd_floor * sds.median())).fillna(0).to_numpy()
    return {name: matrix.clip(-limit, limit) for name, matrix in matrices.items()}


def get_training_arguments(train):
    """Return X, y and the options with which to fit an estimator to the cohorts `train`."""
    y = np.concatenate([cohort.y for cohort in train])
    if len(train) == 1:
        return get_expression(train[0].dataset), y, {}
    pooled = concatenate_cohorts({cohort.name: cohort.dataset for cohort in train})
    return get_expression(pooled), y, {"cohorts": [cohort.name for cohort in train for _ in cohort.y]}


def predict_with_hostfactor(train, tests, atlas):
    X, y, options = get_training_arguments(train)
    model = FactorClassifier(atlas=atlas).fit(X, y, **options)
    return [predict_as_validate(model, get_expression(test.dataset)) for test in tests]


def predict_as_validate(model, X):
    """Align the model only if it rejects X. `validate` does the same, and spends more time on its metrics."""
    try:
        return model.predict_proba(X)[:, 1]
    except InputError:
        return model.aligned_to(X).predict_proba(X)[:, 1]


def predict_with_ridge(train, tests, matrices):
    X = np.vstack([matrices[cohort.name] for cohort in train])
    model = LogisticRegression(C=RIDGE_TOTAL_VARIANCE / X.shape[1])
    model.fit(X, np.concatenate([cohort.y for cohort in train]))
    return [model.predict_proba(matrices[test.name])[:, 1] for test in tests]


def predict_with_glmnet(train_names, test_names, y, matrices):
    """Return, by method, the probabilities of glmnet at each alpha in each test cohort."""
    folds = assign_folds(y[:, None], None, 5, np.random.default_rng(0))
    test_matrices = [matrices[name] for name in test_names]
    _, predictions = fit_glmnet(
        np.vstack([matrices[name] for name in train_names]), y, folds, np.vstack(test_matrices), 10
    )
    boundaries = np.cumsum([len(matrix) for matrix in test_matrices])[:-1]
    return {f"glmnet {alpha}": np.split(predictions[f"alpha {alpha}"][:, 1], boundaries) for alpha in ALPHAS}


def iter_splits(cohorts, part):
    """Yield the training cohorts and the test cohorts of each fit."""
    for cohort in cohorts:
        others = [
            other for other in cohorts if other is not cohort and {cohort.name, other.name} not in OVERLAPPING_PAIRS
        ]
        yield ([cohort], others) if part == "one" else (others, [cohort])


def measure_group(sets_directory, names, part, methods, run_glmnet):
    """Yield the metrics of each method in each test."""
    cohorts = [load_task(sets_directory, name) for name in names]
    standardized = standardize_shared_genes(cohorts) if "glmnet" in methods else {}
    softly_standardized = standardize_shared_genes(cohorts, sd_floor=0.25, limit=4) if "ridge" in methods else {}
    for train, tests in iter_splits(cohorts, part):
        predictions = {}
        if "atlas" in methods:
            predictions["atlas"] = predict_with_hostfactor(train, tests, build_group_atlas(sets_directory, names))
        if "no atlas" in methods:
            predictions["no atlas"] = predict_with_hostfactor(train, tests, None)
        if "ridge" in methods:
            predictions["ridge"] = predict_with_ridge(train, tests, softly_standardized)
        if "glmnet" in methods:
            y = np.concatenate([cohort.y for cohort in train])
            train_names = [cohort.name for cohort in train]
            predictions |= run_glmnet(train_names, [test.name for test in tests], y, standardized)
        for method, probabilities in predictions.items():
            for test, probability in zip(tests, probabilities, strict=True):
                auc = 100 * roc_auc_score(test.y, probability)
                yield {"method": method, "auc": auc, "brier": 100 * np.mean((probability - test.y) ** 2)}
    if part == "many" and names == COHORTS_BY_DISEASE["tb"]:
        for cohort in cohorts:
            score = cohort.logs.reindex(columns=THREE_GENE_WEIGHTS.index, fill_value=0) @ THREE_GENE_WEIGHTS
            yield {"method": "three genes", "auc": 100 * roc_auc_score(cohort.y, score)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", choices=list(GROUPS_BY_PART), default=list(GROUPS_BY_PART))
    parser.add_argument("--groups", nargs="+", choices=list(PAIR_GROUPS), default=list(PAIR_GROUPS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--cache", type=Path, help="a directory that caches glmnet's results, by the cohorts' names")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    run_glmnet = Memory(arguments.cache, verbose=0).cache(predict_with_glmnet, ignore=["matrices"])
    with threadpool_limits(1):
        for part in arguments.parts:
            for group, names in GROUPS_BY_PART[part].items():
                if group in arguments.groups:
                    rows = measure_group(arguments.directory, names, part, arguments.methods, run_glmnet)
                    by_method = pd.DataFrame(rows).groupby("method", sort=False)
                    print(f"\nTrained on {part}, {group}: {by_method.size().max()} tests")
                    print(by_method.mean().round(1).to_string(), flush=True)


if __name__ == "__main__":
    main()

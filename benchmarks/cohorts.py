"""Prediction in other cohorts at any mix of classes, the error rates of shift detection, and the cost of cohorts.

python -m benchmarks.cohorts SETS_DIRECTORY [--parts prevalence classes refusals cost] [--max-tests N]
"""

import argparse
import functools
import re
import tempfile
import time
import tracemalloc
import warnings
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.datasets import encode_subjects, get_metadata, read_cohort
from hostfactor import FactorClassifier, InputError, cross_validate
from hostfactor._data.groups import assign_folds

# The names that start with GSE are the cohorts within tb_rnaseq_4cohorts.
COHORTS_BY_DISEASE = {
    "tb": [
        *("tb_gse19439", "tb_gse34608", "tb_gse37250", "tb_gse41055", "tb_gse42825", "tb_gse56153", "tb_hiv"),
        *("GSE101705", "GSE107991", "GSE107992", "GSE112104", "tb_tornheim"),
    ],
    "lupus": [f"lupus_{number}" for number in range(1, 5)],
    "infection": ["sepsis_gse13904", "staph_gse30119"],
    "breast": ["breast_vdx", "breast_nki"],
}
CASE_LABELS = [
    *("PTB", "ATB", "TB", "active", "tb_hiv", "SLE", "infected", "ERpos", "symptomatic", "asthma", "COVID19", "AML"),
]
# These pairs have subjects in common, so neither is tested on a model of the other.
OVERLAPPING_PAIRS = [{"tb_gse19439", "GSE107991"}, {"tb_gse19439", "GSE107992"}]
EXTRA_SHIFT_COHORTS = ["tb_gse19491", "flu_gse30550", "asthma_pandey", "covid_gse152641", "leukemia_golub"]
# The models of tuberculosis, sarcoidosis and health, and the cohorts that lack sarcoidosis.
SARCOIDOSIS_COHORTS = ["tb_gse34608", "tb_gse42825"]
TB_ONLY_COHORTS = ["tb_gse56153", "tb_gse37250", "tb_gse19439"]
N_SPLITS = 5
PREVALENCES = (0, 0.25, 0.5, 0.75, 1)


@functools.cache
def load_cohort(sets_directory, name):
    if name.startswith("GSE"):
        return select_samples(load_cohort(sets_directory, "tb_rnaseq_4cohorts"), "cohort", name)
    directory = sets_directory / name
    dataset = read_cohort(directory, platform=directory / "genes.tsv" if name.startswith("breast") else None)
    if name == "tb_tornheim":
        # The patients are on treatment at later visits.
        return select_samples(dataset, "MeasurementTime", "0 Month(s)")
    return dataset


def select_samples(dataset, column_name, value):
    return dataset.take_rows(np.flatnonzero(get_metadata(dataset)[column_name] == value))


def get_expression(dataset):
    view = dataset.views[0]
    return pd.DataFrame(view.load_values(), view.get_sample_ids(), view.genes)


def encode_cases(dataset):
    return get_metadata(dataset)["label"].isin(CASE_LABELS).to_numpy(int)


def subsample_to_prevalence(y, prevalence, rng):
    """Return the rows of the largest random subsample with this fraction of cases."""
    case_rows = rng.permutation(np.flatnonzero(y == 1))
    control_rows = rng.permutation(np.flatnonzero(y == 0))
    n_samples = int(min(len(case_rows) / max(prevalence, 1e-9), len(control_rows) / max(1 - prevalence, 1e-9)))
    n_cases = round(n_samples * prevalence)
    return np.sort(np.append(case_rows[:n_cases], control_rows[: n_samples - n_cases]))


def measure_prevalence_shift(sets_directory, max_tests):
    """Align each cohort's model to subsamples of the others, under an estimated prevalence and that of training.

    Each model is tested on the `max_tests` cohorts that follow its own. The bundled atlas was learned from these
    cohorts, so it is not used.
    """
    rng = np.random.default_rng(0)
    rows = []
    for disease, names in COHORTS_BY_DISEASE.items():
        datasets = {name: load_cohort(sets_directory, name) for name in names}
        cohorts = {name: (get_expression(dataset), encode_cases(dataset)) for name, dataset in datasets.items()}
        models = {name: FactorClassifier(atlas=None).fit(X, y) for name, (X, y) in cohorts.items()}
        for (train_index, train_name), (test_index, test_name) in permutations(enumerate(names), 2):
            if {train_name, test_name} in OVERLAPPING_PAIRS or (test_index - train_index) % len(names) > max_tests:
                continue
            X, y = cohorts[test_name]
            for prevalence in PREVALENCES:
                test_rows = subsample_to_prevalence(y, prevalence, rng)
                test_X = X.iloc[test_rows]
                test_y = y[test_rows]
                for method, declared in {"estimated": None, "training mix": cohorts[train_name][1].mean()}.items():
                    aligned = models[train_name].aligned_to(test_X, prevalence=declared)
                    probability = aligned.predict_proba(test_X)[:, 1]
                    is_correct = pd.Series((probability > 0.5) == test_y)
                    metrics = {
                        "brier": np.mean((probability - test_y) ** 2),
                        "sensitivity": is_correct[test_y == 1].mean(),
                        "specificity": is_correct[test_y == 0].mean(),
                    }
                    if declared is None:
                        percentages = re.findall(r"(\d+)%", aligned.notices_[-1])
                        estimate, standard_error = (int(percentage) / 100 for percentage in percentages)
                        metrics |= {"squared error": (estimate - test_y.mean()) ** 2, "variance": standard_error**2}
                    rows.append({"disease": disease, "prevalence": prevalence, "method": method} | metrics)
    table = pd.DataFrame(rows)
    print("The estimate's error and its stated size:", np.sqrt(table[["squared error", "variance"]].mean()).tolist())
    table = pd.concat([table, table.assign(disease="all")])
    metric_names = ["brier", "sensitivity", "specificity"]
    print(table.pivot_table(metric_names, ["disease", "prevalence"], "method").round(3).to_string())


def measure_absent_class(sets_directory):
    """Align models of three classes to cohorts that lack sarcoidosis. Latent infection counts as healthy."""
    rows = []
    for train_name in SARCOIDOSIS_COHORTS:
        train = load_cohort(sets_directory, train_name)
        model = FactorClassifier(atlas=None).fit(get_expression(train), get_metadata(train)["label"].to_numpy())
        for test_name in TB_ONLY_COHORTS:
            test = load_cohort(sets_directory, test_name)
            X = get_expression(test)
            y = np.where(encode_cases(test), "TB", "healthy")
            for method, declared in {"estimated": None, "declared": pd.Series(y).value_counts(normalize=True)}.items():
                aligned = model.aligned_to(X, prevalence=None if declared is None else declared.to_dict())
                probabilities = aligned.predict_proba(X)
                labels = model.classes_[probabilities.argmax(axis=1)]
                metrics = {
                    "sarcoidosis": np.mean(labels == "sarcoidosis"),
                    "accuracy": np.mean(labels == y),
                    "brier": np.mean(np.sum((probabilities - (y[:, None] == model.classes_)) ** 2, axis=1)),
                }
                rows.append({"train": train_name, "test": test_name, "method": method} | metrics)
    table = pd.DataFrame(rows).set_index(["method", "train", "test"]).sort_index()
    print(table.round(2).to_string(), table.groupby("method").mean().round(2).to_string(), sep="\n")


def fill_with_cohorts(X, n_cohorts):
    """Fill `X` with the logs of equal cohorts that have eight networks. Return the labels and the cohorts."""
    rng = np.random.default_rng(0)
    n_samples, n_genes = X.shape
    loadings = rng.normal(0, 0.5, (8, n_genes)) * (rng.random((8, n_genes)) < 0.05)
    gene_means = rng.uniform(6, 12, n_genes)
    y = rng.integers(0, 2, n_samples)
    for rows in np.array_split(np.arange(n_samples), n_cohorts):
        scores = rng.standard_normal((len(rows), 8)) + np.outer(1.5 * y[rows], np.eye(8)[0])
        noise = 0.4 * rng.standard_normal((len(rows), n_genes), np.float32)
        X[rows] = gene_means + rng.standard_normal(n_genes) + scores @ loadings + noise
    return y, np.arange(n_samples) * n_cohorts // n_samples


def measure_cost():
    """Time the cross-validation of the same samples in 3 and 30 cohorts, and trace the memory of a fit from disk."""
    X = np.empty((300, 1000), np.float32)
    y, cohorts = fill_with_cohorts(X, 3)
    FactorClassifier().fit(X, y, cohorts=cohorts)  # This loads the compiled kernels.
    for n_cohorts in (3, 30):
        y, cohorts = fill_with_cohorts(X, n_cohorts)
        start_time = time.process_time()
        cross_validate(FactorClassifier(), X, y, cohorts=cohorts, jobs=1)
        print(f"cv of {n_cohorts} cohorts: {time.process_time() - start_time:.1f} s")
    with tempfile.TemporaryDirectory() as directory:
        X = np.lib.format.open_memmap(Path(directory) / "X.npy", "w+", np.float32, (30_000, 8000))
        y, cohorts = fill_with_cohorts(X, 30)
        tracemalloc.start()
        FactorClassifier(max_genes=500).fit(X, y, cohorts=cohorts)
        print(
            f"A fit to {X.nbytes / 1e6:.0f} MB on disk: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB at the peak"
        )


def is_rejected(model, X):
    try:
        model.predict(X)
    except InputError:
        return True
    return False


def measure_shift_detection(sets_directory):
    """Count the rejections of held-out subjects of the training cohort, without and with a shift of each gene."""
    rows = []
    for name in [*(name for names in COHORTS_BY_DISEASE.values() for name in names), *EXTRA_SHIFT_COHORTS]:
        dataset = load_cohort(sets_directory, name)
        X = get_expression(dataset)
        y = encode_cases(dataset)
        subjects = encode_subjects(dataset)
        for seed in range(N_SPLITS):
            rng = np.random.default_rng(100 + seed)
            is_test = assign_folds(y[:, None], subjects, 2 + seed % 2, rng) == 0
            test_X = X[is_test]
            for model_name, panel_size in {"all genes": None, "panel of 10": 10}.items():
                model = FactorClassifier(panel_size=panel_size).fit(X[~is_test], y[~is_test], groups=subjects[~is_test])
                batches = {
                    "split": test_X,
                    "cases": test_X[y[is_test] == 1],
                    "one sample": test_X.sample(1, random_state=rng),
                }
                if model.model_.views[0].log_transform.scale == "log":
                    shift = rng.standard_normal(X.shape[1]) * X.std().to_numpy()
                    batches |= {f"shifted by {size} sd": test_X + size * shift for size in (0.5, 1, 2)}
                for batch_name, batch in batches.items():
                    rows.append({"model": model_name, "data": batch_name, "rejected": is_rejected(model, batch)})
    print(pd.DataFrame(rows).groupby(["model", "data"])["rejected"].agg(["sum", "size"]).to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", default=["prevalence", "classes", "refusals", "cost"])
    parser.add_argument("--max-tests", type=int, default=99, help="the number of test cohorts per model")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        if "prevalence" in arguments.parts:
            measure_prevalence_shift(arguments.directory, arguments.max_tests)
        if "classes" in arguments.parts:
            measure_absent_class(arguments.directory)
        if "cost" in arguments.parts:
            measure_cost()
        if "refusals" in arguments.parts:
            measure_shift_detection(arguments.directory)


if __name__ == "__main__":
    main()

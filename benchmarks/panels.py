"""Ten-gene panels beside the whole model and the three genes of Sweeney et al., in other cohorts and within one.

python -m benchmarks.panels SETS_DIRECTORY [--parts transfer within]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

from atlas.build import build_blood_atlas
from benchmarks.datasets import get_metadata, read_cohort
from hostfactor import FactorClassifier, InputError, validate

PANEL_SIZE = 10
SWEENEY = {"Sweeney": ["GBP5", "DUSP3", "-KLF2"]}
CASE_LABELS = ["PTB", "TB", "active", "tb_hiv", "progressor", "diagnosis"]
TB_COHORTS = [
    *("tb_gse34608", "tb_gse37250", "tb_gse39941_malawi", "tb_gse41055", "tb_gse42825", "tb_gse56153"),
    *("tb_hiv", "tb_tornheim", "tb_gse94438"),
]
TRAINING_COHORTS = ["tb_rnaseq_4cohorts", "tb_gse37250", "tb_gse39941_malawi", "tb_hiv"]
WITHIN_COHORTS = [
    *("asthma_pandey", "breast_gravier", "breast_vdx", "breast_west", "covid_gse172114", "leukemia_golub"),
    *("lymphoma_shipp", "p53_subramanian", "prostate_singh", "ovarian_marchini_relapse"),
]


def load_cohort(sets_directory, name):
    dataset = read_cohort(sets_directory / name)
    view = dataset.views[0]
    X = pd.DataFrame(view.values, view.sample_ids, view.genes)
    metadata = get_metadata(dataset).set_axis(X.index)
    if name == "tb_tornheim":  # The patients are on treatment at later visits.
        metadata = metadata[metadata["MeasurementTime"] == "0 Month(s)"]
    return X.loc[metadata.index], metadata


def evaluate_transfer(model, X, y):
    """Return the AUCs of the model and of the three genes. The first is NaN if the cohort lacks too many genes."""
    try:
        (comparison,) = validate(model, X, y, signatures=SWEENEY).comparisons.itertuples()
    except InputError as error:
        print(error)
        return np.nan, np.nan
    return comparison.model_auc, comparison.auc


def measure_transfer(sets_directory):
    atlas = build_blood_atlas(sets_directory, excluded=[path.name for path in sets_directory.glob("tb_*")]).atlas
    cohorts = {name: load_cohort(sets_directory, name) for name in {*TRAINING_COHORTS, *TB_COHORTS}}
    labels = {name: metadata["label"].isin(CASE_LABELS) for name, (_, metadata) in cohorts.items()}
    for training_name in TRAINING_COHORTS:
        X, metadata = cohorts[training_name]
        arguments = {"X": X, "y": labels[training_name], "cohorts": metadata.get("cohort")}
        panel = FactorClassifier(atlas=atlas, panel_size=PANEL_SIZE).fit(**arguments)
        whole_model = FactorClassifier(atlas=atlas).fit(**arguments)
        rows = {}
        for name in TB_COHORTS:
            if name != training_name:
                panel_auc, _ = evaluate_transfer(panel, cohorts[name][0], labels[name])
                rows[name] = [panel_auc, *evaluate_transfer(whole_model, cohorts[name][0], labels[name])]
        table = 100 * pd.DataFrame.from_dict(rows, "index", columns=["panel", "whole model", "three genes"])
        table.loc["mean"] = table.mean(skipna=False)
        print(f"\nTrained on {training_name}:", *panel.panel_.index)
        print(table.round(1).to_string(), flush=True)


def measure_within(sets_directory):
    rows = {}
    for name in WITHIN_COHORTS:
        X, metadata = load_cohort(sets_directory, name)
        y = pd.factorize(metadata["label"])[0]
        results = []
        for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
            for panel_size in (PANEL_SIZE, None):
                model = FactorClassifier(panel_size=panel_size).fit(X.iloc[train], y[train])
                probability = 1 / (1 + np.exp(-model.decision_function(X.iloc[test])))
                results.append([roc_auc_score(y[test], probability), np.mean((probability - y[test]) ** 2)])
        rows[name] = 100 * np.reshape(results, (-1, 4)).mean(axis=0)
    table = pd.DataFrame.from_dict(rows, "index", columns=["panel AUC", "panel Brier", "whole AUC", "whole Brier"])
    table.loc["mean"] = table.mean()
    print(table.round(1).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sets_directory", type=Path)
    parser.add_argument("--parts", nargs="+", default=["transfer", "within"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if "transfer" in options.parts:
        measure_transfer(options.sets_directory)
    if "within" in options.parts:
        measure_within(options.sets_directory)

"""The association test on real labels: its agreement with R, the known paired responses, and its time.

python -m benchmarks.associations SETS_DIRECTORY [CASE ...]

It needs Rscript with limma, lmerTest and survival (Debian: r-bioc-limma, r-cran-lmertest, r-cran-survival).
"""

import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, norm

from benchmarks.datasets import read_views
from hostfactor import FactorClassifier, FactorRegressor, FactorSurvival, compute_associations
from hostfactor._associations.samples import standardize_rows
from hostfactor._data.dataset import Dataset
from hostfactor.estimators._inputs import convert_cohorts
from hostfactor.estimators._views import convert_views
from hostfactor.interpretation import find_networks
from hostfactor.pipeline import predict_dataset

SCRIPT_PATH = Path(__file__).with_suffix(".R")
# lmer and coxph fit one feature at a time, so they are given at most this many.
MAX_LOOPED_FEATURES = 60

TIMED_FITS = {
    "tb_gse19439": "--outcome label",
    "tb_gse89403": "--outcome label",
    "sepsis_gse65682": "--survival time,event",
}
# Runs `hostfactor fit`, and prints the CPU seconds of the cell scores, the tests and their files, and of the process.
TIMED_FIT_SCRIPT = """
import sys
import time

from benchmarks.timing import time_call
from hostfactor.cli import _results
from hostfactor.cli.app import app

durations = []

def add_timer(function, is_counted=lambda *arguments: True):
    def call_timed(*arguments, **options):
        result, seconds = time_call(lambda: function(*arguments, **options))
        durations.append(seconds * is_counted(*arguments))
        return result
    return call_timed

_results.analyze_dataset = add_timer(_results.analyze_dataset)
_results._build_association_tables = add_timer(_results._build_association_tables)
_results.write_table = add_timer(_results.write_table, lambda path, _: "associations" in path.name)
app(sys.argv[1:], standalone_mode=False)
print(sum(durations), time.process_time())
"""


class Reference(NamedTuple):
    """A fit in R whose coefficient estimates a contrast, times `sign`."""

    features: str
    method: str
    formula: str
    coefficient: str
    contrast: str
    sign: int = 1


class Case(NamedTuple):
    """A cohort with the roles of its columns, its reference fits, and the marker genes of its known responses."""

    cohort: str
    references: list[Reference]
    estimator: type = FactorClassifier
    outcome: str | list[str] = "label"
    covariates: list[str] | None = None
    cohorts: str | None = None
    time: str | None = None
    markers: tuple[str, ...] = ()


def list_references(gene_method, network_method, *arguments):
    return [Reference("genes", gene_method, *arguments), Reference("networks", network_method, *arguments)]


CASES = {
    "covariates": Case(
        "lupus_gse65391",
        [Reference("genes", "limma", "~ label + age + sex", "labelSLE", "SLE vs Healthy")],
        covariates=["age", "sex"],
    ),
    "missing values": Case("ovarian_partheen", [Reference("genes", "limma", "~ label", "labelshort", "short vs long")]),
    "continuous": Case(
        "liver_toxicity", [Reference("genes", "limma", "~ label", "label", "per unit")], FactorRegressor
    ),
    "pairs": Case(
        "tb_gse89403",
        [
            Reference("genes", "limma", "~ label + factor(subject)", "labelweek4", "diagnosis vs week4", -1),
            Reference("networks", "lmer", "value ~ label + (1 | subject)", "labelweek4", "diagnosis vs week4", -1),
        ],
        markers=("GBP5", "C1QB", "IFIT3", "MMP9", "CD3E"),
    ),
    "three visits": Case(
        "fluvaccine_gse29619",
        [Reference("networks", "lmer", "value ~ label + (1 | subject)", "labelD7", "D7 vs D0")],
        markers=("TNFRSF17", "IFI44L"),
    ),
    "class by visit": Case(
        "fluvaccine_gse29619",
        [
            Reference(
                "networks",
                "lmer",
                "value ~ vaccine * day + (1 | subject)",
                "vaccineTIV:dayD7",
                "TIV vs LAIV, change from day D0 to D7",
            )
        ],
        outcome="vaccine",
        time="day",
        markers=("TNFRSF17", "IFI44L"),
    ),
    "unequal repeats": Case(
        "tb_gse94438",
        list_references(
            "lmer", "lmer", "value ~ label + (1 | subject)", "labelprogressor", "progressor vs nonprogressor"
        ),
        markers=("GBP5",),
    ),
    "class by time": Case(
        "flu_gse30550",
        [
            Reference(
                "networks",
                "lmer",
                "value ~ label * hours + (1 + scale(hours) | subject)",
                "labelsymptomatic:hours",
                "symptomatic vs asymptomatic, slope on hours",
            )
        ],
        time="hours",
        markers=("IFI44L",),
    ),
    "survival in two cohorts": Case(
        "surv_breast_hatzis",
        list_references("coxph", "coxph", "Surv(time, event) ~ value + strata(cohort)", "value", "log hazard ratio"),
        FactorSurvival,
        ["time", "event"],
        cohorts="cohort",
    ),
    "adjusted survival": Case(
        "surv_dlbcl_lenz",
        list_references("coxph", "coxph", "Surv(time, event) ~ value + treatment", "value", "log hazard ratio"),
        FactorSurvival,
        ["time", "event"],
        covariates=["treatment"],
    ),
}


def run_reference(reference, metadata, values):
    """Return R's effect and p-value for each column of `values`."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        metadata.to_csv(directory / "samples.tsv", sep="\t", index=False, na_rep="NA")
        pd.DataFrame(values).to_csv(directory / "values.tsv", sep="\t", index=False, na_rep="NA", float_format="%.7g")
        command = ["Rscript", SCRIPT_PATH, directory, reference.method, reference.formula, reference.coefficient]
        subprocess.run(command, check=True, capture_output=True)
        return pd.read_csv(directory / "result.tsv", sep="\t")


def compare_with_reference(reference, table, metadata, values):
    """Print the largest relative difference of the effects, and the differences of the p-values as z-scores."""
    table = table[table["contrast"] == reference.contrast]
    if reference.method != "limma":
        indices = np.unique(np.linspace(0, len(table) - 1, MAX_LOOPED_FEATURES).astype(int))
        table = table.iloc[indices]
        values = values[:, indices]
    expected = run_reference(reference, metadata, values)
    effect_errors = np.abs(table["effect"].to_numpy() - reference.sign * expected["effect"]) / expected["effect"].std()
    z_errors = np.abs(norm.isf(table["p"].to_numpy() / 2) - norm.isf(expected["p"] / 2))
    print(
        f"  {len(table):,} {reference.features} against {reference.method}: effects differ by at most "
        f"{effect_errors.max():.2g} of their spread; z by {np.nanmedian(z_errors):.2g} in the median and at most "
        f"{np.nanmax(z_errors):.2g}"
    )


def print_responses(model, networks, markers):
    """Print the significant contrasts of the network in which each marker gene has its largest loading."""
    names = find_networks(model).summary["name"]
    genes = model.model_.modeled_genes
    for marker in filter(genes.__contains__, markers):
        loadings = model.model_.factors.loadings[:, genes.index(marker)]
        factor = names.index[np.abs(loadings).argmax()]
        rows = networks[(networks["factor"] == factor) & (networks["q"] <= 0.05)]
        sign = "up" if loadings[np.abs(loadings).argmax()] > 0 else "down"
        responses = [f"{row.direction} (q = {row.q:.1g})" for row in rows.itertuples()]
        print(f"  {marker} is {sign} in {names[factor]}: {'; '.join(responses) or 'no response'}")


def run_case(directory, name, case):
    views, metadata = read_views(directory / case.cohort)
    X = views["expression"].loc[metadata.index]
    y = metadata[case.outcome]
    roles = {
        "groups": metadata.get("subject", np.arange(len(X))),
        "covariates": case.covariates and metadata[case.covariates],
        "cohorts": case.cohorts and metadata[case.cohorts],
    }
    model = case.estimator(direct_genes=False).fit(X, y, **roles)
    compute_table = partial(compute_associations, model, X, y, time=case.time and metadata[case.time], **roles)
    tables = {features: compute_table(features=features) for features in ("networks", "genes")}
    networks = tables["networks"]
    n_unbounded = np.sum(false_discovery_control(networks["p"].dropna()) <= 0.05)
    print(
        f"{name} ({case.cohort}): {np.sum(networks['q'] <= 0.05)} of {len(networks)} network contrasts pass, and "
        f"{n_unbounded} without the genes' bound."
    )
    print_responses(model, networks, case.markers)

    dataset = Dataset(convert_views(X, None), cohorts=case.cohorts and convert_cohorts(roles["cohorts"], X))
    values = {
        "genes": standardize_rows(model.model_, dataset, np.arange(len(X))) * model.model_.gene_sds,
        "networks": model.transform(X, covariates=roles["covariates"]),
    }
    if case.cohorts:
        values["networks"] = predict_dataset(model.model_, dataset).result.scores
    for reference in case.references:
        compare_with_reference(reference, tables[reference.features], metadata, values[reference.features])


def print_added_time(directory, options):
    with tempfile.TemporaryDirectory() as output_directory:
        inputs = [directory / "expression.tsv.gz", "--samples", directory / "samples.tsv", *options.split()]
        command = [sys.executable, "-c", TIMED_FIT_SCRIPT, "fit", *inputs, "--out", output_directory]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    seconds, total_seconds = map(float, output.split()[-2:])
    print(f"{directory.name}: the tests add {seconds:.2f} s to {total_seconds - seconds:.2f} s of fit.")


def main(directory, *names):
    for name in names or CASES:
        run_case(Path(directory), name, CASES[name])
    if not names:
        for cohort, options in TIMED_FITS.items():
            print_added_time(Path(directory) / cohort, options)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
